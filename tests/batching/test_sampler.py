import json
import warnings
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import ours
from torch.utils.data import DataLoader

from padwise import PadwiseError, PadwiseWarning, TokenBudgetSampler

LENGTHS = np.random.default_rng(0).permutation(np.arange(100, 500))


@given(
    st.lists(st.integers(1, 32), max_size=80),
    st.integers(32, 200),
    st.integers(1, 4),
    st.booleans(),
    st.sampled_from([1, 8]),
)
def test_each_example_comes_once_within_the_budget_in_equal_steps(lengths, budget, ranks, flat, multiple):
    options = {"flat": flat, "pad_to_multiple_of": multiple, "world_size": ranks}
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        samplers = [TokenBudgetSampler(lengths, budget, rank=rank, **options) for rank in range(ranks)]
    for _ in range(2):
        by_rank = [list(sampler) for sampler in samplers]
        assert {len(batches) for batches in by_rank} == {len(sampler) for sampler in samplers} == {len(samplers[0])}
        seen = [index for batch in chain(*by_rank) for index in batch]
        assert set(seen) == set(range(len(lengths)))
        assert (len(seen) > len(lengths)) == bool(ours(warned))
        for batch in chain(*by_rank):
            sizes = [lengths[index] for index in batch]
            width = sum(sizes) if flat else max(sizes)
            assert 0 < (width + -width % multiple) * (1 if flat else len(batch)) <= budget


def test_repeats_only_where_no_split_can_give_equal_steps():
    with pytest.warns(PadwiseWarning, match="1 will come twice"):
        TokenBudgetSampler([9, 9, 9], 10, rank=0, world_size=2)


def test_batches_are_full_and_change_with_the_epoch():
    sampler = TokenBudgetSampler(LENGTHS, 4096)
    first, second = list(sampler), list(sampler)
    assert LENGTHS.sum() / sum(len(batch) * LENGTHS[batch].max() for batch in first) > 0.94
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 4
    assert 0.25 < (np.diff([LENGTHS[batch].max() for batch in first]) > 0).mean() < 0.75
    sampler.set_epoch(0)
    assert [batch.tolist() for batch in DataLoader(range(len(LENGTHS)), batch_sampler=sampler)] == first
    assert list(TokenBudgetSampler(LENGTHS, 4096, seed=1)) != first


@pytest.mark.parametrize("flat", [False, True])
def test_resumes_where_it_stood(flat):
    unbroken, stopped, resumed = (TokenBudgetSampler(LENGTHS, 4096, flat=flat) for _ in range(3))
    expected = [*unbroken, *unbroken, *unbroken]
    before = [*stopped, *islice(stopped, 5)]
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    resumed.set_epoch(1)
    assert [*before, *resumed, *resumed] == expected
    with pytest.raises(PadwiseError, match="in its lengths"):
        TokenBudgetSampler(LENGTHS[::-1], 4096, flat=flat).load_state_dict(stopped.state_dict())


def test_a_sequence_over_the_budget_is_named():
    with pytest.raises(PadwiseError, match="Sequence 1 has 11 tokens, more than max_tokens=10"):
        TokenBudgetSampler([1, 11], 10)


def test_accelerate_may_not_share_the_batches_out_again():
    from accelerate.data_loader import BatchSamplerShard

    def shard(process, **ranks):
        return list(BatchSamplerShard(TokenBudgetSampler([4] * 16, 8, **ranks), 2, process, even_batches=False))

    with pytest.raises(PadwiseError, match="world_size=1"):
        shard(0, rank=0, world_size=2)
    assert sorted(index for rank in (0, 1) for batch in shard(rank, world_size=1) for index in batch) == [*range(16)]
