"""Every type that works on a CPU is right on CUDA, and in bfloat16 rounds little more than the plain model does."""

import copy
from functools import partial

import model_types
import pytest
import torch
from alone import gradients, logits_alone, padded
from image_models import ALL, chat, image_model, picture, processed
from tiny import NEEDS_CUDA, write_chat_model
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES
from zoo import tiny_model

from padwise import Generator, Scorer, savings, unpad
from padwise.batching.alone import on_device

pytestmark = [*NEEDS_CUDA, pytest.mark.usefixtures("exact_products")]
IDS = torch.randperm(280, generator=torch.Generator().manual_seed(0)).add(10).tolist()
ROWS = [IDS[:17], IDS[20:23], IDS[30:71], IDS[30:65] + IDS[80:85], IDS[90:92]]
NAMES = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *(f"{name}:masked" for name in MODEL_FOR_MASKED_LM_MAPPING_NAMES)}
NAMES -= model_types.NO_TINY_MODEL
DECODERS = (NAMES & set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)) - model_types.NOT_CAUSAL - model_types.GENERATOR_REFUSES


@pytest.fixture
def exact_products(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.backends.cuda.enable_cudnn_sdp(False)  # whose plans would take most of the references' time
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


def errors(found, exact):
    """For each token, as a share of the spread of its logits."""
    found, exact = (each.detach().float().clamp(min=-1e4) for each in (found, exact))
    return (found - exact).norm(dim=-1) / (exact - exact.mean(-1, True)).norm(dim=-1)


def assert_as_close(ours, plain):
    """Compare errors in bfloat16. Not the largest, since a token may round to another expert."""
    assert ours.quantile(0.75) <= 3 * plain.quantile(0.75) + 0.02


def assert_unpad_is_right(plain, alone, together):
    """`alone` and `together` give a model's logits at the real tokens."""
    exact, model = alone(plain.to("cuda")), unpad(copy.deepcopy(plain))
    found = together(model)
    assert errors(found, exact).max() < 2e-3
    ours, expected = gradients(model, found[:, 7].sum()), gradients(plain, exact[:, 7].sum())
    assert (ours - expected).norm() <= 5e-3 * expected.norm()

    try:
        rounded = alone(plain.to(torch.bfloat16))
        rounded[:, 7].sum().backward()
    except RuntimeError as error:
        pytest.skip(f"the plain model does not run in bfloat16: {error}")
    found = together(halved := unpad(copy.deepcopy(plain)))
    assert_as_close(errors(found, exact), errors(rounded, exact))
    assert gradients(halved, found[:, 7].sum()).isfinite().all()
    assert savings(halved).computed_tokens == savings(model).computed_tokens <= savings(model).slots


def at_real_tokens(batch, model):
    batch = on_device(batch, model.device)
    return model(**batch).logits[batch["attention_mask"] == 1]


@pytest.mark.parametrize("name", sorted(NAMES - model_types.UNPAD_REFUSES))
def test_unpad(name):
    model_type, _, is_masked = name.partition(":")
    plain = tiny_model(model_type, AutoModelForMaskedLM if is_masked else AutoModelForCausalLM)
    batch = (
        padded(ROWS, "right", plain.config.pad_token_id) if plain.config.is_encoder_decoder else padded(ROWS, "left")
    )
    assert_unpad_is_right(plain, partial(logits_alone, rows=ROWS), partial(at_real_tokens, batch))


@pytest.mark.parametrize("model_type", ["bart", "t5", "marian", "m2m_100", "pegasus"])
def test_unpad_of_encoder_decoders(model_type):
    answers = ROWS[::-1]
    labels = padded(answers, pad_id=-100)["input_ids"].to("cuda")

    def alone(model):
        pairs = ({"input_ids": [row], "labels": [answer]} for row, answer in zip(ROWS, answers, strict=True))
        return torch.cat([model(**on_device(pair, model.device)).logits[0] for pair in pairs])

    def together(model):
        return model(**on_device(padded(ROWS), model.device), labels=labels).logits[labels != -100]

    assert_unpad_is_right(tiny_model(model_type, AutoModelForSeq2SeqLM, decoder_start_token_id=0), alone, together)


@pytest.mark.parametrize("model_type", ALL)
def test_unpad_with_images(model_type):
    pytest.importorskip("torchvision")
    (plain, processor), cat = image_model(model_type), picture(0)
    chats = [chat("Look: ", cat, "What is it?", reply=each) for each in ("A cat.", "Some small animal, asleep.")]
    chats.append(chat(picture(2, 96, 160), "Describe this picture at some length.", reply="No."))

    def run(rows, model):
        batch = processed(processor, rows)
        cast = {
            name: each.to(model.dtype)
            for name, each in batch.items()
            if torch.is_tensor(each) and each.is_floating_point()
        }
        return at_real_tokens(batch | cast, model)

    assert_unpad_is_right(plain, lambda model: torch.cat([run([each], model) for each in chats]), partial(run, chats))


@torch.no_grad()
def logprobs_alone(model, ids):
    logits = model(input_ids=torch.tensor([ids[:-1]], device=model.device), use_cache=False).logits[0]
    return logits.float().log_softmax(-1)[range(len(ids) - 1), ids[1:]].cpu()


@pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")
@pytest.mark.parametrize("model_type", sorted(DECODERS))
def test_generator_and_scorer(model_type, tmp_path):
    exact, tokenizer = tiny_model(model_type).to("cuda"), write_chat_model(tmp_path / "model")
    for model in (exact, copy.deepcopy(exact).to(torch.bfloat16)):
        try:
            logprobs_alone(model, IDS[:9])
        except RuntimeError as error:
            pytest.skip(f"the plain model does not run in {model.dtype}: {error}")
        generator = Generator(model, max_step_tokens=32, cache_tokens=2048)
        assert generator.fallback is None or model_type in model_types.GENERATOR_PADS
        completions = generator.generate(ROWS, 4, 0, logprobs=0, stop_ids=[])
        found = [(each.prompt_ids + each.token_ids, each.logprobs) for each in completions]
        if model is not exact and not generator.fallback:
            scores = Scorer(model, tokenizer=tokenizer).score(ROWS)
            found += [(row, score.logprobs) for row, score in zip(ROWS, scores, strict=True)]
        expected, rounded = (
            torch.cat([logprobs_alone(each, ids)[-len(logprobs) :] for ids, logprobs in found])
            for each in (exact, model)
        )
        ours = (torch.tensor([each for _, logprobs in found for each in logprobs]) - expected).abs()
        if model is exact:
            assert ours.max() < 3e-3
        else:
            assert_as_close(ours, (rounded - expected).abs())
