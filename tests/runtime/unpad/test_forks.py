"""Hybrid models that go on from a shared prefix's state, against each sequence alone."""

from functools import cache, partial

import numpy as np
import peft
import pytest
import torch
import transformers
from alone import assert_same_gradients, difference, gradients, logits_alone, padded, with_unpadded_copy
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version
from tiny import slow, thorough, training_arguments
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers import AutoModelForImageTextToText
from transformers.models.qwen3_5 import modeling_qwen3_5
from zoo import tiny_model

from padwise import savings, unpad
from padwise.batching.prefixes import prefix_tree
from padwise.batching.segments import LEAST_LEAF, plan_calls
from padwise.runtime.unpad.flat_row import FlatRow
from padwise.runtime.unpad.forks import Calls

PROMPT, TURN = list(range(10, 55)), list(range(100, 140))
ROWS = [[*PROMPT, 7, 8, 9], [*PROMPT, *TURN, 5, 6], [60, 61], [*PROMPT, *TURN, *range(200, 209)], [*PROMPT, 3, 4, 5]]
DISTINCT = len({tuple(row[: end + 1]) for row in ROWS for end in range(len(row))})
HYBRIDS = ["qwen3_next", "granitemoehybrid", "nemotron_h", "falcon_h1", "bamba", "mamba2", "lfm2_moe", "olmo_hybrid"]
FORKS = Version(transformers.__version__) >= Version("5.17")
needs_forks = pytest.mark.skipif(not FORKS, reason="this transformers goes on from a state only one token at a time")


def assert_as_alone(plain, model, rows=ROWS):
    batch, expected = padded(rows, "left"), logits_alone(plain, rows)
    found = model(**batch).logits[batch["attention_mask"] == 1]
    assert difference(found, expected) < 1e-3
    assert_same_gradients(gradients(model, found[:, 7].sum()), gradients(plain, expected[:, 7].sum()))


@needs_forks
@pytest.mark.parametrize("model_type", ["lfm2", thorough("qwen3_5_text"), *map(slow, HYBRIDS)])
def test_each_distinct_token_is_computed_once(model_type):
    plain, model = with_unpadded_copy(tiny_model(model_type).train())
    assert_as_alone(plain, model)
    assert savings(model).computed_tokens == DISTINCT


@needs_forks
@pytest.mark.slow
def test_the_text_side_of_a_multimodal_hybrid():
    plain, model = with_unpadded_copy(tiny_model("qwen3_5", AutoModelForImageTextToText))
    assert_as_alone(plain, model)
    assert savings(model).computed_tokens == DISTINCT


def saving_products(_, operation, *__, **___):
    return CheckpointPolicy.MUST_SAVE if operation is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", ["lfm2", slow("qwen3_5_text"), slow("granitemoehybrid")])
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, saving_products)},
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_the_first_fork_may_come_inside_a_checkpoint(model_type, options):
    plain, model = with_unpadded_copy(tiny_model(model_type).train())
    model.gradient_checkpointing_enable(options)
    state = torch.get_rng_state()
    assert_as_alone(plain, model)
    assert torch.equal(torch.get_rng_state(), state)
    assert savings(model).computed_tokens == DISTINCT or not FORKS


@needs_forks
@pytest.mark.thorough
@pytest.mark.parametrize("model_type", ["lfm2", slow("qwen3_5_text"), slow("nemotron_h")])
def test_a_trainers_arguments_reach_the_mixers_as_they_are(model_type, tmp_path):
    model, batch = unpad(tiny_model(model_type)), padded(ROWS)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    loss = model(**batch).loss.item()
    arguments = training_arguments(transformers.TrainingArguments, tmp_path, max_steps=1)
    trainer = transformers.Trainer(model, arguments, lambda _: batch, [{"input_ids": [5]}])
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(loss, rel=1e-4)
    assert trainer.train().training_loss == pytest.approx(loss, rel=1e-4)
    assert savings(model).computed_tokens == 3 * DISTINCT


def test_a_mixer_may_be_wrapped_before_or_after():
    def wrap(mixer):
        own = mixer.forward
        mixer.forward = lambda *args, **kwargs: own(*args, **kwargs) * 1

    plain, model = tiny_model("lfm2"), tiny_model("lfm2")
    for prepare in (unpad, lambda each: each):
        wrap(model.model.layers[0].conv)
        assert_as_alone(plain, prepare(model))


@needs_forks
@pytest.mark.parametrize("context", [torch.inference_mode, partial(torch.autocast, "cpu", torch.bfloat16)])
def test_the_first_fork_may_come_without_gradients_or_under_autocast(context):
    plain, model = with_unpadded_copy(tiny_model("lfm2"))
    with context():
        model(**padded(ROWS))
    assert savings(model).computed_tokens == DISTINCT
    assert_as_alone(plain, model)


@pytest.mark.thorough
def test_adapters():
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    assert_as_alone(*with_unpadded_copy(peft.get_peft_model(tiny_model("qwen3_5_text"), config)))


def without_gradient(scan, *args, **options):
    output, state = scan(*args, **options)
    return output, None if state is None else state.detach()


def from_no_state(scan, *args, **options):
    return scan(*args, **options | {"initial_state": None})


@needs_forks
@pytest.mark.thorough
@pytest.mark.parametrize("kernel", [without_gradient, from_no_state])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_that_cannot_fork_shares_only_the_projections(kernel, dtype, monkeypatch):
    """The kernel comes after `unpad`, as it does when a model moves to its GPU."""
    (plain, model), seen = with_unpadded_copy(tiny_model("qwen3_5_text")), []
    scan = partial(kernel, modeling_qwen3_5.torch_chunk_gated_delta_rule)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", scan)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        model(**padded(ROWS))
    assert savings(model).computed_tokens > DISTINCT
    model.model.layers[0].linear_attn.in_proj_qkv.register_forward_hook(
        lambda _, args, __: seen.append(args[0].shape[1])
    )
    assert_as_alone(plain, model)
    assert sum(seen) == DISTINCT


@cache
def hybrids():
    return with_unpadded_copy(tiny_model("lfm2"))


# Each sequence is made of a few runs, so that many begin alike.
TREES = st.lists(
    st.lists(st.sampled_from([[5], [6], [7] * 9, [8] * 20, [9] * 33]), min_size=1, max_size=4).map(
        lambda runs: [token for run in runs for token in run]
    ),
    min_size=2,
    max_size=7,
)


@pytest.mark.thorough
@settings(max_examples=40)
@given(TREES, st.booleans())
def test_any_tree_of_prefixes(rows, as_on_a_gpu):
    def planned(row, *args):
        own(row, *args)
        row.mixer_calls = Calls(row, 16, pads=True)

    (plain, model), own = hybrids(), FlatRow.__init__
    with pytest.MonkeyPatch.context() as patch:
        if as_on_a_gpu:
            patch.setattr(FlatRow, "__init__", planned)
        assert_as_alone(plain, model, rows)


@settings(max_examples=150)
@given(TREES, st.sampled_from([1, 32, 2048]), st.booleans())
def test_the_calls_cover_each_sequence_from_its_first_token(rows, call_tokens, pads):
    tree = prefix_tree(np.concatenate(rows)[:, None], np.array(list(map(len, rows))))
    branches = [rows[each] for each in tree.sequences]
    shared = [len(branch) - own for branch, own in zip(branches, tree.own_lengths, strict=True)]
    calls, read = plan_calls(list(map(len, branches)), shared, call_tokens, pads=pads), []
    for call in calls:
        sizes = [each.end - each.start for each in call]
        assert sizes[0] == max(sizes)
        assert pads or sizes[0] == min(sizes)
        assert len({each.stem is None for each in call}) == 1
        assert call[0].stem is None or min(sizes) >= LEAST_LEAF
        read.append(
            [([] if stem is None else read[stem][0]) + branches[each][start:end] for each, start, end, stem in call]
        )
    stems = {each.stem for call in calls for each in call}
    assert sorted(each for number, call in enumerate(read) if number not in stems for each in call) == sorted(branches)
