import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from faults import CASES, NO_STOP, OWN_ENDING, config, pipeline, tokenizer_config, write
from hub_models import GPT2, MINILM, MISTRAL, PHI, QWEN, SMOL, reference
from huggingface_hub import hf_hub_download, snapshot_download
from tiny import BOS, CHATML, END, EOS, chat, contents, edit, save_weights
from tokenizers import Tokenizer
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
)

from padwise import ModelError, PadwiseError, TokenSpec, check, fix

TEXT = "the user asks; 12 apples.\n\n1. Then"
# For each rule that has a fix, which of its planted faults a safe one mends, and which need `unsafe`.
SAFE = {
    "id-out-of-range": [0, 1, 2, 3, 4],
    "ids-disagree": [0, 1, 2, 3],
    "stale-token-map": [0],
    "missing-pad": [0],
    "turn-end-not-stop": [0, 2, 3, 5],
    "stops-in-one-runtime": [0],
    "eos-not-stop": [0, 1],
    "stop-suppressed": [0, 1],
    "stale-post-processor": [0],
    "marker-splits": [0, 1],
    "saved-padding": [0, 1],
}
UNSAFE = {"ids-disagree": [4], "pad-is-eos": [0], "flag-ignored": [0, 1], "loaders-disagree": [0]}


def rules(report):
    return {finding.rule for finding in report.findings}


def logits(folder, ids):
    return AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("rule", "number", "unsafe"),
    [(rule, n, cases is UNSAFE) for cases in (SAFE, UNSAFE) for rule in cases for n in cases[rule]],
)
def test_a_fault_is_gone_and_stays_gone(rule, number, unsafe, folder, tmp_path):
    save_weights(folder)
    expected = logits(folder, [5, 6, 7])
    for change in CASES[rule][number][1:]:
        change(folder)
    before, fixed = contents(folder), tmp_path / "fixed"
    assert rule in rules(fix(folder).report) if unsafe else rule in rules(check(folder))

    repair = fix(folder, fixed, unsafe=unsafe)
    assert rule not in rules(check(fixed)) | rules(repair.report)
    assert fix(fixed, tmp_path / "again", unsafe=unsafe).changes == []
    assert contents(tmp_path / "again") == contents(fixed)
    assert contents(folder) == before
    changed = {name for name, content in contents(fixed).items() if before.get(name) != content}
    assert changed <= {change.file for change in repair.changes}
    if not unsafe and (fixed / "config.json").exists():
        saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
        saved.no_truncation()
        ids = AutoTokenizer.from_pretrained(fixed).encode(TEXT, add_special_tokens=False)
        assert ids == saved.encode(TEXT, add_special_tokens=False).ids
        edit(fixed / "config.json", text_config=...)  # which one fault plants, and a Llama cannot run with
        assert torch.equal(logits(fixed, [5, 6, 7]), expected)


def test_a_nested_config_is_mended_and_its_model_keeps_its_logits(folder, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    text = {"model_type": "llama", "vocab_size": END, "bos_token_id": 999, "eos_token_id": EOS, **sizes}
    vision = {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8, **sizes}
    model = LlavaForConditionalGeneration(LlavaConfig(text_config=text, vision_config=vision, image_token_index=9))
    model.eval().save_pretrained(folder)
    assert "id-out-of-range" in rules(check(folder))

    assert "id-out-of-range" not in rules(fix(folder, tmp_path / "fixed").report)
    fixed, ids = LlavaForConditionalGeneration.from_pretrained(tmp_path / "fixed"), torch.tensor([[5, 6, 7]])
    assert (fixed.config.text_config.bos_token_id, fixed.config.text_config.vocab_size) == (BOS, END + 1)
    assert torch.allclose(fixed(ids).logits[..., :END], model(ids).logits, atol=1e-6)


def test_only_the_key_concerned_changes_and_every_other_file_is_kept(folder, tmp_path):
    (folder / "generation_config.json").write_text(f'{{\n\t"top_p": 9e-1,\n\t"eos_token_id": {EOS}\n}}')
    (folder / "notes").mkdir()
    (folder / "notes/a.txt").write_text("mine")
    (folder / "linked").symlink_to(folder / "notes")
    fix(folder, tmp_path / "fixed")
    expected = f'{{\n\t"top_p": 9e-1,\n\t"eos_token_id": [{EOS}, {END}]\n}}'.encode()
    assert contents(tmp_path / "fixed") == contents(folder) | {
        "generation_config.json": expected,
        "linked/a.txt": b"mine",
    }


def test_a_new_generation_config_carries_the_models_settings(folder, tmp_path):
    (folder / "generation_config.json").unlink()
    config(max_length=77)(folder)
    fix(folder, tmp_path / "fixed")
    written = json.loads((tmp_path / "fixed/generation_config.json").read_text())
    assert written == {"pad_token_id": 300, "bos_token_id": 301, "max_length": 77, "eos_token_id": [EOS, END]}


def test_tokens_without_rows_get_them(folder, tmp_path):
    model = save_weights(folder, vocab_size=END, tie_word_embeddings=False)
    assert fix(folder, tmp_path / "fixed").report.ok
    grown = AutoModelForCausalLM.from_pretrained(tmp_path / "fixed")
    assert grown.lm_head.weight.shape == (END + 1, 32)
    assert torch.equal(grown.lm_head.weight[:END], model.lm_head.weight)
    (folder / "model.safetensors").unlink()
    assert "no safetensors" in fix(folder).refusals["id-out-of-range"]


def test_the_pad_is_an_unused_token_then_eos_or_with_unsafe_a_new_one(folder, tmp_path):
    save_weights(folder, vocab_size=305, pad_token_id=None)
    tokenizer_config(pad_token=None)(folder)
    assert fix(folder).report.spec.pad.token == "<pad>"
    tokenizer_config(unk_token="<pad>")(folder)
    assert [(change.file, change.after) for change in fix(folder).changes] == [("tokenizer_config.json", "</s>")]
    spec = fix(folder, tmp_path / "fixed", unsafe=True).report.spec
    assert (spec.pad.id, spec.embedding_rows) == (305, 306)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "fixed").config.pad_token_id == 305


@pytest.mark.slow
def test_fixed_gpt2_generates_in_a_batch_what_it_does_alone(tmp_path):
    fix(GPT2, tmp_path / "fixed")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "fixed", padding_side="left")
    model, prompts = AutoModelForCausalLM.from_pretrained(tmp_path / "fixed"), ["Hi", "The boats lay still, and"]

    def new_ids(texts):
        return model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=6)[:, -6:].tolist()

    assert new_ids(prompts) == [new_ids([prompt])[0] for prompt in prompts]


@pytest.mark.slow
def test_a_model_whose_stop_id_was_broken_stops_again(tmp_path):
    commit = Path(hf_hub_download(SMOL, "config.json")).parent.name
    snapshot = snapshot_download(SMOL, revision=commit, allow_patterns=["*.json", "model.safetensors"])
    broken = shutil.copytree(snapshot, tmp_path / "broken")
    edit(broken / "generation_config.json", eos_token_id=0)
    fix(broken, tmp_path / "fixed")
    prompt = reference(SMOL).apply_chat_template(
        chat("What is the capital of France?"), add_generation_prompt=True, return_tensors="pt"
    )
    lengths = [
        AutoModelForCausalLM.from_pretrained(each, dtype="float32").generate(**prompt, max_new_tokens=10).shape[1]
        - prompt["input_ids"].shape[1]
        for each in (broken, tmp_path / "fixed")
    ]
    assert lengths == [10, 8]


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "unsafe"), [(MINILM, False), (MISTRAL, False), (PHI, True), (QWEN, False)])
def test_published_models_keep_their_ids(name, unsafe, model_named, tmp_path):
    repair = fix(model_named(name), tmp_path / "fixed", unsafe=unsafe)
    assert {finding.severity for finding in repair.report.findings} <= {"note"}
    assert AutoTokenizer.from_pretrained(tmp_path / "fixed")(TEXT) == reference(model_named(name))(TEXT)
    assert name != MINILM or (tmp_path / "fixed/1_Pooling/config.json").exists()


def test_a_lone_tokenizer_and_given_parts(folder, tmp_path):
    pipeline(lambda tokenizer: tokenizer.enable_truncation(8))(folder)
    fix(folder / "tokenizer.json", tmp_path / "lone", chat_template=CHATML)
    spec = TokenSpec.load(tmp_path / "lone")
    assert (spec.pad.token, spec.stop_ids, check(tmp_path / "lone").findings) == ("<pad>", (EOS, END), [])
    (folder / "tokenizer.json").unlink()
    assert fix(folder, tmp_path / "whole", tokenizer=tmp_path / "lone").report.findings == []


def test_bad_input_writes_nothing(folder, tmp_path):
    (tmp_path / "taken").mkdir()
    for output, cause in ((tmp_path / "taken", "exists"), (folder, "overlaps"), (folder / "inner", "overlaps")):
        with pytest.raises(PadwiseError, match=cause):
            fix(folder, output, overwrite=cause != "exists")
    write("config.json", b"{")(folder)
    with pytest.raises(ModelError, match="cannot be read"):
        fix(folder, tmp_path / "taken", overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "taken"]


def test_the_command(padwise, folder, tmp_path):
    NO_STOP(folder)
    status, out, _ = padwise("fix", folder, "-o", "fixed", "--diff")
    assert (status, f"- {EOS}\n  + [{EOS}, {END}]" in out, (tmp_path / "fixed").exists()) == (0, True, False)
    assert padwise("fix", folder, "-o", "fixed")[0] == 0
    report = json.loads(padwise("check", "fixed", "--against", folder, "--format", "json")[1])
    assert report["against"]["changes"] == [{"what": "stop_ids", "base": [EOS], "model": [EOS, END]}]
    tokenizer_config(chat_template="{% broken")(folder)
    assert padwise("fix", folder, "-o", "fixed", "--overwrite")[0] == 1


def test_fix_makes_every_runtime_stop(folder, tmp_path):
    for change in (*OWN_ENDING, NO_STOP, config(eos_token_id=[EOS, END + 1])):
        change(folder)
    assert (
        "in transformers, vLLM and a GGUF file made from it, though not in SGLang." in check(folder).findings[0].message
    )
    assert gguf.SpecialVocab(folder).special_token_ids["eos"] == EOS

    assert fix(folder, tmp_path / "fixed").report.findings == []
    assert END + 1 in GenerationConfig.from_pretrained(tmp_path / "fixed").eos_token_id
    assert gguf.SpecialVocab(tmp_path / "fixed").special_token_ids["eos"] == END + 1
