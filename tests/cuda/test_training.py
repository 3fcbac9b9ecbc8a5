"""Trainers and checks, with the model on the GPU."""

import copy

import peft
import pytest
import torch
from alone import assert_same_gradients, gradients, padded, with_unpadded_copy
from tiny import EOS, NEEDS_CUDA, PAD, write_chat_model
from torch.distributed.fsdp import fully_shard
from trainers import KINDS, make_trainer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from zoo import tiny_model

import padwise
from padwise.batching.alone import on_device
from padwise.runtime.unpad import forks

pytestmark = NEEDS_CUDA
ROWS = [list(range(10, 200)), list(range(10, 150)) + list(range(200, 250)), [*range(10, 150), 7, 8], [5, 6, 7]]
ON_GPU = {"use_cpu": False, "bf16": True, "logging_steps": 1, "learning_rate": 1e-4}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return AutoTokenizer.from_pretrained(write_chat_model(tmp_path_factory.mktemp("cuda") / "model"))


def for_chats(model_type, kind="SFT"):
    ids = {"pad_token_id": PAD, "eos_token_id": EOS, "max_position_embeddings": 512}
    if kind == "Reward":
        return tiny_model(model_type, AutoModelForSequenceClassification, num_labels=1, **ids)
    return tiny_model(model_type, AutoModelForCausalLM, **ids)


def train(trainer):
    trainer.train()
    return [trainer.state.log_history[0][name] for name in ("loss", "grad_norm")]


def loss_of(model, rows=ROWS):
    batch = on_device(padded(rows), "cuda")
    with torch.autocast("cuda", torch.bfloat16):
        return model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss


@pytest.mark.parametrize(
    ("kind", "model_type"), [*((kind, "llama") for kind in KINDS), ("DPO", "qwen3_5_text"), ("GRPO", "lfm2")]
)
def test_trainers_in_bfloat16(kind, model_type, tokenizer, tmp_path):
    plain, model = with_unpadded_copy(for_chats(model_type, kind))
    expected, found = (train(make_trainer(kind, each, tokenizer, tmp_path, **ON_GPU)) for each in (plain, model))
    assert found == pytest.approx(expected, rel=0.06, abs=0.02)
    assert padwise.savings(model).computed_tokens < padwise.savings(model).slots


def test_lora_in_float16(tokenizer, tmp_path):
    def logs(model):
        given = {"peft_config": peft.LoraConfig(target_modules="all-linear")}
        torch.manual_seed(0)
        return train(
            make_trainer("DPO", model, tokenizer, tmp_path, given=given, **ON_GPU | {"bf16": False, "fp16": True})
        )

    assert logs(padwise.unpad(for_chats("llama"))) == pytest.approx(logs(for_chats("llama")), rel=0.05)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text", "lfm2", "granitemoehybrid", "nemotron_h"])
def test_checkpointing(model_type, reentrant, monkeypatch):
    """A GPU's backward pass runs on a thread of its own, which sees nothing that the forward pass set on its thread."""
    plain, model = with_unpadded_copy(for_chats(model_type).to("cuda").train())
    monkeypatch.setattr(forks, "call_tokens", lambda _: 64)  # so that these short prefixes are worth a call
    if not model.supports_gradient_checkpointing:
        pytest.skip("transformers does not checkpoint it")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = on_device(padded(ROWS), "cuda")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert_same_gradients(*(gradients(each, each(**batch).loss) for each in (model, plain)), 0.01)
    assert padwise.savings(model).computed_tokens < 0.52 * padwise.savings(model).real_tokens


def test_compiled():
    plain, model = with_unpadded_copy(for_chats("llama").to("cuda").train())
    compiled = torch.compile(model, dynamic=True)
    for rows in (ROWS, [row[:-1] for row in ROWS[1:]]):
        assert_same_gradients(gradients(model, loss_of(compiled, rows)), gradients(plain, loss_of(plain, rows)), 0.1)


@pytest.mark.parametrize("wrap", [torch.nn.parallel.DistributedDataParallel, fully_shard], ids=["ddp", "fsdp2"])
def test_one_rank(wrap, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    plain, model = with_unpadded_copy(for_chats("lfm2").to("cuda").train())
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        loss_of(wrap(model)).backward()
        found = [getattr(each.grad, "full_tensor", each.grad.detach)().flatten() for each in model.parameters()]
    finally:
        torch.distributed.destroy_process_group()
    assert_same_gradients(torch.cat(found), gradients(plain, loss_of(plain)), 0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_check_batch_runs_the_model(dtype, tokenizer):
    model = for_chats("lfm2").to("cuda", dtype)
    examples = [{"input_ids": row[:20], "labels": row[:20]} for row in ROWS[2:]]

    def errors(model, batch):
        report = padwise.check_batch(on_device(batch, "cuda"), model, run=True, tokenizer=tokenizer)
        return {each.rule for each in report.findings if each.severity == "error"}

    unpadded = padwise.unpad(copy.deepcopy(model))
    flat, healthy = (padwise.Collator(unpadded, flat=each, tokenizer=tokenizer)(examples) for each in (True, False))
    assert errors(unpadded, flat) == errors(model, healthy) < errors(model, flat)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_a_trainers_check_finds_what_it_finds_on_a_cpu(kind, tokenizer, tmp_path):
    def rules(**settings):
        trainer = make_trainer(kind, for_chats("llama"), tokenizer, tmp_path, **settings)
        return {each.rule for each in padwise.check_trainer(trainer).findings}

    assert rules(**ON_GPU) == rules()


def test_the_callback_leaves_the_losses_as_they_were(tokenizer, tmp_path):
    def logs(*callbacks):
        given = {"callbacks": list(callbacks)}
        return train(make_trainer("SFT", for_chats("llama"), tokenizer, tmp_path, given=given, **ON_GPU))

    assert logs(padwise.CheckCallback()) == pytest.approx(logs(), rel=1e-3)
