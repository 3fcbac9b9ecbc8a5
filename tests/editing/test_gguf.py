import json

import gguf
import numpy as np
import pytest
from hub_models import BERT, GPT2, PHI, reference
from tiny import CHATML, END, EOS, PAD, SPECIALS, START, byte_level, slow

from padwise import Generator, ModelError, SafeTokenizer, TokenSpec, check, fix


def write_gguf(path, mistyped=(), eot=END, alignment=32, adds_eos=False):
    tokenizer, writer = byte_level(SPECIALS), gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(alignment)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([tokenizer.id_to_token(index) for index in range(END + 1)])
    writer.add_token_types([3 if index >= PAD and index not in mistyped else 1 for index in range(END + 1)])
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]])
    writer.add_eos_token_id(EOS)
    writer.add_pad_token_id(PAD)
    writer.add_add_eos_token(adds_eos)
    writer.add_chat_template(CHATML)
    if eot:
        writer.add_eot_token_id(eot)
    rows = np.random.default_rng(0).standard_normal((END + 1, 32), np.float32)
    writer.add_tensor("token_embd.weight", gguf.quantize(rows, kind := gguf.GGMLQuantizationType.Q8_0), raw_dtype=kind)
    writer.add_tensor("output_norm.weight", rows[0, :7].copy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


def parts(path):
    reader = gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return fields, [(tensor.name, tensor.tensor_type, tensor.data.tobytes()) for tensor in reader.tensors]


@pytest.mark.parametrize(("alignment", "output"), [(32, "fixed.gguf"), (256, "fixed")])
def test_a_fixed_file_is_the_healthy_one(alignment, output, tmp_path):
    healthy = write_gguf(tmp_path / "healthy.gguf", alignment=alignment)
    broken = write_gguf(tmp_path / "broken.gguf", [START], END, alignment, adds_eos=True)
    assert check(healthy).findings == []
    assert ("gguf-token-type", "error") in [(each.rule, each.severity) for each in check(broken).findings]
    assert fix(broken, tmp_path / output).report.findings == []
    fixed = tmp_path / output if output.endswith(".gguf") else tmp_path / output / "broken.gguf"
    assert parts(fixed) == parts(healthy)
    assert fix(fixed, tmp_path / "again.gguf").changes == []
    assert (tmp_path / "again.gguf").read_bytes() == fixed.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("file", "name"), [("gpt-2", GPT2), ("bert-bge", BERT), ("phi-3", PHI)])
def test_published_files_encode_as_their_originals(file, name, shared, model_named):
    path, text = shared / f"models/gguf/ggml-vocab-{file}.gguf", "The café's 12 boats lay still."
    original = reference(model_named(name))
    assert SafeTokenizer(path).encode(text).input_ids[-8:] == original.encode(text)[-8:]
    assert check(path).ok


@pytest.mark.parametrize(
    ("file", "unk"), [("bert-bge", ("[UNK]", 100)), slow("phi-3", ("<unk>", 0)), slow("gpt-2", None)]
)
def test_published_files_keep_their_unk(file, unk, shared):
    found = TokenSpec.load(shared / f"models/gguf/ggml-vocab-{file}.gguf").unk
    assert (found and (found.token, found.id)) == unk


def test_against_names_what_a_conversion_changed(folder, tmp_path):
    report = check(write_gguf(tmp_path / "a.gguf", eot=None), against=folder)
    assert {each.what: each.model for each in report.against.changes} == {
        "bos": None,
        "embedding_rows": END + 1,
    }
    assert check(folder, against=folder).against.changes == ()


def test_a_cut_file_and_running(tmp_path):
    path = write_gguf(tmp_path / "a.gguf")
    with pytest.raises(ModelError, match="does not run GGUF"):
        Generator(path)
    for size in (-100, 2000, 3):
        path.write_bytes(path.read_bytes()[:size])
        assert [each.rule for each in check(path).findings] == ["unreadable-file"]
