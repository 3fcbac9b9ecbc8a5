"""Choose what each step computes. Sequences join and leave at every step, and prefill shares it with decoding."""

from collections import deque
from collections.abc import Hashable
from itertools import islice

from padwise.runtime.paged.block_manager import BlockManager, longer_prefix
from padwise.runtime.paged.pieces import Pieces
from padwise.runtime.paged.sequence import Chunk, Sequence, common_length

_SHORT_REQUEST = 512  # tokens. A client that needs more gives way to those that do not


class _Client:
    def __init__(self) -> None:
        self.running: list[Sequence] = []  # the oldest first
        self.waiting: deque[Sequence] = deque()
        self.served = 0  # tokens computed so far


class Scheduler:
    """Clients share the slots and each step's tokens evenly. One client's sequences are first come, first served.

    When blocks run out, the youngest sequence of the client that runs the most is preempted, and recomputed later. A
    sequence is admitted with blocks for all its tokens, so only a new token preempts, and the batch always advances.

    Args:
        block_manager: Of a cache that can hold any one sequence.
        max_sequences: The most that run at once.
        max_tokens: The most in a step.
        piece: For a hybrid model, whose rounding depends on where a prompt is cut. Prompts are then cut after each so
            many tokens whatever the step has left, other tokens go one at a time, and only whole pieces are shared.
        least_share: The tokens in a step that a client keeps while it gives way to a short request.
    """

    def __init__(
        self,
        block_manager: BlockManager,
        max_sequences: int,
        max_tokens: int,
        piece: int | None = None,
        least_share: int | None = None,
    ) -> None:
        self.block_manager, self._max_sequences, self._max_tokens = block_manager, max_sequences, max_tokens
        self._piece, self._least_share = piece, least_share or max_tokens
        self._pieces = Pieces(block_manager, piece) if piece else None
        self._clients: dict[Hashable, _Client] = {}  # in the order of their arrival
        self._free_slots = list(reversed(range(max_sequences)))
        self._planned: dict[Sequence, Chunk] = {}
        self.running: list[Sequence] = []
        self.num_waiting = self.preemptions = self.reused_tokens = 0

    def add(self, sequence: Sequence) -> None:
        self._clients.setdefault(sequence.client, _Client()).waiting.append(sequence)
        self.num_waiting += 1

    def remove(self, sequence: Sequence) -> None:
        client = self._clients[sequence.client]
        if sequence in client.running:
            self._publish_tail(sequence)
            self._put_back(sequence)
        client.waiting.remove(sequence)
        self.num_waiting -= 1
        if not client.running and not client.waiting:
            del self._clients[sequence.client]
        if not self._clients:
            self._begin_step()  # since none may come, to give back what the last one borrowed

    def schedule(self) -> list[Chunk]:
        """Plan the next step. Its chunks count as cached from now on, so the caller must compute them or `restart`."""
        self._begin_step()
        has_room = all(self._claim_slot(client) or client.running for client in self._clients.values())
        needs = {client: self._needs(client) for client in self._clients.values() if client.running}
        long = {client for client, tokens in needs.items() if client.served + tokens > _SHORT_REQUEST}
        most_if_long = max(self._least_share, len(needs)) if len(long) < len(needs) else self._max_tokens
        budget = self._max_tokens
        # The smallest need first, so that what it leaves of its share goes to the others.
        for index, client in enumerate(sorted(needs, key=needs.__getitem__)):
            share = -(-budget // (len(needs) - index))
            budget -= self._serve(client, min(share, most_if_long) if client in long else share, may_admit=has_room)
        return list(self._planned.values())

    def schedule_alone(self, sequence: Sequence) -> list[Chunk]:
        """Plan a step of this sequence only. The others are preempted."""
        self._begin_step()
        for other in [each for each in reversed(self.running) if each is not sequence]:
            self._put_back(other)
        if not self.running:
            self._admit(sequence)
        self._plan(sequence, self._max_tokens)
        return list(self._planned.values())

    def restart(self) -> None:
        """Forget the cache, after a step that was not finished."""
        while self.running:
            self._put_back(self.running[-1])
        old = self.block_manager
        self.block_manager = BlockManager(old.num_blocks, old.block_size, old.idle_tokens)
        self._pieces = Pieces(self.block_manager, self._piece) if self._piece else None

    def _begin_step(self) -> None:
        self._planned = {}
        if self._pieces:
            self._pieces.release()

    def _needs(self, client: _Client) -> int:
        sequences = (*client.running, *islice(client.waiting, self._max_sequences))
        return sum(len(each.tokens) - each.cached for each in sequences)

    def _claim_slot(self, client: _Client) -> bool:
        """Admit a client's first sequence, or one more at the cost of a client that runs two more than it does."""
        if not client.waiting or (client.running and self._free_slots):
            return False
        while not self._admit(client.waiting[0]):
            victim = self._victim()
            if len(self._clients[victim.client].running) < len(client.running) + 2:
                return False
            self._preempt(victim)
        return True

    def _serve(self, client: _Client, share: int, *, may_admit: bool) -> int:
        """Plan a client's chunks, and give their tokens."""
        used = count = 0
        while used < share:
            if count == len(client.running) and not (may_admit and client.waiting and self._admit(client.waiting[0])):
                break
            if not (tokens := self._plan(client.running[count], share - used)):
                break
            used, count = used + tokens, count + 1
        client.served += used
        return used

    def _plan(self, sequence: Sequence, budget: int) -> int:
        """Plan a sequence's chunk, and return its number of tokens, or 0 if the sequence had to give way."""
        if not self._grow(sequence):
            return 0
        cached = sequence.cached
        chunk = self._pieces.next_chunk(sequence) if self._pieces else self._next_chunk(sequence, budget)
        self.reused_tokens += chunk.start - cached
        self._planned[sequence], sequence.cached = chunk, chunk.end
        return chunk.end - chunk.start

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        self._take_prefix(sequence)
        copied_tokens, copied_block = self._part_to_copy(sequence)
        start, size = sequence.cached + copied_tokens, self.block_manager.block_size
        end = min(start + budget, len(sequence.tokens))
        # Each layer writes all of a step's keys before it reads any, so a batch mate can share these at once.
        for index in range(start // size, end // size):
            self.block_manager.publish(sequence.blocks[index], self._prefix(sequence, index + 1))
        return Chunk(sequence, start, end, copied_block)

    def _admit(self, sequence: Sequence) -> bool:
        if not self._free_slots:
            return False
        reused = self._take_prefix(sequence)
        # A spare block for each running sequence, or it would be preempted again in a few steps.
        if self._missing_blocks(sequence) + len(self.running) > self.block_manager.num_free_blocks:
            self._free_blocks(sequence)
            return False
        reused += self._take_tail(sequence)
        self._grow(sequence)
        client = self._clients[sequence.client]
        client.waiting.remove(sequence)
        client.running.append(sequence)
        self.running.append(sequence)
        sequence.slot = self._free_slots.pop()
        self.num_waiting -= 1
        self.reused_tokens += reused
        return True

    def _take_prefix(self, sequence: Sequence) -> int:
        """Pass over the next blocks, as far as some sequence has computed them. Gives the tokens that this saves."""
        before, size = sequence.cached, self.block_manager.block_size
        for index in range(before // size, 0 if self._piece else sequence.skippable // size):
            if (block := self.block_manager.share(self._prefix(sequence, index + 1))) is None:
                break
            self.block_manager.free(sequence.blocks[index : index + 1])
            sequence.blocks[index : index + 1] = [block]
            sequence.cached = (index + 1) * size
        return sequence.cached - before

    def _publish_tail(self, sequence: Sequence) -> None:
        """Offer the partly filled last block of a sequence that ends, so that its next turn can go on from there."""
        index, tokens = divmod(sequence.cached, self.block_manager.block_size)
        if tokens and not self._piece:
            self.block_manager.publish(sequence.blocks[index], self._prefix_with_tail(sequence, index, tokens))

    def _take_tail(self, sequence: Sequence) -> int:
        """Go on in the partly filled last block of a sequence that has ended. Gives the tokens that this saves.

        All of the block's tokens must match, since any others would be lost to the chat that they belong to.
        """
        most = 0 if self._piece else min(self.block_manager.block_size - 1, sequence.skippable - sequence.cached)
        for tokens in range(most, 0, -1):
            prefix = self._prefix_with_tail(sequence, len(sequence.blocks), tokens)
            if (block := self.block_manager.take_over(prefix)) is not None:
                sequence.blocks.append(block)
                sequence.cached += tokens
                return tokens
        return 0

    def _part_to_copy(self, sequence: Sequence) -> tuple[int, int | None]:
        """Return how many tokens a sequence's next block has in common with a batch mate's, and that block.

        A system prompt seldom ends where a block does. Only a mate that is planned is sure to keep its blocks.
        """
        start, size = sequence.cached, self.block_manager.block_size
        if start % size or start >= sequence.skippable:
            return 0, None
        index, own = start // size, sequence.tokens[start : min(start + size - 1, sequence.skippable)]
        parts = (
            (common_length(own, mate.tokens[start : min(start + size, mate.cached)]), mate.blocks[index])
            for mate in self._planned
            if mate.cached > start and self._prefix(mate, index) == self._prefix(sequence, index)
        )
        tokens, block = max(parts, default=(0, None))
        return tokens, block if tokens else None

    def _grow(self, sequence: Sequence) -> bool:
        """Give a sequence blocks for all its tokens. Returns False if it had to give way itself."""
        while self._missing_blocks(sequence):
            if self.block_manager.num_free_blocks:
                sequence.blocks.append(self.block_manager.allocate())
                continue
            self._preempt(victim := self._victim())
            if victim is sequence:
                return False
        return True

    def _victim(self) -> Sequence:
        """Choose a sequence to preempt, but none with a chunk in this step, whose blocks a batch mate may share."""
        youngest_first = (each for each in reversed(self.running) if each not in self._planned)
        return max(youngest_first, key=lambda each: len(self._clients[each.client].running))

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._put_back(sequence)

    def _put_back(self, sequence: Sequence) -> None:
        client = self._clients[sequence.client]
        self.running.remove(sequence)
        client.running.remove(sequence)
        client.waiting.appendleft(sequence)
        self.num_waiting += 1
        self._free_slots.append(sequence.slot)
        self._free_blocks(sequence)

    def _free_blocks(self, sequence: Sequence) -> None:
        self.block_manager.free(sequence.blocks)
        sequence.blocks, sequence.cached = [], 0

    def _missing_blocks(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.block_manager.block_size) - len(sequence.blocks)

    def _prefix(self, sequence: Sequence, blocks: int) -> bytes:
        size, prefixes = self.block_manager.block_size, sequence.prefixes
        for index in range(len(prefixes) - 1, blocks):
            prefixes.append(longer_prefix(prefixes[-1], sequence.tokens[index * size : (index + 1) * size]))
        return prefixes[blocks]

    def _prefix_with_tail(self, sequence: Sequence, blocks: int, tokens: int) -> bytes:
        start = blocks * self.block_manager.block_size
        return longer_prefix(self._prefix(sequence, blocks), sequence.tokens[start : start + tokens])
