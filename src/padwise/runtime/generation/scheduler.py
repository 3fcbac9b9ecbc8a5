"""Choose what each step computes. Sequences join and leave at every step, and prefill shares it with decoding."""

from collections import deque
from dataclasses import dataclass, field

from padwise.runtime.generation.block_manager import BlockManager, longer_prefix


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then what was generated
    cached: int = 0  # how many of them have their keys and values in `blocks`
    blocks: list[int] = field(default_factory=list)
    prefixes: list[bytes] = field(default_factory=lambda: [b""])  # the names of its first 0, 1, 2... full blocks


@dataclass(frozen=True)
class Chunk:
    """The tokens from `start` to `end` of a sequence."""

    sequence: Sequence
    start: int
    end: int

    @property
    def is_last(self) -> bool:
        """Whether its logits give the next token."""
        return self.end == len(self.sequence.tokens)


class Scheduler:
    """First come, first served. When blocks run out, the youngest sequence is preempted and recomputed later.

    The oldest therefore always advances, provided that no sequence is longer than the whole cache.
    """

    def __init__(self, block_manager: BlockManager, max_sequences: int, max_tokens: int) -> None:
        self.block_manager, self._max_sequences, self._max_tokens = block_manager, max_sequences, max_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = self.reused_tokens = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._evict(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step. Its chunks count as cached from now on, so the caller must compute them or `restart`."""
        chunks: list[Chunk] = []
        budget = self._max_tokens
        while budget and (len(chunks) < len(self.running) or self._admit()):
            sequence = self.running[len(chunks)]
            end = min(len(sequence.tokens), sequence.cached + budget)
            if not self._grow(sequence, end):
                break
            chunks.append(Chunk(sequence, sequence.cached, end))
            budget -= end - sequence.cached
            # Each layer writes all of a step's keys before it reads any, so a batch mate can share these at once.
            for index in range(sequence.cached // self.block_manager.block_size, end // self.block_manager.block_size):
                self.block_manager.publish(sequence.blocks[index], self._prefix(sequence, index + 1))
            sequence.cached = end
        return chunks

    def restart(self) -> None:
        """Forget the cache, after a step that was not finished."""
        while self.running:
            self._put_back()
        self.block_manager = BlockManager(self.block_manager.num_blocks, self.block_manager.block_size)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_sequences:
            return False
        sequence, size = self.waiting[0], self.block_manager.block_size
        shareable = (len(sequence.tokens) - 1) // size  # its last token must be computed, for the logits
        while len(sequence.blocks) < shareable:
            if (block := self.block_manager.share(self._prefix(sequence, len(sequence.blocks) + 1))) is None:
                break
            sequence.blocks.append(block)
        # A spare block for each running sequence, or it would be preempted again in a few steps.
        if (
            self._blocks_for(len(sequence.tokens)) - len(sequence.blocks) + len(self.running)
            > self.block_manager.num_free_blocks
        ):
            self._evict(sequence)
            return False
        sequence.cached = len(sequence.blocks) * size
        self.reused_tokens += sequence.cached
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        """False if the sequence had to give way itself."""
        while len(sequence.blocks) < self._blocks_for(tokens):
            if self.block_manager.num_free_blocks:
                sequence.blocks.append(self.block_manager.allocate())
                continue
            self.preemptions += 1
            if self._put_back() is sequence:
                return False
        return True

    def _put_back(self) -> Sequence:
        youngest = self.running.pop()
        self._evict(youngest)
        self.waiting.appendleft(youngest)
        return youngest

    def _evict(self, sequence: Sequence) -> None:
        self.block_manager.free(sequence.blocks)
        sequence.blocks, sequence.cached = [], 0

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_manager.block_size)

    def _prefix(self, sequence: Sequence, blocks: int) -> bytes:
        size, prefixes = self.block_manager.block_size, sequence.prefixes
        for index in range(len(prefixes) - 1, blocks):
            prefixes.append(longer_prefix(prefixes[-1], sequence.tokens[index * size : (index + 1) * size]))
        return prefixes[blocks]
