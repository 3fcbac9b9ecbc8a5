"""Get a language model's special tokens and padding right.

A sequence gets the same result in any batch as it gets alone, and only the template writes control tokens.
"""

from typing import Any

import lazy_loader

from padwise.errors import missing_extra

_import_name, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "__version__"]


def __getattr__(name: str) -> Any:
    try:
        return _import_name(name)
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "numba", "llvmlite"):
            raise
        raise missing_extra("torch", f"padwise.{name}") from error
