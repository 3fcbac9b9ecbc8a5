"""Count what `unpad` saves."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Savings:
    """What a model's batches held since `unpad`, and how much of that it computed. Calls with a cache do not count.

    Attributes:
        slots: Rows times width, which is what the model would compute without `unpad`.
        real_tokens: The slots that were no pads.
        computed_tokens: The tokens that went through its layers, as a mean over their blocks, such as attention and
            MLP. A shared prefix counts once, except in a block that runs it for each sequence, as a recurrence does.
    """

    slots: int = 0
    real_tokens: int = 0
    computed_tokens: int = 0

    def __add__(self, other: "Savings") -> "Savings":
        return Savings(
            self.slots + other.slots, self.real_tokens + other.real_tokens, self.computed_tokens + other.computed_tokens
        )

    def __str__(self) -> str:
        share = f" ({self.computed_tokens / self.slots:.0%} of the slots)" if self.slots else ""
        return f"{self.slots:,} slots, {self.real_tokens:,} real tokens, {self.computed_tokens:,} computed{share}"


# Each is told of every batch of any model in this process, with the name of the model's class.
observers: list[Callable[[str, Savings], None]] = []
