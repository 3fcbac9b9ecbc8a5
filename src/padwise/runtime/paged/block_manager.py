"""Which blocks of the KV cache are in use, and which hold a prefix that another sequence can start from."""

import hashlib
import math
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence


class BlockManager:
    """A block that is given back keeps its prefix until no other block is free. The longest unused goes first.

    Beyond `idle_tokens` of such blocks, one of them is also taken in place of memory that was never written.
    """

    def __init__(self, blocks: int, block_size: int, idle_tokens: float = math.inf) -> None:
        self.num_blocks, self.block_size, self.idle_tokens = blocks, block_size, idle_tokens
        self._users: Counter[int] = Counter()
        self._blank: list[int] = []  # given back, with nothing worth keeping
        self._idle: OrderedDict[int, None] = OrderedDict()  # given back, with a prefix; the oldest first
        self._block_with: dict[bytes, int] = {}
        self._prefix_in: dict[int, bytes] = {}

    @property
    def num_free_blocks(self) -> int:
        return self.num_blocks - len(self._users)

    def allocate(self) -> int:
        """Take a block. The caller must know that one is free."""
        touched = len(self._users) + len(self._blank) + len(self._idle)
        if self._blank:
            block = self._blank.pop()
        elif touched < self.num_blocks and len(self._idle) * self.block_size <= self.idle_tokens:
            block = touched
        else:
            self._forget(block := next(iter(self._idle)))
        self._users[block] = 1
        return block

    def holds(self, prefix: bytes) -> bool:
        return prefix in self._block_with

    def share(self, prefix: bytes) -> int | None:
        """Take the block that ends this prefix, if there is one."""
        if (block := self._block_with.get(prefix)) is not None:
            self._idle.pop(block, None)
            self._users[block] += 1
        return block

    def take_over(self, prefix: bytes) -> int | None:
        """Take the partly filled block that ends this prefix, if there is one, to write more tokens into it."""
        if (block := self._block_with.get(prefix)) is not None:
            self._forget(block)
            self._users[block] = 1
        return block

    def publish(self, block: int, prefix: bytes) -> None:
        if prefix not in self._block_with:
            self._block_with[prefix], self._prefix_in[block] = block, prefix

    def free(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a sequence's start, which others are likeliest to share, goes last
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._prefix_in:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def _forget(self, block: int) -> None:
        del self._idle[block], self._block_with[self._prefix_in.pop(block)]


def longer_prefix(prefix: bytes, tokens: Sequence[int]) -> bytes:
    """Return the name of a prefix with one more block of tokens, which may be partly filled."""
    return hashlib.blake2b(prefix + array("q", tokens).tobytes(), digest_size=16).digest()
