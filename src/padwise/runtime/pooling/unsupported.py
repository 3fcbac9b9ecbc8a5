"""Refuse what a model's sentence-transformers files ask for, where padwise would not give the same result."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from padwise.errors import ModelError, first_line


class UnsupportedError(Exception):
    """Its text names a module or a setting, and completes "padwise does not implement ..."."""


def require_known(settings: Mapping[str, Any], known: Collection[str], place: str) -> None:
    for key, value in settings.items():
        if key not in known and value is not None:
            raise UnsupportedError(f"the setting {key!r} in {place}")


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Raise `ModelError` for what goes wrong in reading those files, whose values may be of any type."""
    try:
        yield
    except UnsupportedError as error:
        raise ModelError(f"{name}: padwise does not implement {error}. Run it with sentence-transformers.") from error
    except (AttributeError, KeyError, TypeError) as error:
        cause = f"its sentence-transformers files lack a setting, or have a malformed one ({first_line(error)})"
        raise ModelError(f"{name}: {cause}. Save the model again.") from error
