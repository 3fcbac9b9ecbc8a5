"""Hide torch from transformers, which imports it wherever it is installed. That takes longer than a whole check."""

import sys


def hide_torch() -> None:
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def show_torch() -> None:
    """Undo `hide_torch`, unless transformers has already found torch to be absent."""
    if sys.modules.get("torch", True) is None and "transformers" not in sys.modules:
        del sys.modules["torch"]
