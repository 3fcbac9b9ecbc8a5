"""A loaded model's tokenizer comes from where the model came from."""

import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tiny import edit, save_weights, write_chat_model
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from padwise import ModelError, PadwiseWarning
from padwise.checkpoint.reading import read_checkpoint
from padwise.transformers_compat import recorded_commit

NAME = "owner/model"


def write_variant(folder, pad_token, drift=0.0):
    """Variants have one config. Their weights differ as little as a short fine-tuning makes them."""
    model = save_weights(write_chat_model(folder))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(drift * torch.randn_like(weight))
    model.save_pretrained(folder)
    edit(folder / "tokenizer_config.json", pad_token=pad_token)
    return folder


def pad_token_of(model, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", PadwiseWarning)
        return read_checkpoint(model, **options).tokenizer.pad_token


@pytest.fixture
def nested(tmp_path):
    root = write_variant(tmp_path / "root", "<pad>")
    write_variant(root / "first", "<s>", drift=0.01)
    (root / "runs").mkdir()
    write_variant(root / "runs/second", "</s>", drift=0.02)
    return root


@pytest.mark.thorough
@pytest.mark.parametrize("is_published", [False, True])
def test_each_subfolder_has_its_own(hub, nested, is_published):
    hub.publish(NAME, nested)
    expected = {"": "<pad>", "first": "<s>", "runs/second": "</s>"}
    source = NAME if is_published else nested
    models = {each: AutoModelForCausalLM.from_pretrained(source, subfolder=each) for each in expected}
    assert {each: pad_token_of(model) for each, model in models.items()} == expected


def test_each_revision_has_its_own(hub, tmp_path):
    hub.publish(NAME, write_variant(tmp_path / "main", "<pad>"))
    hub.publish(NAME, write_variant(tmp_path / "v2", "<s>", drift=0.01), "v2")
    second = AutoModelForCausalLM.from_pretrained(NAME, revision="v2")
    assert pad_token_of(second) == "<s>"
    first = AutoModelForCausalLM.from_pretrained(NAME)
    assert (pad_token_of(first), pad_token_of(second)) == ("<pad>", "<s>")
    assert pad_token_of(first, revision="v2") == "<s>"


def test_a_model_is_recognised_after_casting_wrapping_or_losing_its_head(nested):
    cast = AutoModelForCausalLM.from_pretrained(nested, subfolder="first", dtype=torch.bfloat16)
    wrapped = get_peft_model(AutoModelForCausalLM.from_pretrained(nested, subfolder="first"), LoraConfig())
    headless = AutoModel.from_pretrained(nested, subfolder="first")
    assert [pad_token_of(model) for model in (cast, wrapped, headless)] == ["<s>"] * 3


def test_a_subfolder_without_a_tokenizer_shares_the_top_folder_s(nested):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (nested / "runs/second" / name).unlink()
    assert pad_token_of(AutoModelForCausalLM.from_pretrained(nested, subfolder="runs/second")) == "<pad>"


def test_pickled_weights_are_not_taken_for_a_near_neighbour_s_in_silence(nested):
    torch.save(load_file(nested / "model.safetensors"), nested / "pytorch_model.bin")
    (nested / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="from the top folder or from the subfolder first"):
        read_checkpoint(AutoModelForCausalLM.from_pretrained(nested))


def test_equal_weights_are_refused_only_where_the_tokenizers_differ(tmp_path):
    root = write_variant(tmp_path / "root", "<pad>")
    write_variant(root / "checkpoint-9", "<pad>")
    model = AutoModelForCausalLM.from_pretrained(root)
    assert pad_token_of(model) == "<pad>"
    edit(root / "checkpoint-9/tokenizer_config.json", pad_token="<s>")
    with pytest.raises(ModelError, match="Pass the right one as tokenizer="):
        read_checkpoint(model)
    assert read_checkpoint(model, tokenizer=root).tokenizer.pad_token == "<pad>"


def test_a_resized_model_is_not_taken_for_a_neighbour_of_its_new_size(tmp_path):
    root = write_variant(tmp_path / "root", "<pad>")
    tuned = AutoModelForCausalLM.from_pretrained(write_variant(root / "tuned", "<s>", drift=0.001))
    tuned.resize_token_embeddings(384, mean_resizing=False)
    tuned.save_pretrained(root / "tuned")
    model = AutoModelForCausalLM.from_pretrained(root)
    model.resize_token_embeddings(384, mean_resizing=False)
    assert pad_token_of(model) == "<pad>"


def test_weights_that_are_like_none_on_disk_belong_to_the_top_folder(nested):
    for seed in range(1, 7):
        torch.manual_seed(seed)
        assert pad_token_of(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(nested))) == "<pad>"


def test_a_model_in_another_cache_is_not_taken_for_an_older_revision(hub, tmp_path):
    hub.publish(NAME, write_variant(tmp_path / "old", "<s>"))
    assert pad_token_of(AutoModelForCausalLM.from_pretrained(NAME)) == "<s>"
    hub.publish(NAME, write_variant(tmp_path / "new", "<pad>", drift=0.01))
    model = AutoModelForCausalLM.from_pretrained(NAME, cache_dir=tmp_path / "other")
    if recorded_commit(model.config):
        assert read_checkpoint(model).tokenizer.pad_token == "<pad>"
    else:
        with pytest.raises(ModelError, match="whose tokenizers differ"):
            read_checkpoint(model)
