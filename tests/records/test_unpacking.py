"""The reader, the collator and `pack_dataset` part a row alike, however it marks its sequences."""

from functools import cache

import pyarrow
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import loss_alone, random_model, unpacked
from transformers import AutoModelForCausalLM

from padwise import Collator, PadwiseError, check_batch, pack_dataset, unpad
from padwise.records.columns import Fields
from padwise.records.record import sequences_of
from padwise.records.shapes import to_record

PAD = 1
MARKINGS = ["position_ids", "numbered mask", "seq_idx", "seq_idx and no mask", "seq_lengths", "seq_lengths with pads"]


@cache
def collator():
    return Collator(unpad(random_model("gpt2", AutoModelForCausalLM)), flat=True, return_tensors="np")


def packed_row(sequences, marking, left, right):
    def padded(values, filler):
        return [filler] * left + values + [filler] * right

    numbers = [number for number, ids in enumerate(sequences) for _ in ids]
    lengths = list(map(len, sequences))
    row = {"input_ids": padded([each for ids in sequences for each in ids], PAD)}
    row["attention_mask"] = padded([1] * len(numbers), 0)
    match marking:
        case "position_ids":
            row["position_ids"] = padded([step for length in lengths for step in range(length)], 0)
        case "numbered mask":
            row["attention_mask"] = padded([number + 1 for number in numbers], 0)
        case "seq_idx":
            row["seq_idx"] = padded(numbers, 0)
        case "seq_idx and no mask":
            del row["attention_mask"]
            row["seq_idx"] = padded(numbers, -1)
        case "seq_lengths":
            row["seq_lengths"] = lengths
        case "seq_lengths with pads":
            lengths[0] += left
            lengths[-1] += right
            row["seq_lengths"] = lengths
    return row


@pytest.mark.thorough
@pytest.mark.parametrize("marking", MARKINGS)
@given(
    rows=st.lists(
        st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=4), min_size=1, max_size=3), min_size=1, max_size=3
    ),
    left=st.integers(0, 2),
    right=st.integers(0, 2),
)
def test_each_reader_finds_the_same_sequences(marking, rows, left, right):
    expected = [ids for sequences in rows for ids in sequences]
    given = [packed_row(sequences, marking, left, right) for sequences in rows]

    assert [each.input_ids for row in given for each in sequences_of(to_record(row, Fields()))] == expected
    batch = collator()(given)
    assert batch["input_ids"][0].tolist() == [each for ids in expected for each in ids]
    assert batch["position_ids"][0].tolist() == [step for ids in expected for step in range(len(ids))]
    table = pack_dataset(pyarrow.Table.from_pylist(given), 8)
    assert table.column_names == ["input_ids", "position_ids", "seq_lengths"]
    assert [ids for (ids,) in unpacked(table, "input_ids")] == sorted(expected)


@pytest.mark.parametrize("seq_lengths", [[1, 1], [4, 0], [5, -1], []])
def test_lengths_that_do_not_fit_are_refused_by_each_reader(seq_lengths):
    row = {"input_ids": [5, 6, 7, PAD], "attention_mask": [1, 1, 1, 0], "seq_lengths": seq_lengths}
    good = row | {"seq_lengths": [3]}
    for place, read in {
        "": lambda: to_record(row, Fields()),
        "In example 1, ": lambda: collator()([good, row]),
        "At index 1, ": lambda: pack_dataset(pyarrow.Table.from_pylist([good, row]), 8),
    }.items():
        with pytest.raises(PadwiseError, match=f"^{place}'seq_lengths' should be positive and add up to the 4"):
            read()


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
@pytest.mark.parametrize("marking", ["numbered mask", "seq_idx", "seq_idx and no mask"])
def test_an_unpadded_model_and_check_batch_read_numbered_rows(marking, model_type):
    model, sequences = random_model(model_type, AutoModelForCausalLM), [[5, 6, 7], [8, 9]]
    expected = loss_alone(model, [{"input_ids": ids, "labels": ids} for ids in sequences])
    row = packed_row(sequences, marking, 0, 2) | {"labels": [-100, 6, 7, -100, 9, -100, -100]}
    batch = {key: torch.tensor([values]) for key, values in row.items()}
    assert [finding.rule for finding in check_batch(batch, model, ignore="unchecked-batch").findings] == [
        "packing-leaks"
    ]
    assert unpad(model)(**batch).loss.item() == pytest.approx(expected, rel=1e-5)
    assert check_batch(batch, model, ignore="unchecked-batch").findings == []


def test_positions_that_run_on_across_numbered_sequences_are_a_fault():
    model = unpad(random_model("gpt2", AutoModelForCausalLM))
    batch = {"input_ids": [[5, 6, 7, 8]], "attention_mask": [[1, 1, 2, 2]], "position_ids": [[0, 1, 2, 3]]}
    assert [finding.rule for finding in check_batch(batch, model, ignore="unchecked-batch").findings] == [
        "packing-leaks"
    ]
