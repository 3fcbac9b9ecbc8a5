import pytest
from hypothesis import given
from hypothesis import strategies as st

from padwise import plan_packing
from padwise.batching.fill import LengthTally


def padded_slots(lengths, batch_size):
    batches = (lengths[start : start + batch_size] for start in range(0, len(lengths), batch_size))
    return sum(len(batch) * max(batch) for batch in batches)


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
        "packed": plan_packing(clipped, max_length).num_rows * max_length,
    }
    assert vars(tally.fill) == pytest.approx({name: sum(clipped) / total for name, total in slots.items()})
