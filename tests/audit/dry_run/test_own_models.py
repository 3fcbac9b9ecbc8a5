"""`padwise dry-run` on models that are not transformers' classes, or are not called as those are."""

import pytest
from dry_runs import LOAD, LOOP, needs_linux, serious
from tiny import slow, thorough

pytestmark = needs_linux

TORCH = """
import torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
texts = [f"the user asks {n} times" + " and the assistant answers" * (n % 3) for n in range(24)]
"""
TOKENIZERS = """
from tokenizers import Tokenizer
tokenizer = Tokenizer.from_file("model/tokenizer.json")
rows = [tokenizer.encode(text).ids + [302] for text in texts]
"""
TIKTOKEN = """
import tiktoken
ranks = {bytes([n]): n for n in range(256)} | {b"th": 256, b"the": 257}
special = {"<|endoftext|>": 258}
encoding = tiktoken.Encoding("own", pat_str=r" ?\\S+|\\s+", mergeable_ranks=ranks, special_tokens=special)
rows = [encoding.encode_ordinary(text) + [258] for text in texts]
"""
NO_TOKENIZER = "rows = [[7 + (n * at) % 250 for at in range(5 + n % 4)] + [302] for n in range(1, 25)]\n"
GPT = """
class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(320, 24), nn.Embedding(16, 24)
        self.qkv, self.dropout, self.head = nn.Linear(24, 72), nn.Dropout(0.1), nn.Linear(24, 320)

    def forward(self, idx, targets):
        x = self.dropout(self.tokens(idx) + self.positions(torch.arange(idx.shape[1])))
        x = x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal={is_causal})
        logits = {logits}
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

model, stream = GPT(), torch.tensor(sum(rows, []))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(100):
    starts = torch.randint(len(stream) - 18, (3,))
    x, y = (torch.stack([stream[at + shift : at + shift + 16] for at in starts]) for shift in (0, {shift}))
    model(x, y).backward()
    optimizer.step()
"""
CHUNKED = "torch.cat([self.head(each) for each in x.split(5, 1)], 1)"


def gpt(tokenizer=TOKENIZERS, is_causal=True, shift=1, logits="self.head(x)"):
    return TORCH + tokenizer + GPT.format(is_causal=is_causal, shift=shift, logits=logits)


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        pytest.param({}, [], id="right"),
        thorough({"is_causal": False}, ["target-visible"], id="no-causal-mask"),
        slow({"shift": 2, "logits": CHUNKED}, ["labels-misaligned"], id="shifted-twice"),
        slow({"tokenizer": TIKTOKEN, "logits": CHUNKED}, [], id="tiktoken"),
    ],
)
def test_a_plain_gpt_is_judged_by_what_it_does(dry_run, settings, found):
    _, report, _ = dry_run(gpt(**settings))
    assert serious(report) == found
    assert (report["model"], report["compared"]["sequences"] >= 12) == ("GPT", True)
    assert "later tokens" in report["compared"]["rerun_with"]


@pytest.mark.slow
@pytest.mark.parametrize(("options", "found"), [((), ["unchecked-batch"]), (("--tokenizer=model",), [])])
def test_a_script_without_a_tokenizer_passes_only_if_it_is_given_one(dry_run, options, found):
    _, report, _ = dry_run(gpt(NO_TOKENIZER), *options)
    assert serious(report) == found


CLASSIFIER = """
class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(320, 24, padding_idx=300), nn.Linear(24, 2)
        self.layer = nn.TransformerEncoderLayer(24, 2, 24, batch_first={batch_first})

    def forward(self, ids):
        real = (ids != 300)[..., None]
        x = self.layer(self.tokens(ids), src_key_padding_mask={mask})
        return self.head({pooled})

model = Classifier()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for start in range(0, 24, 3):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows[start : start + 3]], True, 300)
    F.cross_entropy(model(ids), torch.tensor([0, 1, 0])).backward()
    optimizer.step()
"""
MEAN = "(x * real).sum(1) / real.sum(1)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch_first", "mask", "pooled", "found"),
    [
        (True, "ids == 300", MEAN, []),
        (True, "ids == 300", "x.mean(1)", ["pad-pooled"]),
        (True, "ids == 300", "(x * real).mean(1)", ["differs-from-alone"]),
        (True, None, MEAN, ["pad-pooled"]),
        (False, None, MEAN, ["differs-from-alone"]),
    ],
    ids=["right", "mean-over-pads", "divides-by-width", "no-mask", "attends-across-rows"],
)
def test_a_classifier_must_not_depend_on_pads_or_on_other_rows(dry_run, batch_first, mask, pooled, found):
    _, report, _ = dry_run(TORCH + TOKENIZERS + CLASSIFIER.format(batch_first=batch_first, mask=mask, pooled=pooled))
    assert serious(report) == found


@pytest.mark.slow
def test_a_pair_that_was_cut_to_the_same_ids_is_found_by_its_gradients(dry_run):
    start = CLASSIFIER.format(batch_first=True, mask="ids == 300", pooled=MEAN).partition("for start")[0]
    loop = """
for prompt in ([7, 8], [7, 9, 8, 10, 12, 11]):
    chosen, rejected = (model(torch.tensor([[*prompt, answer, 302][:6]]))[:, 0] for answer in (20, 21))
    F.softplus(rejected - chosen).sum().backward()
    optimizer.step()
"""
    _, report, _ = dry_run(TORCH + TOKENIZERS + start + loop)
    assert serious(report) == ["chosen-equals-rejected"]
    assert [each["excerpt"] for each in report["findings"][0]["locations"]] == ["input_ids[0] of batch 4"]


@pytest.mark.slow
def test_each_of_two_trained_towers_is_checked(dry_run):
    script = """
torch.set_default_dtype(torch.bfloat16)

class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(320, 8)

    def forward(self, ids):
        return self.tokens(ids).mean(1)

class Mixing(Tower):
    def forward(self, ids):
        return self.tokens(ids).reshape(-1, len(ids), 8).mean(0)

queries, documents, ids = Tower(), Mixing(), torch.tensor([row[:3] + [302] for row in rows[:4]])
F.cross_entropy(queries(ids) @ documents(ids + 1).T, torch.arange(4)).backward()
"""
    _, report, _ = dry_run(TORCH + TOKENIZERS + script)
    assert "In Mixing: A row's result changes" in str([each["message"] for each in report["findings"]])


@pytest.mark.slow
def test_a_lightning_module_needs_no_forward(dry_run):
    script = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(320, 24), nn.Linear(48, 320)
        self.rnn = nn.GRU(24, 24, batch_first=True, bidirectional=True)

    def training_step(self, ids):
        return F.cross_entropy(self.head(self.rnn(self.tokens(ids[:, :-1]))[0]).transpose(1, 2), ids[:, 1:])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

windows = torch.tensor(sum(rows, []))[:288].reshape(-1, 12)
trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu")
trainer.fit(Model(), torch.utils.data.DataLoader(windows, batch_size=2))
"""
    _, report, _ = dry_run(TORCH + TOKENIZERS + script)
    assert (report["model"], serious(report)) == ("Model", ["target-visible"])


EMBEDDED = "model.get_input_embeddings()(batch.input_ids)"
SOFT_PROMPT = f"""
prompt = torch.nn.Parameter(torch.randn(1, 3, 32))
model.requires_grad_(False)

def prompted(batch, labels):
    vectors = torch.cat([prompt.expand(2, -1, -1), {EMBEDDED}], 1)
    mask = torch.nn.functional.pad(batch.attention_mask, (3, 0), value=1)
    return model(inputs_embeds=vectors, attention_mask=mask, labels=labels).loss
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prelude", "loss", "found"),
    [
        (
            "",
            f"model(inputs_embeds={EMBEDDED}, attention_mask=batch.attention_mask, labels=batch.input_ids).loss",
            ["pad-trained"],
        ),
        (SOFT_PROMPT, "prompted(batch, torch.nn.functional.pad(labels, (3, 0), value=-100))", []),
        (SOFT_PROMPT, "prompted(batch, torch.nn.functional.pad(labels, (0, 3), value=-100))", ["labels-misaligned"]),
    ],
    ids=["inputs-embeds", "soft-prompt", "labels-not-moved"],
)
def test_the_ids_behind_inputs_embeds_are_checked(dry_run, prelude, loss, found):
    _, report, _ = dry_run(LOAD + prelude + LOOP.format(loss=loss))
    assert serious(report)[:1] == found
    assert report["compared"]["uses"] == {"training": 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pooled", "found"),
    [
        ("states[:, -1]", ["pad-pooled"]),
        ("states[:, 0]", ["pad-pooled"]),
        ("states[range(2), batch.attention_mask.sum(1) - 1]", []),
    ],
    ids=["last-column", "first-token", "last-token"],
)
def test_a_frozen_backbone_is_checked_by_what_its_head_reads(dry_run, pooled, found):
    script = f"""
backbone, head = model.model.requires_grad_(False), torch.nn.Linear(32, 2)
optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
for start in range(0, 16, 2):
    batch = tokenizer.pad(rows[start : start + 2], return_tensors="pt")
    with torch.no_grad():
        states = backbone(**batch).last_hidden_state
    torch.nn.functional.cross_entropy(head({pooled}), torch.tensor([0, 1])).backward()
    optimizer.step()
"""
    _, report, _ = dry_run(LOAD + script)
    assert (serious(report), report["compared"]["uses"]) == (found, {"training": 4})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rest", "status", "found"),
    [("", 0, []), ("model(x, x).backward()", 1, ["unchecked-training"])],
    ids=["only-scores", "trains-later"],
)
def test_at_the_time_limit_what_was_seen_is_reported(dry_run, rest, status, found):
    start = gpt().partition("optimizer =")[0]
    script = f"{start}\nx = stream[None, :16]\nwith torch.no_grad(): model(x, x)\nimport time; time.sleep(600)\n{rest}"
    found_status, report, _ = dry_run(script, "--timeout=20")
    assert (found_status, serious(report)) == (status, found)
    assert "time limit of 20 seconds" in report["held_back"]["running"][0]


@pytest.mark.thorough
def test_a_command_that_shows_nothing_by_the_time_limit_is_no_pass(dry_run):
    status, _, messages = dry_run("import time; time.sleep(600)", "--timeout=1")
    assert status == 2
    assert "Raise --timeout" in messages
