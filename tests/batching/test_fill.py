import pytest
from hypothesis import given
from hypothesis import strategies as st

from padwise.batching.fill import LengthTally, packed_rows


def padded_slots(lengths, batch_size):
    batches = (lengths[start : start + batch_size] for start in range(0, len(lengths), batch_size))
    return sum(len(batch) * max(batch) for batch in batches)


def best_fit_decreasing(lengths, max_length):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=None)
        if room is not None:
            rooms.remove(room)
        rooms.append((room or max_length) - length)
    return len(rooms)


@given(st.lists(st.integers(1, 25), min_size=1, max_size=80), st.integers(1, 9), st.integers(1, 40))
def test_equals_batching_one_by_one(lengths, batch_size, max_length):
    tally = LengthTally(batch_size, max_length)
    for length in lengths:
        tally.add(length)
    clipped = [min(length, max_length) for length in lengths]
    slots = {
        "fixed": len(clipped) * max_length,
        "dynamic": padded_slots(clipped, batch_size),
        "bucketed": padded_slots(sorted(clipped, reverse=True), batch_size),
        "packed": best_fit_decreasing(clipped, max_length) * max_length,
    }
    assert vars(tally.fill()) == pytest.approx({name: sum(clipped) / total for name, total in slots.items()})


@pytest.mark.parametrize(
    ("file", "length", "rows"), [("wikipedia_512", 512, 8_138_483), ("squad_1_1_384", 384, 40_631)]
)
def test_published_histograms(file, length, rows, shared):
    lines = (shared / f"data/lengths/{file}.txt").read_text().splitlines()
    counts = [int(line.split()[-1]) for line in lines if line and not line.startswith("#")]
    assert packed_rows(dict(enumerate(counts, 1)), length) == rows
