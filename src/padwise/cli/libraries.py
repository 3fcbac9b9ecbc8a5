"""Set up transformers and the hub's client, before they are imported."""

import os
import sys
from collections.abc import Iterable

from padwise.checkpoint.hidden_torch import hide_torch, show_torch

_WORDS_THAT_NEED_TORCH = {
    *("--run", "--ray", "--verify", "--trust-remote-code"),
    *("generate", "score", "embed", "classify", "serve", "pre-commit"),
}


def needs_torch(arguments: Iterable[str]) -> bool:
    return any(word.partition("=")[0] in _WORDS_THAT_NEED_TORCH for word in arguments)


def prepare_libraries(arguments: Iterable[str]) -> None:
    """Make the settings that transformers and the hub's client read when they are imported."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not needs_torch(arguments):
        hide_torch()


def allow_torch_for(arguments: Iterable[str]) -> None:
    """Stop hiding torch if a config's arguments need it. They were not known when it was hidden."""
    if needs_torch(arguments):
        show_torch()
