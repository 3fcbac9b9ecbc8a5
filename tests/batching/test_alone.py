"""The measurement of the promise takes any callable, and tells rounding from a leak."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import write_chat_model
from transformers import LayoutLMConfig, LayoutLMModel

from padwise import ModelError, check_batch
from padwise.batching.alone import Alone, Gap
from padwise.batching.padding import Layout

TABLE = torch.randn(20, 8, generator=torch.Generator().manual_seed(0))
SEQUENCES = st.lists(st.lists(st.integers(1, 19), min_size=1, max_size=6), min_size=1, max_size=4)


def running_sum(batch):
    return TABLE[batch["input_ids"]].cumsum(1)


def padded(sequences, side):
    layout = Layout.of(list(map(len, sequences)), side)
    return {"input_ids": layout.pad(sequences, 0), "attention_mask": layout.mask()}


@settings(derandomize=True, max_examples=30, deadline=None)
@given(SEQUENCES)
def test_the_tokens_that_differ_are_those_that_saw_a_pad(sequences):
    alone, width = Alone(running_sum, sequences, torch.float32), max(map(len, sequences))
    assert alone.gap(padded(sequences, "right")).is_rounding
    after_pads = [len(each) < width for each in sequences for _ in each]
    gap = alone.gap(padded(sequences, "left"))
    assert (gap.differs.tolist(), gap.is_rounding) == (after_pads, not any(after_pads))


def test_a_head_that_pools_is_compared_by_row():
    sequences = [[1, 2, 3], [4]]
    alone = Alone(lambda batch: running_sum(batch)[:, -1], sequences, torch.float32)
    assert alone.gap(padded(sequences, "right")).differs.tolist() == [False, True]


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_rounding_is_judged_by_the_precision(precision):
    rounded = TABLE.to(precision)
    assert Gap.between(rounded, TABLE, precision).is_rounding
    assert Gap.between(rounded, TABLE, torch.float32).differs.any()


def test_a_nan_is_never_equal():
    gap = Gap.between(np.full((1, 2), np.nan), np.full((1, 2), np.nan), torch.float32)
    assert gap.differs.all()
    with pytest.raises(ModelError, match="they differ"):
        gap.require_rounding("they differ")


def test_a_sequence_runs_alone_with_each_of_its_arrays(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, batch = LayoutLMModel(LayoutLMConfig(vocab_size=305, **sizes)), padded([[1, 2, 3], [4]], "right")
    batch["bbox"] = np.arange(24).reshape(2, 3, 4)

    def rules(batch):
        return {each.rule for each in check_batch(batch, model, run=True, tokenizer=folder).findings}

    folder = write_chat_model(tmp_path / "model")
    assert "differs-from-alone" not in rules(batch)
    assert "differs-from-alone" in rules(batch | {"attention_mask": padded([[1, 2, 3], [4]], "left")["attention_mask"]})
