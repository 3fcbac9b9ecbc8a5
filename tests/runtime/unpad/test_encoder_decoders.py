"""Encoder-decoders, against each pair alone in a model that padwise has not touched."""

import copy

import model_types
import pytest
import torch
from alone import assert_same_gradients, difference, gradients, padded, tokens_through_first_mlp, with_unpadded_copy
from tiny import slow, thorough
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForSpeechSeq2Seq,
    EncoderDecoderModel,
    T5ForConditionalGeneration,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
from zoo import tiny_model

from padwise import Collator, ModelError, PadwiseError, savings, unpad

IDS = list(range(10, 300))
SOURCES = [IDS[:17], IDS[20:23], IDS[30:61], IDS[90:91]]
ANSWERS = [IDS[100:104], IDS[110:135], IDS[140:141], IDS[150:165]]
LABELS = padded(ANSWERS, pad_id=-100)["input_ids"]
TOKENS = sum(map(len, SOURCES + ANSWERS))


def seq2seq(model_type, auto_class=AutoModelForSeq2SeqLM, **changes):
    if model_type == "t5" and not T5ForConditionalGeneration._supports_sdpa:
        pytest.skip("in this transformers, T5's attention bypasses the interface")
    return tiny_model(model_type, auto_class, decoder_start_token_id=0, **changes)


def alone(model, inputs=None):
    """The answers' logits end to end, their mean loss, and its gradients."""
    inputs = inputs or [{"input_ids": torch.tensor([source])} for source in SOURCES]
    outputs = [model(**each, labels=torch.tensor([answer])) for each, answer in zip(inputs, ANSWERS, strict=True)]
    loss = sum(each.loss * len(answer) for each, answer in zip(outputs, ANSWERS, strict=True)) / sum(map(len, ANSWERS))
    return torch.cat([each.logits[0] for each in outputs]).detach(), loss.item(), gradients(model, loss)


def assert_as_alone(model, batch, expected):
    logits, loss, expected_gradients = expected
    output = model(**batch, labels=LABELS)
    assert difference(output.logits[LABELS != -100], logits) < 1e-3
    assert output.loss.item() == pytest.approx(loss, rel=1e-4)
    assert_same_gradients(gradients(model, output.loss), expected_gradients)


@pytest.mark.parametrize("model_type", ["bart", thorough("t5"), *map(slow, ["marian", "m2m_100"])])
def test_the_loss_and_gradients_are_those_of_each_pair_alone(model_type):
    plain, model = with_unpadded_copy(seq2seq(model_type))
    expected, seen = alone(plain), []
    model.get_output_embeddings().register_forward_hook(lambda _, args, __: seen.append(args[0].shape[1]))
    for side in ("right", "left"):
        assert_as_alone(model, padded(SOURCES, side), expected)
    assert savings(model).computed_tokens == savings(model).real_tokens == 2 * TOKENS
    assert seen == [sum(map(len, ANSWERS))] * 2
    with torch.profiler.profile(record_shapes=True) as profile:
        model(**padded(SOURCES), labels=LABELS)
    softmax = [each.input_shapes[0][0] for each in profile.events() if each.name == "aten::_log_softmax"]
    assert softmax == [sum(map(len, ANSWERS))]


@pytest.mark.slow
def test_no_type_is_silently_wrong_or_drops_out():
    refused = set()
    for model_type in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.keys() - model_types.NO_TINY_ENCODER_DECODER:
        plain = seq2seq(model_type)
        try:
            model = unpad(copy.deepcopy(plain))
        except ModelError:
            refused.add(model_type)
            continue
        assert_as_alone(model, padded(SOURCES, "left"), alone(plain))
        assert savings(model).computed_tokens == TOKENS, model_type
    assert refused == model_types.UNPAD_REFUSES_ENCODER_DECODER


@pytest.mark.thorough
def test_whispers_decoder_computes_no_pad():
    plain, model = with_unpadded_copy(seq2seq("whisper", AutoModelForSpeechSeq2Seq, max_source_positions=20))
    features = torch.randn(len(ANSWERS), plain.config.num_mel_bins, 40)
    assert_as_alone(model, {"input_features": features}, alone(plain, [{"input_features": x[None]} for x in features]))
    assert savings(model).computed_tokens == sum(map(len, ANSWERS))


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", ["bart", "t5"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_under_gradient_checkpointing(model_type, is_reentrant):
    plain, model = with_unpadded_copy(seq2seq(model_type, dropout=0.0, dropout_rate=0.0))
    model.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_as_alone(model, padded(SOURCES), alone(plain))


@pytest.mark.thorough
def test_a_decoders_own_inputs_are_pads_only_where_they_are_made_of_the_labels():
    plain, model = with_unpadded_copy(seq2seq("bart"))
    batch = padded(SOURCES) | {"decoder_input_ids": plain.prepare_decoder_input_ids_from_labels(LABELS)}
    assert_as_alone(model, batch, alone(plain))
    assert savings(model).computed_tokens == TOKENS + 3  # Each shorter row holds its last label's id too.
    batch["decoder_input_ids"] = torch.randint(10, 300, LABELS.shape)  # tokens, though some are not trained
    for labels in (LABELS, None):
        assert difference(model(**batch, labels=labels).logits, plain(**batch, labels=labels).logits) < 1e-3


@pytest.mark.thorough
def test_hidden_states_come_back_in_the_batchs_shape_when_layers_are_dropped_too():
    plain, model = with_unpadded_copy(seq2seq("bart", dropout=0.0, decoder_layerdrop=1.0))
    batch = padded(SOURCES) | {"labels": LABELS, "output_hidden_states": True}
    found, expected = model.train()(**batch), plain.train()(**batch)
    real = batch["attention_mask"] == 1
    for states, wanted in zip(found.encoder_hidden_states, expected.encoder_hidden_states, strict=True):
        assert torch.allclose(states[real], wanted[real], atol=1e-4)
    assert found.loss.item() == pytest.approx(expected.loss.item(), rel=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", ["bart", "t5"])
def test_generate_gives_each_row_its_tokens_alone(model_type):
    plain, model = with_unpadded_copy(seq2seq(model_type))
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "num_beams": 2}
    expected = [plain.generate(torch.tensor([source]), **options)[0].tolist() for source in SOURCES]
    assert model.generate(**padded(SOURCES, "left"), **options).tolist() == expected


@pytest.mark.thorough
def test_what_would_read_pads_or_neighbours_is_refused():
    model, batch = unpad(seq2seq("bart")), padded(SOURCES)
    with pytest.raises(PadwiseError, match="Pad labels on the right"):
        model(**batch, labels=padded(ANSWERS, "left", -100)["input_ids"])
    on_the_left = padded(ANSWERS, "left", -100)
    with pytest.raises(PadwiseError, match="Pad labels on the right"):
        model(**batch, labels=on_the_left["input_ids"], decoder_attention_mask=on_the_left["attention_mask"])
    with pytest.raises(PadwiseError, match="labels on its pads"):
        model(**batch, labels=LABELS.clamp(min=1), decoder_attention_mask=LABELS != -100)
    with pytest.raises(PadwiseError, match="several sequences in a row"):
        model(input_ids=torch.tensor([IDS[:6]]), position_ids=torch.tensor([[0, 1, 2] * 2]), labels=LABELS[:1])
    with pytest.raises(PadwiseError, match="masked pads on the left changed"):
        model(**padded(SOURCES, "left"), labels=LABELS, output_attentions=True)
    with pytest.raises(PadwiseError, match="Pad on the right"):
        unpad(seq2seq("bart", AutoModelForSequenceClassification))(**padded(SOURCES, "left"))


@pytest.mark.thorough
def test_collators_batches_run_without_their_pads():
    plain, model = with_unpadded_copy(seq2seq("t5"))
    seen = tokens_through_first_mlp(model)
    batch = Collator(model, "seq2seq")([{"input_ids": x, "labels": y} for x, y in zip(SOURCES, ANSWERS, strict=True)])
    assert model(**batch).loss.item() == pytest.approx(alone(plain)[1], rel=1e-4)
    assert seen == [sum(map(len, SOURCES))]


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", ["bart", "t5"])
def test_pads_have_no_share_in_an_answers_span(model_type):
    plain, model = with_unpadded_copy(seq2seq(model_type, AutoModelForQuestionAnswering))
    span = {"start_positions": torch.tensor([0]), "end_positions": torch.tensor([0])}
    expected = sum(plain(torch.tensor([source]), **span).loss.item() for source in SOURCES) / len(SOURCES)
    spans = {name: each.repeat(len(SOURCES)) for name, each in span.items()}
    assert model(**padded(SOURCES), **spans).loss.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.thorough
def test_models_that_would_read_pads_or_neighbours_say_so():
    with pytest.raises(ModelError, match="padded sound"):
        unpad(seq2seq("speech_to_text", AutoModelForSpeechSeq2Seq))
    with pytest.raises(ModelError, match="reads another token"):
        unpad(seq2seq("t5gemma", AutoModelForSequenceClassification))
    with pytest.raises(PadwiseError, match="one row at a time"):
        unpad(seq2seq("nllb-moe")).generate(**padded(SOURCES), max_new_tokens=2)


@pytest.mark.thorough
def test_a_mask_that_the_model_would_make_itself_is_not_replaced_by_another():
    decoder = tiny_model("bert", AutoModelForCausalLM, is_decoder=True, add_cross_attention=True)
    joined = EncoderDecoderModel(encoder=tiny_model("bert", AutoModel), decoder=decoder).eval()
    joined.config.decoder_start_token_id, joined.config.pad_token_id = 5, 0
    plain, model = with_unpadded_copy(joined)
    assert_as_alone(model, padded(SOURCES), alone(plain))
    with pytest.raises(PadwiseError, match="Pass decoder_input_ids"):
        model(**padded(SOURCES), labels=LABELS.index_fill(1, torch.tensor([2]), -100))
