"""What an engine does when its self-test fails."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from padwise.checkpoint.loading import quiet_transformers
from padwise.errors import ModelError, PadwiseWarning, first_line, raise_if_out_of_memory

Built = TypeVar("Built")


def tuned_or_plain(build: Callable[[bool], Built], *, tuned: bool) -> Built:
    """Build with the kernels, or else without: a model that reads its layers' weights itself cannot be tuned."""
    problem = None
    with quiet_transformers():
        if tuned:
            try:
                return build(True)
            except Exception as error:
                raise_if_out_of_memory(error)
                problem = first_line(error)
        built = build(False)
    if problem:
        warnings.warn(f"The tuned kernels do not fit this model ({problem}), so it runs slower.", PadwiseWarning, 3)
    return built


def reason_for(error: Exception) -> str:
    """Say why a self-test failed: our own finding, or whatever the model's code raised. A lack of memory is raised."""
    raise_if_out_of_memory(error)
    return (
        str(error).rstrip(".") if isinstance(error, ModelError) else f"it fails on a flat batch ({first_line(error)})"
    )
