"""Get a language model's special tokens and padding right.

A sequence gets the same result in any batch as it gets alone, and only the template writes control tokens.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from padwise.errors import DataError, ModelError, PadwiseError, PadwiseWarning, RecordError, TemplateError

if TYPE_CHECKING:
    from padwise.audit.check import check
    from padwise.audit.finding import Finding
    from padwise.audit.report import Report
    from padwise.batching.collator import Collator
    from padwise.encoding.example import Example
    from padwise.encoding.tokenizer import SafeTokenizer
    from padwise.tokens.spec import TokenSpec

__version__ = "0.1.0"

__all__ = [
    "Collator",
    "DataError",
    "Example",
    "Finding",
    "ModelError",
    "PadwiseError",
    "PadwiseWarning",
    "RecordError",
    "Report",
    "SafeTokenizer",
    "TemplateError",
    "TokenSpec",
    "check",
]

# Imported on first use, so that `import padwise` costs nothing.
_MODULE_OF = {
    "Collator": "batching.collator",
    "Example": "encoding.example",
    "Finding": "audit.finding",
    "Report": "audit.report",
    "SafeTokenizer": "encoding.tokenizer",
    "TokenSpec": "tokens.spec",
    "check": "audit.check",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'padwise' has no attribute {name!r}")
    return getattr(import_module(f"padwise.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
