import peft
import pytest
import torch
from hub_models import HUB, SMOL, SMOL_BASE
from huggingface_hub import hf_hub_download
from remedies import follow
from tiny import END, START, edit, edit_tokenizer, random_model, save_weights, write_chat_model
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from padwise import Classifier, Generator, check


def found(report, rule):
    return [finding for finding in report.findings if finding.rule == rule]


def with_row(folder, token_id, value, **options):
    model = save_weights(folder, **options)
    table = model.get_input_embeddings().weight.data
    table[token_id] = value(table)
    model.save_pretrained(folder, max_shard_size=options.get("shard", "1GB"))
    edit(folder / "generation_config.json", eos_token_id=END)
    return model


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [lambda table: 0, lambda table: table.mean(0), lambda table: table[310]])
def test_an_untrained_marker(value, dtype, folder):
    with_row(folder, START, value, dtype=dtype, shard="12KB")
    (finding,) = found(check(folder), "untrained-token")
    assert f"of <|im_start|> ({START}) is" in finding.message


def test_an_untrained_row_matters_only_if_it_is_used(folder):
    with_row(folder, 64, lambda table: 0)
    assert check(folder, [{"text": "b"}]).findings[:-1] == []
    (finding,) = found(check(folder, [{"text": "b"}, {"text": "a"}]), "untrained-token")
    assert finding.locations[0].row == 2


def test_a_turn_end_that_the_head_never_learned(folder):
    model = save_weights(folder, tie_word_embeddings=False)
    model.lm_head.weight.data[END] = 0
    model.save_pretrained(folder)
    assert "is zero in the output head" in found(check(folder), "untrained-token")[0].message


@pytest.mark.slow
def test_a_base_model_with_its_chat_models_tokenizer():
    hf_hub_download(SMOL_BASE, "model.safetensors")
    (finding,) = found(check(SMOL_BASE, tokenizer=SMOL), "untrained-token")
    assert "<|im_start|> (1) and <|im_end|> (2)" in finding.message


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in HUB if name.split("/")[1] not in ("xlm-roberta-base", "distilgpt2")])
def test_healthy_models_raise_nothing(name, shared):
    hf_hub_download(name, "model.safetensors")
    report = check(name, shared / "data/self-instruct/texts.jsonl")
    assert found(report, "untrained-token") + found(report, "tie-mismatch") == []
    assert not {"untrained-token", "tie-mismatch"} & {each.rule for each in report.skipped}


def test_tie_mismatch(folder):
    assert "no weights" in [each.reason for each in check(folder).skipped if each.rule == "tie-mismatch"]
    save_weights(folder, tie_word_embeddings=False)
    assert check(folder).ok
    edit(folder / "config.json", tie_word_embeddings=True)
    assert [each.severity for each in found(check(folder), "tie-mismatch")] == ["error"]


def test_a_t5_with_a_head_of_its_own_is_no_mismatch(folder):
    model = random_model("t5", AutoModelForSeq2SeqLM, d_ff=8, tie_word_embeddings=False, decoder_start_token_id=0)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(320, 32))
    model.save_pretrained(folder)
    assert not found(check(folder), "tie-mismatch")
    edit(folder / "config.json", tie_word_embeddings=True, scale_decoder_outputs=True)
    assert found(check(folder), "tie-mismatch")


@pytest.mark.parametrize(
    ("settings", "is_raised"),
    [
        ({}, True),
        ({"trainable_token_indices": [7]}, True),
        ({"trainable_token_indices": [END]}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_freezes_a_row_that_it_needs(settings, is_raised, folder, tmp_path):
    with_row(folder, END, lambda table: 0, tie_word_embeddings=True)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), peft.LoraConfig(**settings)).save_pretrained(
        tmp_path / "lora"
    )
    report = check(tmp_path / "lora")
    assert (bool(found(report, "adapter-freezes-token")), report.spec.stop_ids) == (is_raised, (END,))


@pytest.mark.thorough
def test_an_adapter_folder_runs_with_its_adapter(folder, tmp_path):
    save_weights(folder)
    ids = torch.tensor([[5, 6, 7]])
    for auto, task in ((AutoModelForCausalLM, "CAUSAL_LM"), (AutoModelForSequenceClassification, "SEQ_CLS")):
        model = peft.get_peft_model(
            auto.from_pretrained(folder, num_labels=3), peft.LoraConfig(task_type=task, init_lora_weights=False)
        )
        model.save_pretrained(tmp_path / task)
        logits = model.eval()(ids).logits[0]
        if task == "SEQ_CLS":
            assert Classifier(tmp_path / task).classify([{"input_ids": [5, 6, 7]}])[0].logits == pytest.approx(
                logits.tolist(), abs=1e-4
            )
        else:
            assert Generator(tmp_path / task).generate(ids, 1, logprobs=0)[0].logprobs[0] == pytest.approx(
                logits[-1].log_softmax(0)[:305].max().item(), abs=1e-4
            )
    assert check(tmp_path / "CAUSAL_LM", run=True).probe["right"].ok


@pytest.mark.thorough
def test_a_tokenizer_that_is_far_smaller_than_the_trained_rows(folder, tmp_path):
    model = save_weights(folder, vocab_size=2000)
    (finding,) = found(check(folder), "tokenizer-mismatch")
    assert (finding.severity, found(check(folder, weights=False), "tokenizer-mismatch")[0].severity) == (
        "error",
        "warning",
    )
    edit_tokenizer(own := write_chat_model(tmp_path / "own"), lambda t: t.add_tokens([f"w{n}" for n in range(1690)]))
    assert not found(check(follow(finding, folder, THAT=own)), "tokenizer-mismatch")
    model.get_input_embeddings().weight.data[305:] = 0
    model.save_pretrained(folder)
    assert not found(check(folder), "tokenizer-mismatch")


def test_a_report_says_that_an_adapter_has_no_weights(folder, tmp_path):
    save_weights(folder)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), peft.LoraConfig(task_type="CAUSAL_LM"))
    model.save_pretrained(adapter := tmp_path / "lora")
    assert "adapter_model" not in str(check(adapter))
    (adapter / "adapter_model.safetensors").unlink()
    assert "the adapter has no adapter_model.safetensors" in " ".join(str(check(adapter)).split())
