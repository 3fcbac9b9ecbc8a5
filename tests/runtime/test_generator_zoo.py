"""Every type of decoder in transformers generates what its plain forward pass gives, or says that it cannot."""

import warnings

import model_types
import pytest
import torch
from tiny import DEVICES, slow
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from zoo import tiny_model

from padwise import Generator, PadwiseError

IDS = torch.randperm(280, generator=torch.Generator().manual_seed(0)).add(10).tolist()
PROMPTS = [IDS[:17], IDS[20:23], IDS[30:71], IDS[30:65] + IDS[80:85], IDS[90:91]]
HYBRIDS = ["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h", "falcon_h1", "mamba2"]
HYBRIDS += ["gemma4_text", "gemma4_unified"]
PARTS = 4  # so that workers can share the sweep


@torch.no_grad()
def is_causal(model):
    """Or its forward pass is no reference for generating."""
    short, long = (model(input_ids=torch.tensor([IDS[:end]]), use_cache=False).logits[0, :20] for end in (20, 45))
    return torch.allclose(short, long, atol=1e-3)


@torch.no_grad()
def largest_error(model, generator):
    """Of a chosen token's log-probability, against the best that the whole sequence gives in one call."""
    errors = [0.0]
    for done in generator.generate(PROMPTS, 5, 0, logprobs=0, stop_ids=[]):
        assert done.error is None
        ids = torch.tensor([done.prompt_ids + done.token_ids[:-1]], device=model.device)
        expected = model(input_ids=ids, use_cache=False).logits[0, -5:].log_softmax(-1).amax(-1).cpu()
        errors.append(float((expected - torch.tensor(done.logprobs)).abs().max()))
    return max(errors)


@pytest.mark.thorough
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", [name if name == "lfm2" else slow(name) for name in HYBRIDS])
def test_hybrid_models_are_batched_continuously(model_type, device):
    model = tiny_model(model_type).to(device)
    for tuned in (True, False):
        # Too few slots and blocks for all, so that sequences take over each other's.
        generator = Generator(model, 3, max_step_tokens=16, cache_tokens=96, tuned=tuned)
        assert (generator.fallback, generator.is_batch_invariant) == (None, tuned and device == "cpu")
        assert largest_error(model, generator) < 1e-3


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_no_type_generates_wrongly_or_drops_out(part):
    unexpected = {}
    for model_type in list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)[part::PARTS]:
        outcome, allowed = outcome_of(model_type)
        if outcome and model_type not in allowed:
            unexpected[model_type] = outcome
    assert unexpected == {}


def outcome_of(model_type):
    """What keeps it from being paged and right, and the types that this may happen to."""
    try:
        if not is_causal(model := tiny_model(model_type)):
            return "it is not causal", model_types.NOT_CAUSAL
    except Exception as error:
        return repr(error), model_types.NO_TINY_MODEL
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            generator = Generator(model, max_step_tokens=32, cache_tokens=512)
        except PadwiseError as error:
            return str(error), model_types.GENERATOR_REFUSES
        if not largest_error(model, generator) < 3e-3:
            return "it generates wrongly", ()
    return generator.fallback, model_types.GENERATOR_PADS
