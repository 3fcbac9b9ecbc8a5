"""Keep an engine in step with a loaded model that its owner goes on changing."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.runtime.snapshot import Snapshot


class ModelWatch:
    """Opens an engine's model, and opens it again after each change. A model that came by its name never changes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._lock = checkpoint, threading.Lock()
        self._snapshot: Snapshot | None = None
        self._was_opened = self._is_open = False

    def is_current(self, *, thoroughly: bool) -> bool:
        snapshot = self._snapshot
        return self._is_open and (snapshot is None or snapshot.is_current(thoroughly=thoroughly))

    def refresh(
        self, open_model: Callable[[Checkpoint], None], close: Callable[[], None] | None = None, *, thoroughly: bool
    ) -> None:
        """Call `open_model` unless the engine is current. If that raises, the next call tries again."""
        with self._lock:
            if self.is_current(thoroughly=thoroughly):
                return
            checkpoint, self._is_open = self._checkpoint, False
            if self._was_opened:
                checkpoint = replace(checkpoint)  # without what it has cached, since the tokenizer may have grown too
                if close:
                    close()
                gc.collect()  # an engine's layers refer to each other
                torch.cuda.empty_cache()  # the size of a KV cache follows the free memory
            # A call may come from inside a training step or an evaluation, and the self-tests need gradients.
            with torch.inference_mode(False), without_autocast():
                self._snapshot = None if checkpoint.model is None else Snapshot(checkpoint.model)
                open_model(checkpoint)
            self._was_opened = self._is_open = True


@contextmanager
def without_autocast() -> Iterator[None]:
    """Keep to the precision that the engine was tested in, inside the caller's mixed precision too."""
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield
