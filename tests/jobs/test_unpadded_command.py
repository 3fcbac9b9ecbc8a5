"""`padwise unpad -- COMMAND` gives the plain command's losses, status and output, and says what it saved."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from commands import ON_LOOPBACK, two_processes
from dry_runs import LOAD
from tiny import chat, save_weights, write_chat_model, write_rows

PADWISE = [sys.executable, "-m", "padwise", "unpad", "--"]
LOOP = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for start in (0, 8):
    batch = tokenizer.pad(rows[start : start + 8], return_tensors="pt")
    loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
    loss.backward()
    optimizer.step()
    print("loss", loss.item(), flush=True)
"""


@pytest.fixture
def project(tmp_path):
    save_weights(write_chat_model(tmp_path / "model"))
    return tmp_path


def run(command, folder):
    environment = os.environ | ON_LOOPBACK
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, [line for line in done.stderr.splitlines() if line.startswith("padwise:")]


def losses_in(output):
    return [float(each) for each in re.findall(r"(?:^loss |'loss': '?)([\d.e+-]+)", output, re.MULTILINE)]


def counts_in(line):
    return [int(each.replace(",", "")) for each in re.findall(r"([\d,]+) (?:slots|real tokens|computed)", line)]


def test_the_status_the_output_and_the_environment_are_the_commands(padwise):
    script = "import os, sys; print(os.environ.get('TRANSFORMERS_VERBOSITY'), input()); sys.exit(7)"
    status, output, messages = padwise("unpad", "--", sys.executable, "-c", script, stdin=b"typed\n")
    assert (status, output, messages) == (7, f"{os.environ.get('TRANSFORMERS_VERBOSITY')} typed\n", "")
    assert "no unpadded model ran a batch" in padwise("unpad", "--", sys.executable, "-c", "")[2]
    status, _, messages = padwise("unpad", "--", "no-such-program")
    assert (status, "cannot be run" in messages) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(("handler", "status"), [("lambda *_: sys.exit(5)", 5), ("signal.SIG_DFL", -signal.SIGTERM)])
def test_a_signal_reaches_the_command(handler, status):
    script = (
        f"import signal, sys, time; signal.signal(15, {handler}); time.sleep(0.3); print(flush=True); time.sleep(60)"
    )
    with subprocess.Popen([*PADWISE, sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(30) == status


@pytest.mark.slow
def test_each_model_is_unpadded_however_it_is_made_or_runs_as_it_did(project):
    others = """
ids = tokenizer.pad(rows[:2], return_tensors="pt")
small = dict(vocab_size=320, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
torch.manual_seed(0)
for other in (
    hf.BertModel(hf.BertConfig(**small)),
    hf.AutoModel.from_config(hf.Qwen2Config(**small, num_key_value_heads=2)),
    *(hf.MPNetModel(hf.MPNetConfig(**small)) for _ in range(2)),
):
    print("loss", other.eval()(**ids).last_hidden_state[:, 0, 0].abs().sum().item())
with torch.device("meta"):
    hf.LlamaModel(model.config)
"""
    command = [sys.executable, "-c", LOAD + LOOP + others]
    (plain, _), (ours, lines) = run(command, project), run([*PADWISE, *command], project)
    assert len(losses_in(plain)) == 6
    assert losses_in(ours) == pytest.approx(losses_in(plain), rel=1e-4)
    assert [line.split()[1] for line in lines] == ["MPNetModel", "BertModel:", "LlamaForCausalLM:", "Qwen2Model:"]
    slots, real, computed = counts_in(lines[2])
    assert slots > real > computed > 0


@pytest.mark.slow
def test_a_model_gets_its_pads_back_where_they_are_needed(project):
    script = """
import accelerate, copy, peft, sys, types
from sentence_transformers import models

batch = tokenizer.pad(rows[:8], return_tensors="pt")
load = lambda: hf.AutoModelForCausalLM.from_pretrained("model", attn_implementation="eager")
def show(model):
    print("loss", model(**batch)[0][batch.attention_mask == 0].abs().sum().item())

accelerator = accelerate.Accelerator(cpu=True)
accelerator.prepare(peft.get_peft_model(load(), peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")))
show(torch.nn.DataParallel(parallel := load()))
show(torch.nn.DataParallel(copy.deepcopy(model)))
print(parallel.config._attn_implementation)
if hasattr(models.Transformer, "query_expansion"):
    encoder = models.Transformer("model")
    encoder.query_expansion = {"strategy": "fixed", "length": 32}
    show(encoder.model)
accelerator.state.parallelism_config = accelerate.ParallelismConfig(cp_size=2)
show(accelerator.prepare_model(load()))
sys.modules["diffusers"] = types.ModuleType("diffusers")
show(load())
"""
    command = [sys.executable, "-c", LOAD + script]
    (plain, _), (ours, lines) = run(command, project), run([*PADWISE, *command], project)
    assert ours == plain
    assert min(losses_in(plain)) > 0
    assert len(lines) == len(losses_in(plain)) - 1
    assert all("keeps its pads, since" in line for line in lines)


def test_one_such_command_may_run_inside_another(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.runs = getattr(builtins, 'runs', 0) + 1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert run([*PADWISE, *PADWISE, sys.executable, "-c", "print(runs)"], tmp_path)[0] == "1\n"


@pytest.mark.slow
def test_the_ranks_savings_are_added_up(project):
    ddp = """
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)
"""
    end = """
torch.distributed.barrier()
print("slots", batch.input_ids.numel() + tokenizer.pad(rows[:8], return_tensors="pt").input_ids.numel())
"""
    (project / "train.py").write_text(LOAD + ddp + LOOP + end)
    output, lines = run([*PADWISE, sys.executable, "-m", *two_processes(), "train.py"], project)
    assert counts_in(lines[0])[0] == sum(map(int, re.findall(r"slots (\d+)", output))) > 0


@pytest.mark.slow
def test_trls_dpo_gives_the_same_losses_with_its_reference_unpadded_too(project):
    (project / "data").mkdir()
    pairs = [
        {"prompt": chat("Say " + "more " * n), "chosen": chat("", "Yes. " * n)[1:], "rejected": chat("", "No.")[1:]}
        for n in range(1, 9)
    ]
    write_rows(project / "data/train.jsonl", pairs)
    options = "--model_name_or_path model --dataset_name data --output_dir out --use_cpu --bf16 false --report_to none"
    options += (
        " --max_steps 2 --logging_steps 1 --per_device_train_batch_size 4 --learning_rate 0.01 --save_strategy no"
    )
    command = [str(Path(sys.executable).with_name("trl")), "dpo", *options.split()]
    (plain, _), (ours, lines) = run(command, project), run([*PADWISE, *command], project)
    assert len(losses_in(plain)) == 2
    assert losses_in(ours) == pytest.approx(losses_in(plain), rel=1e-3)
    tokens = float(re.findall(r"'num_tokens': '?([\d.e+]+)", plain)[-1])
    assert counts_in(lines[0])[1] == 2 * tokens
    assert "padwise" not in json.dumps(json.loads((project / "out/config.json").read_text("utf-8")))
