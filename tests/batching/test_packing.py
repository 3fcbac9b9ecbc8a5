from collections import Counter
from functools import cache

import datasets
import numpy as np
import pyarrow
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import edit, random_model, unpacked
from transformers import AutoModel, default_data_collator

from padwise import PadwiseError, PadwiseWarning, pack_dataset, plan_packing, unpad
from padwise.batching.packing.arc_flow import relax
from padwise.batching.packing.heuristics import best_fit, exact_fill
from padwise.batching.packing.plan import deal


@st.composite
def problems(draw, most):
    max_length = draw(st.integers(1, 60))
    return draw(st.lists(st.integers(1, max_length), min_size=1, max_size=most)), max_length


def assert_sound(row_of, rows, lengths, max_length):
    """Each sequence has one row, and no row is empty or too long."""
    used = np.bincount(row_of, lengths)
    assert len(used) == rows
    assert 0 < used.min() <= used.max() <= max_length


def optimum(lengths, max_length):
    @cache
    def search(left, rooms):
        if not left:
            return len(rooms)
        choices = [(*rooms[:i], room - left[0], *rooms[i + 1 :]) for i, room in enumerate(rooms) if room >= left[0]]
        return min(search(left[1:], tuple(sorted(each))) for each in [*choices, (*rooms, max_length - left[0])])

    return search(tuple(lengths), ())


@given(problems(300), st.integers(0, 9))
def test_each_sequence_is_placed_once_and_no_row_is_too_long(problem, seed):
    lengths, max_length = problem
    plan = plan_packing(lengths, max_length, seed=seed)
    assert_sound(plan.row_of, plan.num_rows, lengths, max_length)
    assert sum(lengths) / max_length <= plan.lower_bound <= plan.num_rows
    assert plan.fill == pytest.approx(sum(lengths) / plan.num_rows / max_length)
    assert plan.row_of.tolist() == plan_packing(lengths, max_length, seed=seed).row_of.tolist()


@pytest.mark.thorough
@given(problems(8), st.integers(1, 30))
def test_each_method_is_sound_and_no_bound_passes_the_optimum(problem, times):
    lengths, max_length = problem
    best = optimum(lengths, max_length)
    assert plan_packing(lengths, max_length).lower_bound <= best
    many = np.array(lengths * times)
    counts = Counter(many.tolist())
    relaxed = relax(counts, max_length)
    assert relaxed.lower_bound <= best * times
    rounded = relaxed.whole_rows + best_fit(relaxed.left_over, max_length)
    for packing in (best_fit(counts, max_length), exact_fill(counts, max_length), rounded):
        assert_sound(deal(many, packing, np.random.default_rng(0)), packing.rows, many, max_length)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "max_length", "by_best_fit", "lower_bound", "most"),
    [("wikipedia_512", 512, 8_138_483, 8_135_727, 8_135_800), ("squad_1_1_384", 384, 40_631, 40_195, 40_250)],
)
def test_published_histograms(shared, file, max_length, by_best_fit, lower_bound, most):
    counts = {length: n for length, n in np.loadtxt(shared / f"data/lengths/{file}.txt", int).tolist() if n}
    lengths = np.repeat(list(counts), list(counts.values()))
    plan = plan_packing(lengths, max_length)
    assert best_fit(counts, max_length).rows == by_best_fit
    assert lower_bound == plan.lower_bound <= plan.num_rows <= most
    assert_sound(plan.row_of, plan.num_rows, lengths, max_length)


def test_rows_of_128k_tokens():
    lengths = np.random.default_rng(0).integers(1, 2**17, 20_000)
    plan = plan_packing(lengths, 2**17)
    assert_sound(plan.row_of, plan.num_rows, lengths, 2**17)
    assert plan.num_rows <= 1.005 * plan.lower_bound


def test_rows_are_shuffled_by_the_seed():
    lengths = np.sort(np.random.default_rng(0).integers(300, 512, 2000))
    first, second = (plan_packing(lengths, 512, seed=seed).row_of for seed in (0, 1))
    assert abs(np.corrcoef(first, lengths)[0, 1]) < 0.1
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


@pytest.mark.parametrize(
    ("lengths", "max_length", "cause"),
    [
        ([3, 9], 8, "Sequence 1 has 9"),
        ([3, 0], 8, "Sequence 1 has 0"),
        ([1.5], 8, "whole"),
        ([[1], [1, 2]], 8, "flat"),
        ([1], 0, "at least 1"),
        ([1], int(1e30), "unset"),
    ],
)
def test_bad_lengths(lengths, max_length, cause):
    with pytest.raises(PadwiseError, match=cause):
        plan_packing(lengths, max_length)


def test_no_sequences_need_no_rows():
    assert plan_packing([], 8).num_rows == 0


@pytest.mark.thorough
@given(st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=9), min_size=1, max_size=30))
def test_pack_dataset_keeps_each_sequence_with_its_columns(sequences):
    rows = [{"input_ids": ids, "labels": [i + 1 for i in ids], "text": "left out"} for ids in sequences]
    packed = pack_dataset(pyarrow.Table.from_pylist(rows), 12)
    assert packed.column_names == ["input_ids", "labels", "position_ids", "seq_lengths"]
    expected = sorted((ids, [-100] + [i + 1 for i in ids[1:]], list(range(len(ids)))) for ids in sequences)
    assert unpacked(packed, "input_ids", "labels", "position_ids") == expected
    assert unpacked(pack_dataset(packed, 9), "input_ids", "labels", "position_ids") == expected


def test_a_completion_mask_becomes_labels_which_trainer_keeps():
    packed = pack_dataset(pyarrow.table({"input_ids": [[5, 6, 7]], "completion_mask": [[0, 0, 1]]}), 3)
    assert unpacked(packed, "labels") == [([-100, -100, 7],)]


def test_a_dataset_is_packed_as_it_is_seen_and_without_its_pads():
    rows = {"input_ids": [[0, 5, 6], [7, 8, 9], [4, 0, 0]], "attention_mask": [[0, 1, 1], [1, 1, 1], [1, 0, 0]]}
    packed = pack_dataset(datasets.Dataset.from_dict(rows).select([2, 0]), 3)
    assert isinstance(packed, datasets.Dataset)
    assert (len(packed), unpacked(packed.data, "input_ids")) == (1, [([4],), ([5, 6],)])


@pytest.mark.parametrize(
    ("overflow", "kept"), [("truncate", [[1], [2, 3]]), ("split", [[1], [2, 3], [4, 5], [6]]), ("drop", [[1]])]
)
def test_overflow(overflow, kept):
    table = pyarrow.table({"input_ids": [[1], [2, 3, 4, 5, 6]]})
    with pytest.warns(PadwiseWarning, match="1 of 2 sequences"):
        assert [ids for (ids,) in unpacked(pack_dataset(table, 2, overflow=overflow), "input_ids")] == kept


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"input_ids": [[1], [2, 3, 4]]}, "at index 1, has 3 tokens"),
        ({"input_ids": [[1], []]}, "index 1 has no tokens"),
        ({"input_ids": [[1], [2]], "labels": [[1], [2, 3]]}, "At index 1, 'labels'"),
        ({"input_ids": [[1, 2]], "seq_lengths": [[1]]}, "add up"),
        ({"text": ["a"]}, "Encode first"),
    ],
)
def test_what_cannot_be_packed(columns, cause):
    with pytest.raises(PadwiseError, match=cause):
        pack_dataset(pyarrow.table(columns), 2)


def test_positions_count_from_the_models_first_or_the_rows_own(folder):
    edit(folder / "config.json", model_type="roberta", architectures=["RobertaForMaskedLM"], pad_token_id=1)
    rows = {"input_ids": [[1, 5, 6], [7, 8, 9]], "attention_mask": [[0, 1, 1], [1, 1, 1]]}
    by_model = pack_dataset(pyarrow.table(rows), 5, model=folder)
    by_rows = pack_dataset(pyarrow.table(rows | {"position_ids": [[1, 2, 3], [2, 3, 4]]}), 5)
    assert unpacked(by_model, "position_ids") == unpacked(by_rows, "position_ids") == [([2, 3],), ([2, 3, 4],)]


@pytest.mark.slow
def test_roberta_gets_its_own_positions_from_rows_that_count_from_0():
    model, rows = random_model("roberta", AutoModel, pad_token_id=1), [[5, 6, 7], [8, 9, 10]]
    alone = model(torch.tensor(rows)).last_hidden_state
    packed = pack_dataset(pyarrow.table({"input_ids": rows}), 6).drop_columns("seq_lengths").to_pylist()
    alone = alone if packed[0]["input_ids"][0] == rows[0][0] else alone.flip(0)
    found = unpad(model)(**default_data_collator(packed)).last_hidden_state
    torch.testing.assert_close(found[0], alone.flatten(0, 1), atol=1e-4, rtol=0)
