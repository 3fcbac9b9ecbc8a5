"""What a `Generator` asks of its engine, and how the engine answers."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor
from transformers import PreTrainedModel

from padwise.runtime.paged.sequence import Sequence


class Callbacks(NamedTuple):
    """Where a step's results go. They cannot be returned, since a padded batch is one long call into transformers."""

    score: Callable[[Sequence, Tensor], None]  # takes the logits at a sequence's next unscored positions
    choose: Callable[[list[Sequence], Tensor], None]  # appends a token to each sequence, or removes it
    fail: Callable[[Sequence, Exception], None]  # removes a sequence that makes the model fail even alone


class Engine(Protocol):
    @property
    def capacity(self) -> int:
        """The most tokens that one sequence can have."""

    @property
    def num_waiting(self) -> int:
        """The sequences that have no place in the batch yet."""

    @property
    def cache_use(self) -> float: ...

    def add(self, sequence: Sequence, most_tokens: int) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    def step(self, callbacks: Callbacks) -> None: ...

    def take_up(self, copy_model: Callable[[], PreTrainedModel]) -> None:
        """Run on a new copy of the model, which has other weights, and forget all sequences and prefixes.

        If this raises, as it does when the new weights fail a test, the engine can only be closed.
        """

    def close(self) -> None:
        """Give up the model and its cache. It takes no more steps."""
