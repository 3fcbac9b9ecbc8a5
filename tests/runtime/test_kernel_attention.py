"""A model that was loaded with flash or flex attention runs in an engine, on the attention that computes the same."""

import numpy as np
import pytest
import torch
from tiny import END, EOS, edit, ours, save_weights, slow
from transformers import AutoModel
from zoo import tiny_model

from padwise import Embedder, Generator, Scorer

IDS = [3 + (11 * i * i) % 290 for i in range(40)]


def on_attention(model, name):
    """transformers loads a model with flash attention only where that is installed, and then keeps just its name."""
    model.config._attn_implementation = name
    return model


@torch.no_grad()
def own_logprobs(model):
    return model(torch.tensor([IDS])).logits[0, :-1].log_softmax(-1)[range(len(IDS) - 1), IDS[1:]].tolist()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model_type", "attention", "changes"),
    [
        ("gemma2", "flash_attention_2", {"attn_logit_softcapping": 0.05}),
        slow("gpt_oss", "kernels-community/vllm-flash-attn3", {}),
        slow("llama", "flash_attention_3", {}),
        slow("mistral", "flex_attention", {}),
    ],
)
def test_a_decoder_keeps_its_soft_cap_sinks_and_window(model_type, attention, changes, folder, recwarn):
    model = tiny_model(model_type, eos_token_id=[EOS, END], **changes)
    expected = own_logprobs(on_attention(model, "eager"))
    generator = Generator(on_attention(model, attention), tuned=False)
    scorer = Scorer(model, tokenizer=folder, tuned=False)
    assert generator.generate([IDS], 0, prompt_logprobs=0)[0].prompt_logprobs[1:] == pytest.approx(expected, abs=2e-4)
    assert scorer.score([IDS])[0].logprobs == pytest.approx(expected, abs=2e-4)
    assert (generator.fallback, scorer.fallback, ours(recwarn)) == (None, None, [])
    assert model.config._attn_implementation == attention


@pytest.mark.slow
def test_an_encoder_is_embedded(folder):
    model, rows = tiny_model("modernbert", AutoModel), [IDS, IDS[:7]]
    with torch.no_grad():
        expected = np.stack([model(torch.tensor([ids]))[0][0].mean(0) for ids in rows])
    embedder = Embedder(on_attention(model, "flash_attention_2"), "mean", tokenizer=folder)
    assert embedder.embed([{"input_ids": ids} for ids in rows]) == pytest.approx(expected, abs=1e-4)
    assert embedder.fallback is None


@pytest.mark.slow
@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_folder_whose_config_names_flash_attention_runs(key, folder):
    expected = own_logprobs(save_weights(folder))
    edit(folder / "config.json", **{key: "flash_attention_2"})
    assert Scorer(folder, tuned=False).score([IDS])[0].logprobs == pytest.approx(expected, abs=2e-4)
