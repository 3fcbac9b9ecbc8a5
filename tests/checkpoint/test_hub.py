"""Which of a hub model's files are downloaded."""

import json
import shutil

import pytest
import torch
from huggingface_hub import errors
from tiny import edit, save_weights
from transformers import AutoModelForCausalLM, AutoTokenizer

import padwise
from padwise.checkpoint.reading import read_checkpoint

NAME = "owner/model"
INDEX = "model.safetensors.index.json"


def rename_shards(folder, pattern):
    index = json.loads((folder / INDEX).read_text())
    names = {old: pattern.format(number) for number, old in enumerate(sorted(set(index["weight_map"].values())), 1)}
    for old, new in names.items():
        (folder / new).parent.mkdir(exist_ok=True)
        (folder / old).rename(folder / new)
    edit(folder / INDEX, weight_map={tensor: names[old] for tensor, old in index["weight_map"].items()})
    return set(names.values())


@pytest.mark.thorough
@pytest.mark.parametrize(
    "pattern", ["model.safetensors-{:05}-of-00009.safetensors", "part[{}].safetensors", "weights/{}.safetensors"]
)
def test_shards_are_those_that_the_index_names(hub, folder, tmp_path, pattern):
    model = save_weights(folder, shard="50KB")
    shards = rename_shards(folder, pattern)
    shutil.copy(folder / min(shards), folder / "model-of-another-run.safetensors")
    hub.publish(NAME, folder)

    checkpoint = read_checkpoint(NAME)
    assert not hub.downloaded & shards
    assert (checkpoint.with_weights().embeddings.input[:] == model.model.embed_tokens.weight.detach().numpy()).all()
    assert {name for name in hub.downloaded if name.endswith(".safetensors")} == shards

    with pytest.warns(padwise.PadwiseWarning, match="another-run.safetensors: copied without the new rows"):
        padwise.add_tokens(NAME, None, [f"<|new{number}|>" for number in range(20)], output=tmp_path / "grown")
    grown = AutoModelForCausalLM.from_pretrained(tmp_path / "grown").model.embed_tokens.weight
    assert len(grown) == 325
    assert torch.equal(grown[:305], model.model.embed_tokens.weight[:305])


def test_the_config_may_name_the_weights(hub, folder):
    model = save_weights(folder)
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    save_weights(folder, hidden_size=16)  # a decoy under the usual name
    model.config.save_pretrained(folder)
    edit(folder / "config.json", transformers_weights="tuned.safetensors")
    hub.publish(NAME, folder)

    expected = AutoModelForCausalLM.from_pretrained(folder).model.embed_tokens.weight.detach().numpy()
    for source in (NAME, folder):
        assert (read_checkpoint(source).with_weights().embeddings.input[:] == expected).all()
    assert "model.safetensors" not in hub.downloaded


def test_an_index_cannot_lead_out_of_its_folder(folder):
    save_weights(folder, shard="50KB")
    rename_shards(folder, "../{}.safetensors")
    assert read_checkpoint(folder).embeddings is None


def test_the_files_that_the_tokenizer_class_names_are_fetched(hub, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "prophetnet.tokenizer").write_text("[PAD]\n[CLS]\n[SEP]\n[UNK]\n[MASK]\nthe\nuser\n")
    edit(folder / "tokenizer_config.json", tokenizer_class="ProphetNetTokenizer")
    hub.publish(NAME, folder)
    assert read_checkpoint(NAME).tokenizer("the user") == AutoTokenizer.from_pretrained(folder)("the user")


def test_a_mirror_that_names_a_commit_which_it_does_not_have(hub, folder):
    model = save_weights(folder)
    hub.publish(NAME, folder)
    hub.stale_commit = "0" * 40
    checkpoint = read_checkpoint(NAME).with_weights()
    assert checkpoint.tokenizer("the user") == AutoTokenizer.from_pretrained(folder)("the user")
    assert (checkpoint.embeddings.input[:] == model.model.embed_tokens.weight.detach().numpy()).all()
    with pytest.raises(padwise.ModelError, match="no such model"):
        read_checkpoint("owner/other")


def test_a_model_that_transformers_cached_loads_offline(hub, folder, monkeypatch):
    save_weights(folder)
    hub.publish(NAME, folder)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read_checkpoint(model).tokenizer("the user") == tokenizer("the user")
    assert read_checkpoint(NAME).with_weights().embeddings is not None


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["m-Q4_0.gguf", "README.md"], "only GGUF files: m-Q4_0.gguf. .*`hf download owner/m m-Q4_0.gguf"),
        (["config.json", "Q8/m-00001-of-00002.gguf", "Q8/m-00002-of-00002.gguf"], "only GGUF files: Q8/m-00001"),
        (["model.onnx"], "has no config.json and no tokenizer files"),
    ],
)
def test_a_hub_repository_with_nothing_to_read_says_what_it_holds(files, words, hub, tmp_path):
    for name in files:
        (path := tmp_path / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"model_type": "llama"}')
    hub.publish("owner/m", tmp_path / "repository")
    with pytest.raises(padwise.ModelError, match=words):
        padwise.check("owner/m")
    assert hub.downloaded <= {"config.json"}


def test_a_file_that_the_cache_lacks_is_not_taken_for_absent_offline(hub, folder, monkeypatch):
    hub.publish(NAME, folder)
    files = read_checkpoint(NAME).files
    assert files.fetch("1_Pooling/config.json") is None
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert files.fetch("1_Pooling/config.json") is None
    with pytest.raises(padwise.ModelError, match=r"the cache lacks 2_Dense/config\.json"):
        files.fetch("2_Dense/config.json")
    if hasattr(errors, "IncompleteSnapshotError"):  # earlier clients keep no list of a repository's files
        files.paths["generation_config.json"].unlink()
        with pytest.raises(padwise.ModelError, match=r"the cache lacks generation_config\.json"):
            read_checkpoint(NAME)
