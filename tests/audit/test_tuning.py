"""From a base model to a merged LoRA by the printed advice, and the faults that can arise on that way."""

import shutil

import peft
import pytest
import torch
from faults import generation, template
from hub_models import SMOL, SMOL_BASE
from huggingface_hub import snapshot_download
from remedies import follow, lora_arguments
from safetensors.torch import load_file, save_file
from tiny import CHATML, END, EOS, START, edit, save_weights, slow
from trainers import CHATS, make_trainer
from transformers import AutoModelForCausalLM, AutoTokenizer

from padwise import PadwiseError, add_tokens, check

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NEW_TEMPLATE = CHATML.replace("im_start", "turn").replace("im_end", "done")
ROWS = [{"messages": each} for each in CHATS]


def found(report, rule):
    return [finding for finding in report.findings if finding.rule == rule]


def alarms(report):
    return [finding.rule for finding in report.findings if finding.severity != "note"]


def tuned(base, output, steps, rate, **lora):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    given = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora)}
    settings = {"max_steps": steps, "learning_rate": rate, "gradient_checkpointing": False}
    trainer = make_trainer("SFT", model, tokenizer, output, given=given, **settings)
    trainer.train()
    trainer.save_model()
    return output


def merged(adapter, output, dtype=torch.float32):
    peft.AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload().to(dtype).save_pretrained(output)
    AutoTokenizer.from_pretrained(adapter).save_pretrained(output)
    return output


def adapter_of(base, output, model=None, **lora):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **lora)
    peft.get_peft_model(model or AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(output)
    AutoTokenizer.from_pretrained(base).save_pretrained(output)
    return output


def with_new_markers(folder, *, tied):
    save_weights(folder, vocab_size=305, tie_word_embeddings=tied, hidden_size=64)
    template(...)(folder)
    generation(eos_token_id=EOS)(folder)
    (path := folder.with_name("chat.jinja")).write_text(NEW_TEMPLATE)
    (finding,) = found(check(folder, chat_template=path), "marker-splits")
    return follow(finding, folder, FILE=path)


@pytest.mark.thorough
@pytest.mark.parametrize("tied", [True, False])
def test_the_whole_way_by_the_printed_advice(tied, folder, tmp_path):
    base = with_new_markers(folder, tied=tied)
    report = check(base, against=folder)
    assert set(alarms(report)) == {"untrained-token"}
    adapter = tuned(base, tmp_path / "lora", 4, 1e-2, **lora_arguments(report.findings[0].remedy))
    report = check(adapter, ROWS)
    assert not found(report, "untrained-token")
    assert alarms(report) == []

    model = merged(adapter, tmp_path / "merged")
    assert check(model).findings == []
    assert alarms(check(model, against=folder)) == []
    assert "merge-differs" not in str(check(model, against=adapter, run=True))
    with pytest.raises(PadwiseError, match="No marker of the chat template is untrained"):
        add_tokens(model, None, [], reinit=True, output=tmp_path / "erased")


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_frozen_rows_keep_a_model_from_stopping_until_the_advice_is_followed(tied, folder, tmp_path):
    base = with_new_markers(folder, tied=tied)
    frozen = tuned(base, tmp_path / "frozen", 4, 1e-2)
    (finding,) = check(frozen).findings
    assert finding.rule == "adapter-freezes-token"
    assert found(check(merged(frozen, tmp_path / "merged")), "untrained-token")
    report = check(tuned(base, tmp_path / "lora", 60, 5e-2, **lora_arguments(finding.remedy)), ROWS, run=True)
    assert alarms(report) == []
    assert report.stopping.logprob > -1


def test_an_untied_head_is_named_where_only_the_input_row_is_trained(folder, tmp_path):
    base = with_new_markers(folder, tied=False)
    adapter = adapter_of(base, tmp_path / "lora", trainable_token_indices=[305, 306])
    (finding,) = found(check(adapter), "adapter-freezes-token")
    assert "not the row in the output head" in finding.message
    assert "set to train it" in found(check(adapter), "untrained-token")[0].remedy


def test_a_row_close_to_the_mean_is_doubtful_until_a_base_settles_it(folder, tmp_path):
    model = save_weights(folder)
    table = model.get_input_embeddings().weight.data
    table[START] = table[:305].mean(0)
    model.save_pretrained(base := shutil.copytree(folder, tmp_path / "base"))
    table[START] += 0.05 * torch.randn(32)
    model.save_pretrained(folder)
    assert [finding.severity for finding in found(check(base), "untrained-token")] == ["warning"]
    assert [finding.severity for finding in found(check(folder), "untrained-token")] == ["note"]
    assert not found(check(folder, against=base), "untrained-token")
    with pytest.raises(PadwiseError, match="Name the tokens"):
        add_tokens(folder, None, [], reinit=True, output=tmp_path / "out")
    assert add_tokens(folder, None, "<|im_start|>", reinit=True, output=tmp_path / "out").ids == {"<|im_start|>": START}


def test_a_zero_row_is_restarted_by_the_printed_command(folder):
    model = save_weights(folder)
    model.get_input_embeddings().weight.data[START] = 0
    model.save_pretrained(folder)
    (finding,) = found(check(folder), "untrained-token")
    assert "still as it was started" in found(check(follow(finding, folder)), "untrained-token")[0].message


def test_an_adapter_that_does_not_fit_its_base(folder, tmp_path):
    save_weights(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(336, mean_resizing=False)
    model.save_pretrained(resized := shutil.copytree(folder, tmp_path / "resized"))
    adapter = adapter_of(folder, tmp_path / "lora", model, modules_to_save=["embed_tokens", "lm_head"])
    (finding,) = found(check(adapter), "adapter-does-not-fit")
    assert "resize_token_embeddings(336)" in finding.remedy
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), adapter)
    assert not found(check(adapter, base=resized), "adapter-does-not-fit")

    save_weights(resized, hidden_size=64, vocab_size=336)
    assert "trained on another model" in found(check(adapter, base=resized), "adapter-does-not-fit")[0].message
    stored = load_file(path := adapter / "adapter_model.safetensors")
    for kept, sign in (({n: t for n, t in stored.items() if "lora" in n}, "lacks the embeddings"), ({}, "no tensor")):
        save_file(kept, path)
        assert sign in found(check(adapter), "adapter-does-not-fit")[0].message


@pytest.mark.parametrize("start", ["module.base_model.model.", slow("base_model.model._orig_mod.")])
def test_an_adapter_that_was_saved_inside_a_wrapper(start, folder, tmp_path):
    save_weights(folder)
    stored = load_file(path := adapter_of(folder, tmp_path / "lora") / "adapter_model.safetensors")
    save_file({name.replace("base_model.model.", start): each for name, each in stored.items()}, path)
    with pytest.warns(UserWarning, match="missing adapter keys"):
        peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), path.parent)
    assert "PEFT will load none" in found(check(path.parent), "adapter-does-not-fit")[0].message


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float32)])
def test_a_merge_gives_its_adapters_logits(dtype, folder, tmp_path):
    save_weights(folder)
    adapter = adapter_of(folder, tmp_path / "lora")
    right = merged(adapter, tmp_path / "right", dtype)
    assert not found(check(right, against=adapter, run=True), "merge-differs")
    assert "was not merged" in found(check(folder, against=adapter, run=True), "merge-differs")[0].message
    edit(adapter / "adapter_config.json", lora_alpha=16)
    assert [each.severity for each in found(check(right, against=adapter, run=True), "merge-differs")] == ["error"]


@pytest.mark.thorough
def test_a_model_that_gives_its_turn_end_no_chance(folder):
    model = save_weights(folder, tie_word_embeddings=False)
    assert not found(check(folder, run=True), "does-not-stop")
    base = shutil.copytree(folder, folder.with_name("base"))
    model.get_input_embeddings().weight.data[:, 0] = 100  # which every state then has, for the head to read
    model.lm_head.weight.data[END, 0] = -3
    model.save_pretrained(folder)
    generation(eos_token_id=END)(folder)

    report = check(folder, ROWS[:1], run=True, against=base)
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHATS[0])["input_ids"][:-2]
    for logprob, each in ((report.stopping.logprob, folder), (report.to_dict()["stopping"]["base_logprob"], base)):
        logits = AutoModelForCausalLM.from_pretrained(each)(torch.tensor([ids])).logits
        assert logprob == pytest.approx(logits[0, -1].log_softmax(0)[END].item(), abs=1e-3)
    assert [each.severity for each in found(report, "does-not-stop")] == ["error"]
    template(...)(folder)
    assert [each.severity for each in found(check(folder, run=True, chat_template=CHATML), "does-not-stop")] == ["note"]


@pytest.mark.slow
def test_a_base_models_weights_under_its_chat_models_files(tmp_path):
    def files(name, pattern):
        return snapshot_download(name, allow_patterns=[pattern, "config.json"])

    shutil.copytree(files(SMOL, "*.json"), tmp_path / "mixed", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copy(f"{files(SMOL_BASE, 'model.safetensors')}/model.safetensors", tmp_path / "mixed")
    report = check(tmp_path / "mixed", run=True, against=SMOL)
    assert [each.severity for each in found(report, "does-not-stop")] == ["error"]
    assert report.stopping.logprob < -10 < -3 < report.stopping.base_logprob
