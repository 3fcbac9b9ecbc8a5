import dataclasses
import json
import pickle
import shutil
import subprocess
import sys

import pytest
from hub_models import BERT, GPT2, HEALTHY, MISTRAL, ROBERTA, SMOL, T5, reference
from huggingface_hub import hf_hub_download
from tiny import END, EOS, edit, random_model
from transformers import AutoModelForCausalLM

from padwise import ModelError, TokenSpec

ROLES = ("pad", "bos", "eos", "unk", "cls", "sep", "mask")


@pytest.mark.parametrize("name", HEALTHY)
def test_roles_are_those_of_transformers(name, model_named):
    spec, theirs = TokenSpec.load(model_named(name)), reference(model_named(name))
    for role in ROLES:
        token = getattr(spec, role)
        expected = getattr(theirs, f"{role}_token"), getattr(theirs, f"{role}_token_id")
        assert ((token.token, token.id) if token else (None, None)) == expected
    assert spec.padding_side == theirs.padding_side


@pytest.mark.thorough
def test_each_value_says_where_it_came_from():
    smol, gpt2 = TokenSpec.load(SMOL), TokenSpec.load(GPT2)
    assert smol.pad.sources == ("tokenizer_config.json", "special_tokens_map.json")
    assert gpt2.eos.sources == ("class default (GPT2Tokenizer)",)
    assert (smol.stop_ids, smol.sources["stop_ids"]) == ((2,), ("generation_config.json",))
    assert (smol.embedding_rows, smol.sources["embedding_rows"]) == (49152, ("config.json",))


@pytest.mark.thorough
def test_positions_rows_and_decoder_start():
    roberta, bert, t5 = map(TokenSpec.load, (ROBERTA, BERT, T5))
    assert (roberta.position_offset, roberta.context_length) == (2, 512)
    assert (bert.position_offset, bert.decoder_start) == (0, None)
    assert (t5.decoder_start.token, t5.decoder_start.id, t5.embedding_rows) == ("<pad>", 0, 32128)


def test_markers_include_those_that_are_text(model_named):
    markers = {marker.token: marker.id for marker in TokenSpec.load(model_named(MISTRAL)).markers}
    assert markers == {"<s>": 1, "[INST]": None, "[/INST]": None, "</s>": 2}


@pytest.mark.thorough
@pytest.mark.parametrize(("file", "inst"), [("mistral-v1.model", None), ("mistral-v3.model", 3)])
def test_sentencepiece_file(file, inst, shared):
    template = "{% for m in messages %}[INST]{{ m.content }}</s>{% endfor %}"
    spec = TokenSpec.load(shared / "models/sentencepiece" / file, chat_template=template)
    assert (spec.unk.id, spec.bos.id, spec.eos.id, spec.pad) == (0, 1, 2, None)
    assert spec.eos.sources == (file,)
    assert (spec.markers[0].token, spec.markers[0].id) == ("[INST]", inst)


def test_lone_tokenizer_json(tmp_path):
    spec = TokenSpec.load(shutil.copy(hf_hub_download(BERT, "tokenizer.json"), tmp_path))
    assert [spec.roles[role].id for role in ("pad", "unk", "cls", "sep", "mask")] == [0, 100, 101, 102, 103]
    assert (spec.embedding_rows, spec.stop_ids_known) == (None, False)


def test_without_a_vocabulary_ids_are_not_renumbered(shared):
    assert TokenSpec.load(shared / "models/qwen3-no-vocabulary").eos.id == 151645


@pytest.mark.parametrize(
    ("generation", "expected"), [({"eos_token_id": [EOS, END]}, [EOS, END]), ({}, []), (None, [2])]
)
def test_stop_ids_are_what_generate_stops_on(generation, expected, folder):
    random_model("llama", AutoModelForCausalLM).save_pretrained(folder)
    if generation is None:
        (folder / "generation_config.json").unlink()
    else:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    model = AutoModelForCausalLM.from_pretrained(folder)
    theirs = model.generation_config.eos_token_id or []
    assert expected == (theirs if isinstance(theirs, list) else [theirs])
    assert list(TokenSpec.load(folder).stop_ids) == list(TokenSpec.load(model).stop_ids) == expected


def test_loaded_objects_count_as_they_are_now(folder):
    model = random_model("llama", AutoModelForCausalLM)
    model.resize_token_embeddings(333, mean_resizing=False)
    tokenizer = reference.__wrapped__(folder)
    tokenizer.pad_token = "</s>"
    spec = TokenSpec.load(model, tokenizer=tokenizer)
    assert (spec.pad.id, spec.embedding_rows) == (EOS, 333)


def test_is_an_immutable_value(folder):
    spec = TokenSpec.load(folder)
    assert pickle.loads(pickle.dumps(spec)) == spec
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.pad = None


def test_downloads_no_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    TokenSpec.load(SMOL)
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("blobs/*")) < 10e6


def test_errors_name_the_cause(folder, tmp_path):
    with pytest.raises(ModelError, match="no such file or folder"):
        TokenSpec.load(tmp_path / "absent")
    with pytest.raises(ModelError, match=r"no config\.json and no tokenizer"):
        TokenSpec.load(tmp_path)
    (folder / "config.json").write_text('{\n"a": 1,\n}')
    with pytest.raises(ModelError, match=r"config\.json cannot be read.*line"):
        TokenSpec.load(folder)


def test_code_that_comes_with_a_model_runs_only_when_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    ran = tmp_path / "ran"
    (folder / "config.json").unlink()
    (folder / "own.py").write_text(
        f"from transformers import TokenizersBackend as Base\nopen({str(ran)!r}, 'w').close()\nclass Own(Base): pass"
    )
    edit(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]})
    with pytest.raises(ModelError, match="--trust-remote-code"):
        TokenSpec.load(folder)
    assert not ran.exists()
    assert TokenSpec.load(folder, trust_remote_code=True).eos.id == EOS
    assert ran.exists()


def test_importing_padwise_imports_nothing_heavy():
    code = "import padwise, sys; print(sorted({'torch', 'transformers', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
