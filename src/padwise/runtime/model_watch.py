"""Keep an engine in step with a loaded model that its owner goes on changing."""

import gc
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.runtime.devices import engine_settings
from padwise.runtime.snapshot import Snapshot


class ModelWatch:
    """Opens an engine's model, and brings the engine up to date after each change.

    A model that came by its name never changes.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._lock = checkpoint, threading.Lock()
        self._snapshot: Snapshot | None = None
        self._tokenizer_settings = ""
        self._was_opened = self._is_open = False
        self._tests_stand = False  # whether what the self-tests found at the last opening holds for other weights

    def is_current(self, *, thoroughly: bool) -> bool:
        snapshot = self._snapshot
        return self._is_open and (snapshot is None or snapshot.is_current(thoroughly=thoroughly))

    def refresh(
        self,
        open_model: Callable[[Checkpoint], None],
        close: Callable[[], None] | None = None,
        take_up: Callable[[Checkpoint], None] | None = None,
        *,
        thoroughly: bool,
    ) -> None:
        """Bring the engine up to date, unless it is. If that raises, the next call tries again.

        Args:
            open_model: Makes all that depends on the model.
            close: Frees what the last opening made.
            take_up: Takes the place of both where only the weights have changed. If it raises, they follow.
            thoroughly: Whether to look for a change as `Snapshot.is_current` does with this argument.
        """
        with self._lock:
            if self.is_current(thoroughly=thoroughly):
                return
            may_take_up, self._is_open = self._is_open and self._tests_stand, False
            # A call may come from inside a training step or an evaluation, and the self-tests need gradients.
            with torch.inference_mode(False), engine_settings():
                if self._look_again() and may_take_up and take_up:
                    with suppress(Exception):  # a failed test, or whatever the opening will meet too and report
                        take_up(self._checkpoint)
                        self._is_open = True
                if not self._is_open:
                    self._open(open_model, close)
                    self._tests_stand = bool(take_up and self._snapshot and self._snapshot.has_usable_weights())
            self._was_opened = self._is_open = True

    def _look_again(self) -> bool:
        """Take a new snapshot, and say whether the model and its tokenizer differ only in what training changes."""
        model, tokenizer = self._checkpoint.model, self._checkpoint.tokenizer
        if model is None:
            return False
        before, settings_before = self._snapshot, self._tokenizer_settings
        self._snapshot = Snapshot(model)
        # A tokenizer's `repr` has its added and special tokens, and its limit.
        self._tokenizer_settings = repr((tokenizer, getattr(tokenizer, "chat_template", None)))
        is_same_tokenizer = self._tokenizer_settings == settings_before
        return before is not None and is_same_tokenizer and self._snapshot.has_structure_of(before)

    def _open(self, open_model: Callable[[Checkpoint], None], close: Callable[[], None] | None) -> None:
        checkpoint = self._checkpoint
        if self._was_opened:
            checkpoint = replace(checkpoint)  # without what it has cached, since the tokenizer may have grown too
            if close:
                close()
            gc.collect()  # an engine's layers refer to each other
            torch.cuda.empty_cache()  # the size of a KV cache follows the free memory
        open_model(checkpoint)
