"""Cut a hybrid model's prompts into pieces, and let a prompt go on from the last piece that another has computed.

Such a model's rounding depends on where a prompt is cut, so the cuts depend on the prompt alone. A piece's name covers
its tokens and all cuts before it: equal names mean equal bits, in the states and in the blocks.
"""

from collections import OrderedDict

from padwise.runtime.paged.block_manager import BlockManager, longer_prefix
from padwise.runtime.paged.sequence import Chunk, SavedState, Sequence

_SAVED_STATES = 16  # each as large as a running sequence's


class Pieces:
    def __init__(self, block_manager: BlockManager, size: int) -> None:
        self._blocks, self._size = block_manager, size
        self._saved: OrderedDict[bytes, SavedState] = OrderedDict()  # the longest unused first
        self._borrowed: list[int] = []  # blocks that the planned step copies from

    def release(self) -> None:
        """Give back what the last step borrowed, once it has run."""
        self._blocks.free(self._borrowed)
        self._borrowed = []

    def next_chunk(self, sequence: Sequence) -> Chunk:
        """Return the next piece of a sequence that has all its blocks, or past the last piece, its next token."""
        if sequence.cached >= sequence.prompt_length - 1:
            return Chunk(sequence, sequence.cached, sequence.cached + 1)
        sequence.pieces = sequence.pieces or self._cut(sequence)
        start, copied_block, resumes = self._skip(sequence)
        end, name = next((each for each in sequence.pieces if each[0] > start), (start + 1, None))
        if name is None:
            return Chunk(sequence, start, end, copied_block, resumes)
        # The step's chunks run in order in each layer, so a later one can go on from this at once.
        for index, block_name in self._block_names(start, end, name, has_tail=end == sequence.pieces[-1][0]).items():
            self._blocks.publish(sequence.blocks[index], block_name)
        self._saved[name] = saves = SavedState()
        self._saved.move_to_end(name)
        if len(self._saved) > _SAVED_STATES:
            self._saved.popitem(last=False)
        return Chunk(sequence, start, end, copied_block, resumes, saves)

    def _cut(self, sequence: Sequence) -> list[tuple[int, bytes]]:
        """Cut all but the last token, whose logits each sequence needs for itself."""
        pieces, name = [], b""
        for start in range(0, sequence.prompt_length - 1, self._size):
            end = min(start + self._size, sequence.prompt_length - 1)
            pieces.append((end, name := longer_prefix(name, sequence.tokens[start:end])))
        return pieces

    def _block_names(self, start: int, end: int, name: bytes, *, has_tail: bool) -> dict[int, bytes]:
        """Name the blocks that a piece fills, and with `has_tail` the one that it leaves partly filled."""
        size = self._blocks.block_size
        indexes = range(start // size, -(-end // size) if has_tail else end // size)
        return {index: name + index.to_bytes(4, "little") for index in indexes}

    def _skip(self, sequence: Sequence) -> tuple[int, int | None, SavedState | None]:
        """Take the blocks up to the furthest saved state. Returns its position, any block to copy from, and it."""
        found, start, names = None, sequence.cached, dict[int, bytes]()
        for end, name in sequence.pieces:
            if not sequence.cached < end <= sequence.skippable:
                continue
            needed = self._block_names(start, end, name, has_tail=True)
            full = self._block_names(start, end, name, has_tail=False)
            if not all(map(self._blocks.holds, full.values())):
                break
            if name in self._saved and all(map(self._blocks.holds, needed.values())):
                found = end, name, names | needed
            start, names = end, names | full
        if found is None:
            return sequence.cached, None, None
        (end, name, names), copied_block = found, None
        for index, block_name in names.items():
            block = self._blocks.share(block_name)
            assert block is not None
            if index < end // self._blocks.block_size:
                self._blocks.free([sequence.blocks[index]])
                sequence.blocks[index] = block
            else:
                self._borrowed.append(copied_block := block)
        self._saved.move_to_end(name)
        return end, copied_block, self._saved[name]
