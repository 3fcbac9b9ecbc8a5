"""Each command loads a model with the class that it was saved from."""

import numpy as np
import peft
import pytest
import torch
import transformers
from tiny import END, EOS, PAD, contents

from padwise import Embedder, Generator, add_tokens, check

IDS = [5, 6, 7, 8]


def save(model, folder):
    generation = contents(folder)["generation_config.json"]
    model.eval().save_pretrained(folder)
    (folder / "generation_config.json").write_bytes(generation)
    return model


@pytest.fixture
def mistral3(folder):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "head_dim": 8,
    }
    text = {"model_type": "mistral", "vocab_size": 305, "num_key_value_heads": 2, "initializer_range": 0.3}
    ids = {"pad_token_id": PAD, "bos_token_id": None, "eos_token_id": EOS}
    config = transformers.Mistral3Config(
        text_config=sizes | text | ids, vision_config=sizes | {"model_type": "pixtral"}, image_token_index=299
    )
    torch.manual_seed(0)
    return save(transformers.Mistral3ForConditionalGeneration(config), folder)


def greedy(model):
    return model.generate(torch.tensor([IDS]), max_new_tokens=4, eos_token_id=[EOS, END])[0, len(IDS) :].tolist()


@pytest.mark.thorough
def test_a_multimodal_model_runs_as_a_language_model(mistral3, folder, tmp_path):
    assert Generator(folder, tuned=False).generate([IDS], 4)[0].token_ids == greedy(mistral3)
    from_files, loaded = (check(model, run=True, tokenizer=folder).probe for model in (folder, mistral3))
    assert from_files["packed"].max_diff == pytest.approx(loaded["packed"].max_diff, abs=1e-4)  # both of logits
    assert 0 < add_tokens(folder, None, "<|new|>", output=tmp_path / "out", verify=True).kl_divergence < 0.01


def test_an_adapter_of_a_multimodal_model(mistral3, folder, tmp_path):
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(type(mistral3).from_pretrained(folder), settings)
    model.save_pretrained(tmp_path / "adapter")
    assert Generator(tmp_path / "adapter", tuned=False).generate([IDS], 4)[0].token_ids == greedy(model)


@pytest.mark.filterwarnings("ignore:.*runs on padded batches")
def test_an_encoder_that_was_saved_without_its_decoder(folder, tmp_path, monkeypatch):
    config = transformers.T5Config(vocab_size=305, d_model=16, d_ff=16, num_layers=1, pad_token_id=PAD)
    model = save(transformers.T5EncoderModel(config), folder)
    monkeypatch.setattr(transformers.T5Model, "__init__", lambda *_: pytest.fail("a random decoder was built"))
    expected = model(torch.tensor([IDS])).last_hidden_state.mean(1).detach()
    assert np.allclose(Embedder(folder, "mean", tuned=False).embed([{"input_ids": IDS}]), expected, atol=1e-5)
    assert check(folder, run=True).probe["collator-right"].ok
    assert add_tokens(folder, None, "<|new|>", output=tmp_path / "out", verify=True).kl_divergence is None
