"""A dry run changes no file and no weight, publishes nothing, and runs no step after the training.

The `dry_run` fixture holds that the project's folder is as it was.
"""

import shutil
import socket
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from dry_runs import LOAD, LOOP, RIGHT, needs_linux, serious
from tiny import contents, slow

pytestmark = needs_linux

TRAIN = LOOP.format(loss=RIGHT)
STOCK_TRAINER = """
arguments = hf.TrainingArguments("out", per_device_train_batch_size=2, use_cpu=True, {settings})
collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = hf.Trainer(model, arguments, collator, rows, rows[:2], processing_class=tokenizer)
"""
LIGHTNING = """
import lightning

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch, _):
        assert all(map(torch.equal, before, model.parameters()))
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        self.log("loss", loss := self.model(**batch, labels={labels}).loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1, weight_decay=0.5)

before = [weight.clone() for weight in model.parameters()]
loader = torch.utils.data.DataLoader(rows, 2, collate_fn=hf.DataCollatorWithPadding(tokenizer))
saver = lightning.pytorch.callbacks.ModelCheckpoint("out", "last", every_n_train_steps=1, enable_version_counter=False)
lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[saver], log_every_n_steps=1).fit(Module(), loader)
"""


class Listener(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        self.send_response(200)
        self.send_header("Content-Length", "6")
        self.end_headers()
        self.wfile.write(b"served")

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    """Stands for a tracker or a store outside the run, and lists the requests that reach it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Listener) as listener:
        listener.requests, listener.url = [], f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        yield listener
        listener.shutdown()


@pytest.mark.slow
def test_a_resumed_trainer_keeps_its_checkpoints(project, dry_run):
    settings = "max_steps=8, save_steps=2, eval_strategy='steps', eval_steps=2, save_total_limit=1"
    best = "load_best_model_at_end=True, greater_is_better=True"  # The loss falls, so the first checkpoint is kept too.
    script = LOAD + STOCK_TRAINER.format(settings=f"{settings}, learning_rate=1e-3, {best}")
    crash = """
class Crash(hf.TrainerCallback):
    def on_step_begin(self, _, state, *__, **___): assert state.global_step < 6
trainer.add_callback(Crash)
trainer.train()
"""
    subprocess.run([sys.executable, "-c", script + crash], cwd=project, check=False, capture_output=True)
    assert len(list(project.glob("out/checkpoint-*"))) == 2
    status, report, _ = dry_run(script + "trainer.train(resume_from_checkpoint=True)")
    assert (status, report["compared"]["batches"]) == (0, 2)
    assert "out/checkpoint-6/" in report["held_back"]["deleting"]


@pytest.mark.slow
def test_weights_are_saved_by_no_means(project, dry_run):
    saves = """
import io, pickle, shutil, numpy, safetensors.torch
state = model.state_dict()
with open("best/opened.pt", "wb") as file: torch.save(state, file)
torch.save((state, 1), "tuple.pt")
pickle.dump(state, open("pickled.pt", "wb"))
torch.save(state, buffer := io.BytesIO()); open("buffered.pt", "wb").write(buffer.getvalue())
safetensors.torch.save_model(model, "compiled.pt")
shutil.rmtree("best"); model.save_pretrained("best")
hf.AutoModelForCausalLM.from_pretrained("best")
model.save_pretrained("new")
"""
    (project / "best").mkdir()
    names = ["buffered.pt", "compiled.pt", "pickled.pt", "tuple.pt"]
    for name in [*names, "best/opened.pt"]:
        torch.save(torch.ones(3), project / name)
    status, report, _ = dry_run(LOAD + saves + TRAIN)
    assert status == 0
    assert (report["held_back"]["changing"], report["held_back"]["creating"]) == (["best/", *names], ["new/"])


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["AdamW(model.parameters(), 0.1, weight_decay=0.5)", "LBFGS(model.parameters())"])
def test_a_step_with_a_closure_updates_nothing(dry_run, optimizer):
    loop = LOOP.replace("({loss}).backward()\n    optimizer.step()", f"optimizer.step(lambda: ({RIGHT}).backward())")
    status, report, _ = dry_run(LOAD + loop.replace("AdamW(model.parameters(), lr=1.0)", optimizer))
    assert (status, report["compared"]["batches"]) == (0, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("labels", "found"), [("labels", []), ("batch['input_ids']", ["pad-trained"])])
def test_lightning_is_checked_and_saves_nothing(project, dry_run, labels, found):
    (project / "out").mkdir()
    (project / "out/last.ckpt").write_text("a week of training")
    status, report, _ = dry_run(LOAD + LIGHTNING.format(labels=labels))
    assert (status, serious(report), report["compared"]["batches"]) == (len(found), found, 4)
    assert "out/last.ckpt" in report["held_back"]["changing"]


@pytest.mark.slow
def test_nothing_is_pushed_tracked_or_evaluated(dry_run, server):
    settings = "report_to='tensorboard', eval_on_start=True, eval_strategy='steps', push_to_hub=True, hub_token='hf_x'"
    publish = """
import accelerate, huggingface_hub, torch.utils.tensorboard
tokenizer.push_to_hub("me/model")
huggingface_hub.delete_repo("me/old")
torch.utils.tensorboard.SummaryWriter("board").add_scalar("loss", 1)
accelerate.Accelerator(cpu=True, log_with="tensorboard", project_dir="logs").init_trackers("run")
"""
    train = "trainer.evaluate = None\ntrainer.train()"
    script = LOAD + publish + STOCK_TRAINER.format(settings=settings) + train
    status, report, _ = dry_run(script, HF_ENDPOINT=server.url, HF_TOKEN="hf_x")
    assert (status, [each for each in server.requests if not each.startswith("GET")]) == (0, [])
    assert {"push_to_hub", "Trainer's evaluation"} <= set(report["held_back"]["calling"])
    assert (report["held_back"]["tracking"], report["held_back"]["sending"]) == (
        ["tensorboard"],
        ["DELETE to 127.0.0.1"],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "ending"),
    [
        ("{train} && {deploy}", ""),
        ("{train}; {deploy}", "import os; os._exit(0)"),
        ("{train}", "import os; os.system('{deploy}')"),
        ("{train}", "import os; os.execlp('sh', 'sh', '-c', '{deploy}')"),
    ],
)
def test_no_step_runs_after_a_short_training(dry_run, line, ending):
    words = {"train": f"{sys.executable} train.py", "deploy": "echo $((6 * 7)) deployed"}
    script = LOAD + TRAIN.replace("range(0, 16, 2)", "range(0, 4, 2)") + ending.format(**words)
    status, report, messages = dry_run(script, command=["sh", "-c", line.format(**words)])
    is_abrupt = "_exit" in ending  # which leaves no time to sample its data set
    assert (status, "unchecked-training" in serious(report)) == (is_abrupt, is_abrupt)
    assert "42 deployed" not in messages
    assert report["held_back"]["running"]


@pytest.mark.slow
def test_a_training_in_the_background_is_checked(dry_run):
    line = f"nohup {sys.executable} train.py > train.log 2>&1 &"
    status, report, _ = dry_run(LOAD + TRAIN, command=["sh", "-c", line])
    assert (status, report["compared"]["batches"], report["held_back"]["creating"]) == (0, 4, ["train.log"])


@pytest.mark.thorough
def test_a_failure_shows_the_end_of_its_discarded_log(dry_run):
    line = f"{sys.executable} train.py > train.log 2>&1"
    status, _, messages = dry_run("raise SystemExit(f'{6 * 7} rows are missing')", command=["sh", "-c", line])
    assert (status, "train.log, which is discarded:\n42 rows are missing" in messages) == (2, True)


@pytest.mark.thorough
def test_a_script_that_was_made_executable_keeps_its_name(project, dry_run):
    (project / "bin").mkdir()
    (project / "bin/run.sh").write_text('#!/bin/sh -e\necho "$(dirname "$0") has $#: $2"\n')
    _, _, messages = dry_run("", command=["sh", "-c", "chmod +x bin/run.sh && bin/run.sh one 'two words'"])
    assert "bin has 2: two words\n" in messages


@pytest.mark.thorough
def test_an_output_folder_that_is_named_like_the_hub_s_is_discarded(dry_run):
    script = "import os; os.makedirs('out/models--me--model'); open('out/models--me--model/last.pt', 'w')"
    assert "creating out/" in dry_run(script)[2]


@pytest.mark.slow
@pytest.mark.parametrize(("request_body", "is_kept"), [(None, True), (b"label this", False)])
def test_rows_that_rest_on_a_made_up_answer_are_not_cached(dry_run, server, tmp_path_factory, request_body, is_kept):
    cache = tmp_path_factory.mktemp("datasets")
    script = f"""
import urllib.request
open({str(cache / "labelled.arrow")!r}, "wb").write(urllib.request.urlopen({server.url!r}, {request_body!r}).read())
"""
    dry_run(script, HF_DATASETS_CACHE=str(cache))
    assert (cache / "labelled.arrow").exists() == is_kept


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "is_kept"),
    [("open('features.pt', 'w').write('1')", False), ("socket.socket(socket.AF_UNIX).bind('listener')", True)],
)
def test_rows_that_may_name_discarded_files_are_not_cached(dry_run, tmp_path_factory, step, is_kept):
    rows = tmp_path_factory.mktemp("datasets") / "rows.arrow"
    dry_run(f"import socket; {step}; open({str(rows)!r}, 'w').write('features.pt')", HF_DATASETS_CACHE=str(rows.parent))
    assert rows.exists() == is_kept


@pytest.mark.slow
def test_a_cache_keeps_its_data_set_and_not_the_script_s_own_files(dry_run, project, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    (project / "rows.jsonl").write_text('{"text": "a"}\n')
    load = "import datasets; datasets.load_dataset('json', data_files='rows.jsonl').map(lambda row: {'n': 1})\n"
    caches = {"HF_DATASETS_CACHE": str(scratch), "HF_HUB_CACHE": str(scratch), "HF_HUB_OFFLINE": "1"}
    assert list(dry_run(load + LOAD + TRAIN, **caches)[1]["held_back"]) == ["updating"]
    assert len(list(scratch.rglob("*.arrow"))) == 2
    dry_run(f"{LOAD}model.save_pretrained({str(scratch / 'run/start')!r}){TRAIN}", **caches)
    assert not (scratch / "run").exists()


SENDERS = {
    "urllib": "import urllib.request as u; print(u.urlopen(URL + '/data').read()); u.urlopen(URL + '/run', b'loss')",
    "requests": "import requests; print(requests.get(URL + '/data').text); requests.put(URL + '/run', json=[1])",
    "httpx": "import httpx; print(httpx.get(URL + '/data').text); httpx.post(URL + '/run', json=[1])",
    "aiohttp": """
import aiohttp, asyncio
async def main():
    async with aiohttp.ClientSession() as session:
        print(await (await session.get(URL + '/data')).text())
        await session.post(URL + '/run', data=b'loss')
try: asyncio.run(main())
except aiohttp.ClientError: pass
""",
    "curl": "import os; os.system(f'curl -s {URL}/data; curl -s -d loss {URL}/run')",
}


@pytest.mark.parametrize("client", ["urllib", *map(slow, list(SENDERS)[1:])])
def test_a_download_works_and_an_upload_does_not(dry_run, server, client):
    if client == "curl" and not shutil.which("curl"):
        pytest.skip("needs curl")
    _, _, messages = dry_run(f"URL = {server.url!r}\n{SENDERS[client]}")
    assert server.requests == ["GET /data"]
    assert "served" in messages
    assert "--allow-host" in messages


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize("client", ["urllib", "requests", "aiohttp"])
def test_that_holds_under_tls(dry_run, server, client, tmp_path_factory):
    pem = tmp_path_factory.mktemp("tls") / "server.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *options.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    server.get_request = lambda: (context.wrap_socket(server.socket.accept()[0], server_side=True), ("127.0.0.1", 0))
    script = f"URL = {server.url.replace('http', 'https')!r}\n{SENDERS[client]}"
    _, _, messages = dry_run(script, SSL_CERT_FILE=str(pem), REQUESTS_CA_BUNDLE=str(pem))
    assert (server.requests, "served" in messages) == (["GET /data"], True)


@pytest.mark.slow
def test_a_compiled_event_loop_sends_nothing(dry_run, server):
    pytest.importorskip("uvloop")
    script = "\n".join(line for line in SENDERS["aiohttp"].splitlines() if "session.get" not in line)
    _, _, messages = dry_run(f"import uvloop\nURL = {server.url!r}{script.replace('asyncio.run', 'uvloop.run')}")
    assert (server.requests, "--allow-host" in messages) == ([], True)


@pytest.mark.slow
def test_a_file_is_not_sent_on_a_socket(dry_run):
    with socket.create_server(("127.0.0.1", 0)) as store:
        send = f"socket.create_connection({store.getsockname()}).sendfile(open('train.py', 'rb'))"
        dry_run(f"import socket\ntry: {send}\nexcept PermissionError: pass")
        with store.accept()[0] as connection:
            assert connection.recv(100) == b""


@pytest.mark.thorough
def test_an_allowed_host_is_sent_to(dry_run, server):
    dry_run(f"URL = {server.url!r}\n{SENDERS['urllib']}", "--allow-host", "127.0.0.1")
    assert server.requests == ["GET /data", "POST /run"]


@pytest.mark.thorough
def test_a_program_that_padwise_cannot_read_reaches_no_server(dry_run):
    with socket.create_server(("127.0.0.1", 0)) as store:
        _, _, messages = dry_run("", command=["bash", "-c", f"echo SET > /dev/tcp/127.0.0.1/{store.getsockname()[1]}"])
        store.setblocking(False)
        with pytest.raises(BlockingIOError):
            store.accept()
    assert "bash to 127.0.0.1" in messages


@pytest.mark.slow
def test_a_download_stays_in_the_cache(project, dry_run, hub, tmp_path_factory):
    hub.publish("me/model", project / "model")
    cache = tmp_path_factory.mktemp("home") / "huggingface"
    script = LOAD.replace('("model")', '("me/model")') + TRAIN
    for downloads in (True, False):
        hub.downloaded.clear()
        status, report, _ = dry_run(script, HF_ENDPOINT=hub.url, HF_HOME=str(cache))
        assert (status, "model.safetensors" in hub.downloaded) == (0, downloads)
        assert list(report["held_back"]) == ["updating"]
    [snapshot] = cache.glob("hub/models--me--model/snapshots/*")
    assert contents(snapshot).items() <= contents(project / "model").items()


@pytest.mark.thorough
def test_a_library_that_cannot_be_guarded_is_not_run(project, dry_run):
    (package := project / "torch/optim").mkdir(parents=True)
    for folder in (package, package.parent):
        (folder / "__init__.py").touch()
    (package / "optimizer.py").write_text("class Optimizer: pass")
    status, _, messages = dry_run("import torch.optim.optimizer\nprint(6 * 7, 'trained')")
    assert (status, "42 trained" in messages) == (2, False)
    assert "cannot guard this version" in messages
