"""Set up transformers and the hub's client, before they are imported."""

import os
import sys
from collections.abc import Iterable

from padwise.checkpoint.hidden_torch import hide_torch, show_torch

_WORDS_THAT_NEED_TORCH = {
    *("--run", "--ray", "--verify", "--trust-remote-code"),
    *("generate", "score", "embed", "classify", "serve", "pre-commit"),
}
_added: set[str] = set()  # the environment's variables that are ours


def users_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _added}


def needs_torch(arguments: Iterable[str]) -> bool:
    return any(word.partition("=")[0] in _WORDS_THAT_NEED_TORCH for word in arguments)


def prepare_libraries(arguments: Iterable[str]) -> None:
    """Make the settings that transformers and the hub's client read when they are imported."""
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}
    if not sys.stderr.isatty():
        quiet["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    _added.update(quiet.keys() - os.environ.keys())
    os.environ.update({name: quiet[name] for name in quiet.keys() - os.environ.keys()})
    if not needs_torch(arguments):
        hide_torch()


def allow_torch_for(arguments: Iterable[str]) -> None:
    """Stop hiding torch if a config's arguments need it. They were not known when it was hidden."""
    if needs_torch(arguments):
        show_torch()
