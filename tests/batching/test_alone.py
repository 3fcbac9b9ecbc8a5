"""The measurement of the promise takes any callable, and tells rounding from a leak."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import write_chat_model
from transformers import BertConfig, BertForSequenceClassification, LayoutLMConfig, LayoutLMModel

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


@pytest.mark.parametrize("ban", [-1e4, -1e9, torch.finfo().min, -torch.inf])
def test_a_banned_token_hides_no_difference(ban):
    logits = TABLE.index_fill(1, torch.tensor(0), ban)
    assert Gap.between(logits, logits, torch.float32).is_rounding
    assert Gap.between((TABLE + 0.01).index_fill(1, torch.tensor(0), ban), logits, torch.float32).differs.all()


def test_a_nan_is_never_equal():
    gap = Gap.between(TABLE * torch.nan, TABLE * torch.nan, torch.float32)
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


def test_a_new_heads_small_scores_are_compared_too(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, batch = BertForSequenceClassification(BertConfig(vocab_size=305, **sizes)), padded([[1] * 9, [4]], "right")

    def rules(batch):
        return {each.rule for each in check_batch(batch, model, run=True, tokenizer=folder).findings}

    assert "differs-from-alone" not in rules(batch)
    assert "differs-from-alone" in rules({"input_ids": batch["input_ids"]})
    assert "left-pad-needs-positions" in rules(padded([[1] * 9, [4]], "left"))
