"""`padwise dry-run` on scripts as people write them."""

import os
import signal
import sys
import time
from pathlib import Path

import commands
import pytest
import torch
from dry_runs import LOAD, LOOP, RIGHT, TRAINER, needs_linux, running_in, serious
from tiny import chat, slow, thorough, write_rows

from padwise.audit.recorder.watching.gradients import labels_from

pytestmark = needs_linux

OWN_LOSS = "torch.nn.functional.cross_entropy({}.logits.transpose(1, 2), {})"
APART = "model.lm_head(model.model(**batch).last_hidden_state)"
FUSED = "(model.model(**batch).last_hidden_state @ model.lm_head.weight.T)"
PROMPT = "tokenizer.apply_chat_template(chats[start][:1], add_generation_prompt=True, return_tensors='pt').input_ids"
PAD_IS_EOS = 'tokenizer.pad_token = tokenizer.eos_token = "<|im_end|>"\n'


@pytest.mark.slow
def test_a_collator_that_hides_eos_is_found(dry_run):
    try_out = "import padwise; padwise.unpad(model)(torch.tensor([[7, 8, 9]]))\n"
    status, report, _ = dry_run(LOAD + PAD_IS_EOS + try_out + TRAINER)
    assert (status, report["findings"][0]["rule"], report["findings"][0]["rows"]) == (1, "eos-not-trained", 16)
    assert report["compared"]["rows"] == 8


@pytest.mark.parametrize(
    ("loss", "found"),
    [
        slow("model(**batch, labels=labels.roll(-1, 1)).loss", "labels-misaligned"),
        thorough(OWN_LOSS.format("model(batch.input_ids[:, :-1])", "labels[:, 1:]"), None),
        slow(OWN_LOSS.format("model(**batch, labels=labels)", "labels"), "labels-misaligned"),
        slow("model.forward(**batch, labels=batch.input_ids).loss", "pad-trained"),
        slow(OWN_LOSS.replace(".logits", "").format(APART, "labels"), "labels-misaligned"),
        slow(OWN_LOSS.replace(".logits", "").format(f"{FUSED}[:, :-1]", "labels[:, 1:]"), None),
        slow(OWN_LOSS.replace(".logits", "").format(FUSED, "labels"), "labels-misaligned"),
        slow(OWN_LOSS.format("model(**batch)", "labels * 0 - 100"), "no-supervised-tokens"),
        slow(f"{RIGHT} + copy.deepcopy(model)(**batch).logits.detach().sum()", None),
        slow(f"model({PROMPT}).logits[:, -1, 7:9].sum()", None),
        slow(f"model(model.generate({PROMPT}, max_new_tokens=4)).logits[:, -5:-1].sum()", None),
        slow("model(**batch, output_hidden_states=True).hidden_states[-1][labels >= 0].sum()", None),
    ],
)
def test_a_plain_loop_is_judged_by_the_loss_that_it_uses(dry_run, loss, found):
    status, report, _ = dry_run(LOAD + LOOP.format(loss=loss))
    assert (status, serious(report)[:1]) == ((1, [found]) if found else (0, []))
    assert report["compared"]["uses"]["training"] == 4


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_gradient_of_a_cross_entropy_shows_its_labels(smoothing):
    labels = torch.tensor([[7, 8, 9, 2], [7, 2, -100, -100]])
    logits = torch.randn(2, 4, 320, generator=torch.Generator().manual_seed(0)).requires_grad_()
    torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=smoothing).backward()
    assert labels_from(logits.grad, {"input_ids": labels}) == labels.tolist()
    assert labels_from(logits.detach(), {"input_ids": labels}) is None


@pytest.mark.slow
def test_a_script_may_evaluate_with_gradients_on_before_it_trains(dry_run):
    evaluate = "for row in rows * 2: model(torch.tensor([row['input_ids']]))\n"
    status, report, _ = dry_run(LOAD + evaluate + LOOP.format(loss=RIGHT))
    assert (status, report["compared"]["rows"]) == (0, 8)


@pytest.mark.slow
def test_a_failure_is_seen_through_a_pipe(dry_run):
    script = LOAD + "sys.excepthook = lambda *_: None" + LOOP.format(loss=f"{RIGHT} * (1 / (2 - start))")
    status, _, messages = dry_run("import sys" + script, command=["sh", "-c", f"{sys.executable} train.py | cat"])
    assert status == 2
    assert "it failed with ZeroDivisionError" in messages


@pytest.mark.slow
def test_a_new_token_whose_row_cannot_learn_is_found(dry_run):
    new_token = """
tokenizer.add_tokens(["Done"])
model.resize_token_embeddings(len(tokenizer))
model.get_input_embeddings().requires_grad_(False)
rows = [{"input_ids": tokenizer.apply_chat_template(each)["input_ids"]} for each in chats]
"""
    status, report, _ = dry_run(LOAD + new_token + LOOP.format(loss=RIGHT), "--strict")
    assert (status, serious(report)) == (1, ["frozen-token"])
    assert "Done (305)" in report["findings"][0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_every_process_of_a_launcher_is_checked(dry_run, launcher):
    command = [sys.executable, "-m", *commands.two_processes(), "train.py"]
    if launcher == "accelerate":
        command = [Path(sys.executable).with_name("accelerate"), "launch", "--cpu", "train.py"]
    status, report, _ = dry_run(LOAD + TRAINER, "--batches=2", command=command, **commands.ON_LOOPBACK)
    assert (status, serious(report)) == (0, [])
    assert report["compared"]["rows"] == (8 if launcher == "torchrun" else 4)


@pytest.mark.slow
def test_trls_command_line(project, dry_run, tmp_path_factory):
    (project / "data").mkdir()
    write_rows(project / "data/train.jsonl", [{"messages": chat("Hi", "Hello! " * n)} for n in range(1, 9)])
    options = "--model_name_or_path model --dataset_name data --use_cpu --bf16 false --report_to none --use_peft"
    command = [Path(sys.executable).with_name("trl"), "sft", *options.split(), "--output_dir", "out"]
    status, report, _ = dry_run("", command=command, HF_DATASETS_CACHE=str(tmp_path_factory.mktemp("cache")))
    assert (status, serious(report)) == (0, [])
    assert report["compared"]["references"] == {"the chat template": 24}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("raise SystemExit(3)", "it ended with status 3"),
        ("import os; os.kill(os.getpid(), 9)", "it was ended by signal 9"),
        ("print('No errors.')", "before it gave ids to a model"),
        (
            "import sys; sys.excepthook = lambda *_: None" + LOAD + "model(torch.tensor([[7, 999]]))",
            "id-out-of-range",
        ),
    ],
    ids=["fails", "killed", "no-batch", "crashes"],
)
def test_a_script_that_fails_or_calls_no_model_is_no_pass(dry_run, script, cause):
    status, report, messages = dry_run(script)
    assert (status, report) == (2, "")
    assert cause in messages


@pytest.mark.slow
def test_python_without_the_recorder_is_not_left_to_train(dry_run):
    status, _, messages = dry_run(LOAD + TRAINER, command=["sh", "-c", f"PYTHONPATH=src {sys.executable} train.py"])
    assert status == 2
    assert "PYTHONPATH=src:$PYTHONPATH" in messages


def test_a_command_that_is_not_there(dry_run):
    status, _, messages = dry_run("", command=["train.py"])
    assert status == 2
    assert "such as `python train.py`" in messages


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_all_that_was_started(tmp_path, tmp_path_factory, number):
    script = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.run(["sh", "-c", "sleep 60 &"], start_new_session=True)
print("ready")
time.sleep(60)
"""
    streams = tmp_path_factory.mktemp("io")
    process = commands.start(["dry-run", "--", sys.executable, "-c", script], tmp_path, streams)
    while "ready" not in (streams / "err").read_text():
        assert process.poll() is None
        time.sleep(0.02)
    assert len(running_in(tmp_path)) == 3
    os.kill(process.pid, number)
    assert process.wait() == 130
    assert not running_in(tmp_path)


@pytest.mark.slow
def test_an_example_raises_no_alarm(dry_run):
    """Its `unpad` runs the model on batches of its own, before any trainer is made."""
    example = Path(__file__).parents[3] / "examples/grpo.py"
    status, report, _ = dry_run("", "--batches=1", command=[sys.executable, example, "model"])
    assert (status, serious(report)) == (0, [])
    assert (report["compared"]["sampled"], report["compared"]["uses"]) == (8, {"training": 1, "generation": 1})
