import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from padwise.runtime.paged.block_manager import BlockManager
from padwise.runtime.paged.scheduler import Scheduler
from padwise.runtime.paged.sequence import Sequence

# A prompt, how many tokens follow it, the step at which it arrives, after how many more it is cancelled, and its
# client.
REQUESTS = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=12),
    st.integers(1, 9),
    st.integers(0, 12),
    st.none() | st.integers(0, 9),
    st.integers(0, 2),
)


def compute(chunks, memory, size):
    """As a layer does: write every chunk, copy, then read. Each place holds the prefix that its keys came from."""
    for chunk in chunks:
        for position in range(chunk.start, chunk.end):
            memory[chunk.sequence.blocks[position // size], position % size] = chunk.sequence.tokens[: position + 1]
    for chunk in chunks:
        for place in range(chunk.start % size if chunk.copied_block is not None else 0):
            memory[chunk.sequence.blocks[chunk.start // size], place] = memory[chunk.copied_block, place]
    for chunk in chunks:
        for position in range(chunk.end):
            assert (
                memory[chunk.sequence.blocks[position // size], position % size]
                == chunk.sequence.tokens[: position + 1]
            )


@pytest.mark.thorough
@settings(max_examples=400)
@given(
    st.lists(REQUESTS, min_size=1, max_size=12),
    st.integers(1, 4),
    st.integers(0, 6),
    st.integers(1, 5),
    st.integers(1, 16),
)
def test_every_request_ends_reading_its_own_keys_and_every_block_comes_back(requests, size, spare, batch, budget):
    blocks = -(-max(len(prompt) + new - 1 for prompt, new, *_ in requests) // size) + spare
    scheduler, memory, live = Scheduler(BlockManager(blocks, size), batch, budget), {}, {}
    for step in range(13 + 21 * 21 * len(requests)):
        for prompt, new, arrival, patience, client in requests:
            if arrival == step:
                live[sequence := Sequence(list(prompt), client)] = (
                    len(prompt) + new,
                    None if patience is None else step + patience,
                )
                scheduler.add(sequence)
        chunks = scheduler.schedule()
        assert bool(chunks) == bool(live)
        assert len({chunk.sequence.slot for chunk in chunks}) == len(chunks) <= batch
        assert sum(chunk.end - chunk.start for chunk in chunks) <= budget
        compute(chunks, memory, size)
        for chunk in chunks:
            if chunk.is_last:
                chunk.sequence.tokens.append(sum(chunk.sequence.tokens) % 2)
        for sequence, (length, cancelled_at) in list(live.items()):
            if len(sequence.tokens) == length or cancelled_at == step:
                scheduler.remove(sequence)
                del live[sequence]
        if step > 12 and not live:
            break
    assert (live, scheduler.running, scheduler.num_waiting) == ({}, [], 0)
    assert sorted(scheduler.block_manager.allocate() for _ in range(scheduler.block_manager.num_free_blocks)) == list(
        range(blocks)
    )


def test_prefill_shares_a_step_with_decoding_and_reuses_a_prefix():
    scheduler, first, second = (
        Scheduler(BlockManager(20, 2), 4, 5),
        Sequence([1, 2, 3, 4, 5]),
        Sequence([1, 2, 3, 4, *range(9)]),
    )
    scheduler.add(first)
    scheduler.schedule()
    first.tokens.append(6)
    scheduler.add(second)
    assert [(chunk.start, chunk.end) for chunk in scheduler.schedule()] == [(5, 6), (4, 8)]
    assert second.blocks[:2] == first.blocks[:2]


def test_a_prefix_is_shared_to_the_token():
    scheduler, system = Scheduler(BlockManager(20, 4), 4, 99), [1, 2, 3, 4, 5, 6]
    for ending in ([7, 7], [8, 8], [8, 9], []):
        scheduler.add(Sequence(system + ending))
    assert [(chunk.start, chunk.end) for chunk in scheduler.schedule()] == [(0, 8), (6, 8), (7, 8), (5, 6)]


def run_step(scheduler):
    chunks = scheduler.schedule()
    for chunk in chunks:
        if chunk.is_last:
            chunk.sequence.tokens.append(0)
    return Counter(chunk.sequence.client for chunk in chunks for _ in range(chunk.start, chunk.end))


def test_a_short_request_waits_for_neither_many_sequences_nor_a_long_prompt():
    scheduler = Scheduler(BlockManager(1000, 16), 32, 512, least_share=8)
    for number in range(128):
        scheduler.add(Sequence([number] * 10, "many"))
    assert [run_step(scheduler) for _ in range(2)] == [{"many": 320}, {"many": 32}]
    scheduler.add(Sequence(list(range(4000)), "long"))
    assert run_step(scheduler) == {"many": 31, "long": 481}
    scheduler.add(short := Sequence([1] * 20, "short"))
    assert run_step(scheduler) == {"short": 20, "many": 8, "long": 8}
    scheduler.remove(short)
    assert sum(run_step(scheduler).values()) == 512


def test_two_clients_with_many_sequences_end_up_with_half_of_the_slots_each():
    scheduler = Scheduler(BlockManager(1000, 16), 8, 512)
    for client in "ab":
        for number in range(20):
            scheduler.add(Sequence([number], client))
        steps = [run_step(scheduler) for _ in range(6)]
    assert steps[-1] == {"a": 4, "b": 4}


def run_turn(scheduler, memory, chats, reply=5):
    """Let each chat get a reply. Returns how many tokens of each prompt were computed."""
    sequences, computed = [Sequence(chat) for chat in chats], Counter()
    for sequence in sequences:
        scheduler.add(sequence)
    while chunks := scheduler.schedule():
        compute(chunks, memory, scheduler.block_manager.block_size)
        for chunk in chunks:
            sequence = chunk.sequence
            computed[sequence] += max(min(chunk.end, sequence.prompt_length) - chunk.start, 0)
            if chunk.is_last:
                sequence.tokens.append(sum(sequence.tokens) % 2)
                if len(sequence.tokens) == sequence.prompt_length + reply:
                    scheduler.remove(sequence)
    return [computed[sequence] for sequence in sequences]


def test_each_chat_keeps_its_prefix_and_its_reply_to_the_token_while_the_cache_has_room():
    scheduler, memory = Scheduler(BlockManager(40 * 15 + 8, 16), 8, 512), {}
    chats = [[number] * (150 + number) for number in range(40)]
    run_turn(scheduler, memory, chats)
    for _ in range(2):
        for chat in chats:
            chat += [7, 8, 9]
        assert run_turn(scheduler, memory, chats) == [1 + 3] * 40  # A reply's last token was never fed in.


def test_a_full_cache_gives_up_the_prefix_that_was_unused_for_longest():
    scheduler, memory = Scheduler(BlockManager(9, 4), 1, 512), {}
    chats = [[number] * 6 for number in range(4)]  # which take three blocks each
    run_turn(scheduler, memory, chats)
    assert run_turn(scheduler, memory, [[*chat, 9] for chat in reversed(chats)], reply=1) == [2, 2, 2, 12]
    assert {block for block, _ in memory} == set(range(9))


@pytest.mark.thorough
@settings(max_examples=150)
@given(
    st.lists(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 2), st.integers(0, 3)), max_size=4), max_size=5),
    st.integers(2, 5),
    st.integers(0, 12),
    st.integers(1, 4),
    st.integers(1, 16),
)
def test_chats_that_go_on_branch_or_are_cut_read_their_own_keys(turns, size, spare, batch, budget):
    blocks = 40 // size + spare
    scheduler, memory, chats = Scheduler(BlockManager(blocks, size), batch, budget), {}, [[0, 1, 1]]
    for turn in turns:
        earlier = [(chats[index % len(chats)], cut, added) for index, cut, added in turn]
        chats += (new := [chat[: len(chat) - cut] + [1] * added for chat, cut, added in earlier])
        run_turn(scheduler, memory, new, reply=3)
    assert scheduler.block_manager.num_free_blocks == blocks


def test_imports_no_torch():
    code = "import sys, padwise.runtime.paged.scheduler; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_idle_prefixes_can_be_bounded_to_spare_memory():
    blocks, taken = BlockManager(100, 4, idle_tokens=8), set()
    for number in range(20):
        taken.add(block := blocks.allocate())
        blocks.publish(block, bytes([number]))
        blocks.free([block])
    assert len(taken) == 3
