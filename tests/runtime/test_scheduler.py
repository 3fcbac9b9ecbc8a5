import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from padwise.runtime.generation.block_manager import BlockManager
from padwise.runtime.generation.scheduler import Scheduler, Sequence

# A prompt, how many tokens follow it, the step at which it arrives, and after how many more it is cancelled.
REQUESTS = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=12),
    st.integers(1, 9),
    st.integers(0, 12),
    st.none() | st.integers(0, 9),
)


def compute(chunks, memory, size):
    """As a layer does: write every chunk, then read. Each place holds the whole prefix that its keys came from."""
    for chunk in chunks:
        for position in range(chunk.start, chunk.end):
            memory[chunk.sequence.blocks[position // size], position % size] = chunk.sequence.tokens[: position + 1]
    for chunk in chunks:
        for position in range(chunk.end):
            assert (
                memory[chunk.sequence.blocks[position // size], position % size]
                == chunk.sequence.tokens[: position + 1]
            )


@settings(max_examples=400)
@given(
    st.lists(REQUESTS, min_size=1, max_size=12),
    st.integers(1, 4),
    st.integers(0, 6),
    st.integers(1, 5),
    st.integers(1, 16),
)
def test_every_request_ends_reading_its_own_keys_and_every_block_comes_back(requests, size, spare, batch, budget):
    blocks = -(-max(len(prompt) + new - 1 for prompt, new, _, _ in requests) // size) + spare
    scheduler, memory, live = Scheduler(BlockManager(blocks, size), batch, budget), {}, {}
    for step in range(13 + 21 * 21 * len(requests)):
        for prompt, new, arrival, patience in requests:
            if arrival == step:
                live[sequence := Sequence(list(prompt))] = (
                    len(prompt) + new,
                    None if patience is None else step + patience,
                )
                scheduler.add(sequence)
        chunks = scheduler.schedule()
        assert bool(chunks) == bool(live)
        assert len(chunks) <= batch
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
    assert (live, scheduler.running, list(scheduler.waiting)) == ({}, [], [])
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


def test_prefixes_that_nobody_uses_do_not_fill_a_large_cache():
    scheduler, highest = Scheduler(BlockManager(10**6, 16), 1, 512), 0
    for number in range(2000):
        scheduler.add(sequence := Sequence([number] * 64))
        scheduler.schedule()
        highest = max(highest, *sequence.blocks)
        scheduler.remove(sequence)
    assert highest < 300


def test_imports_no_torch():
    code = "import sys, padwise.runtime.generation.scheduler; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
