"""Ordinary padded batches after `unpad`, against the same rows alone or the same batch before."""

import copy
import gc
import inspect
import pickle
import weakref
from functools import cache

import peft
import pytest
import torch
from alone import (
    assert_same_gradients,
    difference,
    gradients,
    logits_alone,
    padded,
    tokens_through_first_mlp,
    with_unpadded_copy,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import slow
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint
from transformers import (
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    LlamaForCausalLM,
)
from transformers.integrations.neftune import activate_neftune
from zoo import tiny_model

from padwise import Collator, ModelError, PadwiseError, Savings, check_batch, savings, unpad

PROMPT = list(range(10, 26))
ROWS = [[*PROMPT, 40, 41, 42], [50, 51], [*PROMPT, *range(60, 70)], PROMPT[:5]]
REAL, DISTINCT = 52, 31


def labelled(rows=ROWS, side="right"):
    batch = padded(rows, side)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


@cache
def pair(model_type):
    return with_unpadded_copy(tiny_model(model_type))


@st.composite
def masked_batches(draw):
    """Rows that branch off each other anywhere, with pads on either side and in between."""
    rows = []
    for _ in range(draw(st.integers(1, 5))):
        start = draw(st.sampled_from(rows))[: draw(st.integers(0, 20))] if rows else []
        rows.append(start + draw(st.lists(st.integers(10, 13), min_size=not rows, max_size=16)))
    width = max(map(len, rows)) + draw(st.integers(0, 3))
    ids, mask = torch.ones(len(rows), width, dtype=torch.long), torch.zeros(len(rows), width, dtype=torch.long)
    for index, row in enumerate(rows):
        holes = st.permutations(range(width)).map(lambda columns, row=row: sorted(columns[: len(row)]))
        columns = list(draw(st.sampled_from([range(len(row)), range(width - len(row), width)]) | holes))
        ids[index, columns], mask[index, columns] = torch.tensor(row, dtype=torch.long), 1
    return rows, {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("model_type", ["lfm2", *map(slow, ["mistral", "gpt2", "gpt_oss", "qwen3_5_text"])])
@settings(max_examples=25)
@given(masked_batches(), st.booleans())
def test_each_row_gets_its_result_and_its_gradients_alone(model_type, rows_and_batch, share_prefixes):
    (rows, batch), (plain, model) = rows_and_batch, pair(model_type)
    expected = logits_alone(plain, rows)
    logits = unpad(model, share_prefixes)(**batch).logits
    assert logits.shape[:2] == batch["input_ids"].shape
    found, weights = logits[batch["attention_mask"] == 1], torch.rand(expected.shape)
    assert difference(found, expected) < 1e-4
    assert_same_gradients(gradients(model, (found * weights).sum()), gradients(plain, (expected * weights).sum()))


@pytest.mark.parametrize(("share_prefixes", "computed"), [(True, DISTINCT), (False, REAL)])
def test_layers_and_head_compute_each_token_once(share_prefixes, computed):
    plain, model = with_unpadded_copy(tiny_model("llama"), share_prefixes=share_prefixes)
    seen = tokens_through_first_mlp(model)
    model(**labelled())
    model.lm_head.register_forward_hook(lambda _, args, out: seen.extend([args[0].shape[1], out.shape[1]]))
    assert model(**labelled()).loss.item() == pytest.approx(plain(**labelled()).loss.item(), rel=1e-5)
    assert seen == [computed] * 4
    assert savings(model) == Savings(2 * 104, 2 * REAL, 2 * computed)

    last = model(**padded(ROWS), logits_to_keep=8).logits
    assert seen[-1] < 4 * 8 / 2
    assert torch.allclose(last[2], plain(**padded(ROWS), logits_to_keep=8).logits[2], atol=1e-4)


def test_a_batch_with_nothing_to_save_takes_the_models_own_path():
    plain, model = with_unpadded_copy(tiny_model("llama", max_position_embeddings=128))
    ids = torch.arange(10, 250).view(3, 80).index_fill(1, torch.tensor(0), 5)  # only BOS is common
    assert torch.equal(model(ids).logits, plain(ids).logits)
    assert savings(model) == Savings(240, 240, 240)


@pytest.mark.parametrize("model_type", ["mixtral", "gemma2"])  # an auxiliary loss; logits that are capped
def test_loss_gradients_and_other_outputs_are_the_padded_ones(model_type):
    plain, model = with_unpadded_copy(tiny_model(model_type))
    batch = labelled() | {"output_hidden_states": True, "output_router_logits": model_type == "mixtral"}
    found, expected, real = model(**batch), plain(**batch), batch["attention_mask"] == 1
    assert list(found) == list(expected)
    assert len(model(**batch, return_dict=False)) == len(expected)
    assert found.loss.item() == pytest.approx(expected.loss.item(), rel=1e-5)
    assert_same_gradients(gradients(model, found.loss), gradients(plain, expected.loss))
    for states, expected_states in zip(found.hidden_states, expected.hidden_states, strict=True):
        assert torch.allclose(states[real], expected_states[real], atol=1e-4)


def test_attention_maps_come_from_the_models_own_path():
    plain = tiny_model("llama")
    plain.set_attn_implementation("eager")
    found, expected = (each(**padded(ROWS), output_attentions=True) for each in with_unpadded_copy(plain))
    assert torch.equal(found.attentions[0], expected.attentions[0])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("model_type", ["bert", "llama", slow("roberta"), slow("modernbert"), slow("albert")])
def test_a_classifier_reads_what_it_reads_alone(model_type, side):
    plain, model = with_unpadded_copy(tiny_model(model_type, AutoModelForSequenceClassification))
    assert torch.allclose(
        model(**padded(ROWS, side)).logits, torch.cat([plain(torch.tensor([row])).logits for row in ROWS]), atol=1e-4
    )
    assert savings(model).computed_tokens == (DISTINCT if model_type == "llama" else REAL)


def test_a_head_of_ones_own_may_treat_each_row_differently():
    class Conditioned(LlamaForCausalLM):
        def forward(self, input_ids, attention_mask):
            states = self.model(input_ids, attention_mask).last_hidden_state
            return self.lm_head(states + torch.arange(len(states))[:, None, None])[attention_mask == 1]

    found, expected = (each(**padded(ROWS)) for each in with_unpadded_copy(Conditioned(pair("llama")[0].config)))
    assert torch.allclose(found, expected, atol=1e-4)


def test_a_pickled_model_stays_unpadded():
    plain, model = pair("lfm2")[0], pickle.loads(pickle.dumps(pair("lfm2")[1]))
    seen = tokens_through_first_mlp(model)
    assert model(**labelled()).loss.item() == pytest.approx(plain(**labelled()).loss.item(), rel=1e-5)
    assert seen[0] <= REAL


def test_check_batch_knows_that_left_padding_needs_no_positions():
    models = with_unpadded_copy(tiny_model("gpt2"))
    reports = [check_batch(padded(ROWS, "left"), each, "classify", ignore="unchecked-batch") for each in models]
    assert [[each.rule for each in report.findings] for report in reports] == [["left-pad-needs-positions"], []]


@pytest.mark.parametrize("side", ["left", "right"])
def test_no_pad_has_a_share_in_a_questions_answer(side):
    plain, model = with_unpadded_copy(tiny_model("bert", AutoModelForQuestionAnswering))
    batch, starts, ends = padded(ROWS, side), torch.tensor([3, 0, 20, 1]), torch.tensor([5, 1, 22, 4])
    alone = [
        plain(torch.tensor([row]), start_positions=starts[[n]], end_positions=ends[[n]]) for n, row in enumerate(ROWS)
    ]
    first = batch["attention_mask"].argmax(1)
    found = model(**batch, start_positions=first + starts, end_positions=first + ends)
    assert found.loss.item() == pytest.approx(sum(each.loss.item() for each in alone) / 4, rel=1e-4)
    expected = torch.cat([each.start_logits[0].softmax(0) for each in alone])
    assert torch.allclose(found.start_logits.softmax(1)[batch["attention_mask"] == 1], expected, atol=1e-5)
    if side == "left":
        with pytest.raises(PadwiseError, match="is on a pad"):
            model(**batch, start_positions=starts, end_positions=ends)
    else:  # an answer that was cut off counts for nothing, as it does alone
        cut, gone = (ends.index_fill(0, torch.tensor(1), column) for column in (9, 99))
        assert (
            len({model(**batch, start_positions=starts, end_positions=each).loss.item() for each in (cut, gone)}) == 1
        )


def with_lora_dropout(model):
    return peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.1, init_lora_weights=False))


def with_neftune(model):
    activate_neftune(model, 5.0)
    return model


@pytest.mark.parametrize(
    "noisy",
    [
        lambda: unpad(tiny_model("llama", attention_dropout=0.1)),
        lambda: with_lora_dropout(unpad(tiny_model("llama"))),
        lambda: with_neftune(unpad(tiny_model("llama"))),
    ],
)
def test_rows_share_no_noise(noisy):
    model = noisy().train()
    seen = tokens_through_first_mlp(model)
    logits = model(**padded(ROWS)).logits
    model.eval()(**padded(ROWS))
    assert seen == [REAL, DISTINCT]
    assert not torch.equal(logits[0, :16], logits[2, :16])


def test_neftune_adds_as_much_noise_as_in_the_padded_batch():
    def largest_noise(model):
        embedding, noises = with_neftune(model.train()).get_input_embeddings(), []
        embedding.register_forward_hook(lambda _, args, out: noises.append(out - embedding.weight[args[0]]))
        model(**padded(ROWS))
        return noises[0].abs().max().item()

    expected, found = map(largest_noise, with_unpadded_copy(tiny_model("llama")))
    assert found == pytest.approx(expected, rel=0.01)


def test_nothing_is_shared_once_a_row_is_long_enough_to_move_its_positions():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    plain, model = with_unpadded_copy(tiny_model("phi3", original_max_position_embeddings=20, rope_parameters=rope))
    batch = padded(ROWS)
    assert difference(model(**batch).logits[batch["attention_mask"] == 1], logits_alone(plain, ROWS)) < 1e-4
    with pytest.raises(PadwiseError, match="over 20 tokens"):
        Collator(plain)([{"input_ids": row} for row in ROWS])


def test_dynamic_rope_forgets_the_longer_rows_before_it():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    plain, model = with_unpadded_copy(tiny_model("llama", max_position_embeddings=16, rope_parameters=rope))
    batch = padded(rows := [ROWS[2], ROWS[0]])
    expected = torch.cat([logits_alone(copy.deepcopy(plain), [row]) for row in rows])
    assert difference(model(**batch).logits[batch["attention_mask"] == 1], expected) < 1e-4


def test_an_adapter_for_each_row_keeps_the_rows():
    plain, model = with_unpadded_copy(with_lora_dropout(tiny_model("llama")).eval())
    batch = padded(ROWS) | {"adapter_names": ["default", "__base__"] * 2}
    assert torch.equal(model(**batch).logits, plain(**batch).logits)


def test_a_cache_that_was_not_asked_for_can_still_be_used():
    def next_logits(model):
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        batch = padded(ROWS, "left")
        cache, mask = model(**batch)[name], torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
        return model(input_ids=torch.full((4, 1), 7), attention_mask=mask, **{name: copy.deepcopy(cache)}).logits

    plain, model = pair("mistral")
    with torch.no_grad():
        expected = torch.stack([logits_alone(plain, [[*row, 7]])[-1] for row in ROWS])
        assert difference(next_logits(model)[:, 0], expected) < 1e-4


def test_a_late_cache_is_of_the_call_that_it_came_with():
    model, batch = copy.deepcopy(pair("mistral")[1]), padded(ROWS)
    with torch.no_grad():
        expected, reused, outdated = (model(**batch, use_cache=each)[1] for each in (True, None, None))
    batch["input_ids"].fill_(7)
    assert torch.equal(reused.layers[0].keys, expected.layers[0].keys)
    assert not reused.layers[0].keys.requires_grad
    model.model.embed_tokens.weight.data.neg_()
    with pytest.raises(PadwiseError, match="use_cache=True"):
        outdated.get_seq_length()


def test_a_pad_id_in_a_text_gets_the_position_that_roberta_gives_it():
    plain, model = with_unpadded_copy(tiny_model("roberta", AutoModelForMaskedLM))
    batch = padded(rows := [[10, 1, 11, 12], [1, 13], [14]])
    assert difference(model(**batch).logits[batch["attention_mask"] == 1], logits_alone(plain, rows)) < 1e-4


def test_positions_that_count_from_0_become_robertas_own():
    plain, model = with_unpadded_copy(tiny_model("roberta", AutoModelForMaskedLM))
    for rows in ([[10, 11, 12], [13, 14]], [[10, 11, 12]]):
        ids, positions = (
            torch.tensor([[each for row in rows for each in of(row)]]) for of in (list, lambda row: range(len(row)))
        )
        assert difference(model(ids, position_ids=positions).logits[0], logits_alone(plain, rows)) < 1e-4


def test_an_adapter_on_the_output_layer_of_a_model_that_has_run():
    def logits(model):
        model(**padded(ROWS))
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
        return adapted(**padded(ROWS)).logits[2]

    assert difference(*map(logits, with_unpadded_copy(tiny_model("llama")))) < 1e-4


def test_logits_of_chosen_columns():
    columns = torch.arange(26).flip(0)
    assert difference(*(each(**padded(ROWS), logits_to_keep=columns).logits[2] for each in pair("mistral"))) < 1e-4


def test_a_row_with_an_image_has_positions_on_three_axes():
    plain, model = with_unpadded_copy(tiny_model("qwen3_vl", AutoModelForImageTextToText))
    vision, image = plain.config.vision_config, plain.config.image_token_id
    batch = padded([[10, 11], [10, 11, plain.config.vision_start_token_id, *[image] * 4, 12, 13]])
    batch["mm_token_type_ids"] = (batch["input_ids"] == image).int()
    batch["pixel_values"] = torch.rand(16, 3 * vision.temporal_patch_size * vision.patch_size**2)
    batch["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    real, counted = batch["attention_mask"] == 1, torch.arange(9)[None]
    assert difference(model(**batch, position_ids=counted).logits[real], plain(**batch).logits[real]) < 1e-4
    assert difference(plain(**batch, position_ids=counted).logits[real], plain(**batch).logits[real]) > 1e-2
    assert savings(model).computed_tokens == 9


def own_checkpointing(model, reentrant):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})


def torchs_checkpointing(model, reentrant):
    kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = checkpoint_wrapper(layer, kind)


@pytest.mark.parametrize(
    ("enable", "reentrant"), [(own_checkpointing, True), (own_checkpointing, False), (torchs_checkpointing, False)]
)
def test_a_hybrid_recomputes_each_batch_with_its_own_boundaries(enable, reentrant):
    plain, model = pair("lfm2")[0], unpad(copy.deepcopy(pair("lfm2")[1]))
    enable(model.train(), reentrant)
    batches = [labelled(), labelled([row[::-1] for row in ROWS]), labelled([PROMPT])]
    found, expected = (
        gradients(each, sum(each(**batch, use_cache=False).loss for batch in batches)) for each in (model, plain)
    )
    assert_same_gradients(found, expected)


def test_checkpointing_that_loses_the_boundaries_raises():
    model = copy.deepcopy(pair("lfm2")[1]).train()
    layer = model.model.layers[0]
    layer.forward = lambda x, own=layer.forward, **rest: checkpoint(lambda x: own(x, **rest), x, use_reentrant=True)
    with pytest.raises(PadwiseError, match="kind of checkpointing"):
        model(**labelled()).loss.backward()


@pytest.mark.parametrize("model_type", ["mistral", "lfm2"])
def test_autocast(model_type):
    with torch.autocast("cpu", torch.bfloat16):
        expected, found = (each(**labelled()).loss for each in pair(model_type))
    assert found.item() == pytest.approx(expected.item(), rel=0.01)
    assert_same_gradients(gradients(pair(model_type)[1], found), gradients(pair(model_type)[0], expected), 0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "most"), [("mistral", 4), ("lfm2", 16)])  # a graph ends at each mixer
def test_compiling_makes_a_fixed_few_graphs(model_type, most):
    (plain, model), graphs = with_unpadded_copy(tiny_model(model_type).train()), []
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled, counts = torch.compile(model, backend=backend), []
    for step in range(13):
        batch = labelled(
            [
                ROWS[0] + [7] * (8 + step),
                *[list(range(30 + n, 33 + 2 * n + step)) for n in range(1 + step % 4)],
                ROWS[2],
            ]
        )
        assert_same_gradients(gradients(model, compiled(**batch).loss), gradients(plain, plain(**batch).loss))
        counts.append(len(graphs))
    assert counts[3] == counts[-1] <= most, counts


def test_a_model_without_its_weights_is_told_the_order_of_calls():
    with pytest.raises(ModelError, match=r"meta device.*Load its weights, then call"):
        unpad(tiny_model("llama").to("meta"))
    with pytest.raises(PadwiseError, match=r"Call padwise\.unpad"):
        savings(tiny_model("llama"))


@pytest.mark.parametrize("model_type", ["llama", "lfm2", "bert"])
def test_outputs_are_freed_without_the_garbage_collector(model_type):
    _, model = pair(model_type)
    gc.disable()
    try:
        output = model(**labelled(), output_hidden_states=True)
        tensors = [weakref.ref(each) for each in (output.logits, *output.hidden_states)]
        del output
        assert all(each() is None for each in tensors)
    finally:
        gc.enable()
