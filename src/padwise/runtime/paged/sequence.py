"""A sequence as an engine knows it, and the part of it that one step computes."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any


class Sequence:
    def __init__(self, tokens: list[int], client: Hashable = None, *, scores_prompt: bool = False) -> None:
        self.tokens = tokens  # the prompt, then what was generated
        self.client, self.prompt_length = client, len(tokens)
        self.unscored = range(len(tokens) - 1 if scores_prompt else 0)  # positions whose logits are yet to be read
        self.cached = 0  # how many tokens have their keys and values in `blocks`
        self.blocks: list[int] = []
        self.prefixes = [b""]  # the names of its first 0, 1, 2... full blocks
        self.slot = 0  # of a hybrid model's states, while it runs
        self.pieces: list[
            tuple[int, bytes]
        ] = []  # for a hybrid model: where each piece of the prompt ends, and its name

    @property
    def skippable(self) -> int:
        """How many tokens may come from another sequence's blocks, since nobody reads their logits."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1


class SavedState:
    """A hybrid model's states after some tokens. Each layer adds its own when it has computed them."""

    def __init__(self) -> None:
        self.of_layer: dict[Any, Any] = {}


@dataclass(frozen=True)
class Chunk:
    """The tokens from `start` to `end` of a sequence."""

    sequence: Sequence
    start: int
    end: int
    # Another sequence's block, which holds the tokens that come before `start` in this one's. They are copied from it.
    copied_block: int | None = None
    resumes: SavedState | None = None  # at `start`, in place of the sequence's own. An earlier chunk has saved it
    saves: SavedState | None = None  # at `end`

    @property
    def is_last(self) -> bool:
        """Whether its logits give the next token."""
        return self.end == len(self.sequence.tokens)

    @property
    def unscored(self) -> range:
        wanted = self.sequence.unscored
        return range(max(self.start, wanted.start), min(self.end, wanted.stop))


def common_length(first: list[Any], second: list[Any]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
