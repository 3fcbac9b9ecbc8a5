"""`padwise dry-run` on scripts that train a model on its own samples."""

import re

import pytest
import transformers
from dry_runs import LOAD, needs_linux, serious
from tiny import edit
from trl_templates import FOLDER

pytestmark = [needs_linux, pytest.mark.slow]

LOOP = """
torch.manual_seed(0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def ids(text): return tokenizer(text, add_special_tokens=False).input_ids
def padded(rows, filler, side="right"):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, filler, side)
def inputs(rows, side="right"):
    return {"input_ids": padded(rows, 300, side), "attention_mask": padded([[1] * len(row) for row in rows], 0, side)}
def with_generate(prompts):
    batch = inputs(prompts, "left")
    output = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=24)
    rows = output[:, batch["input_ids"].shape[1] :].tolist()
    return [row[: next((at + 1 for at, each in enumerate(row) if each in (302, 304)), None)] for row in rows]
def with_padwise(prompts):
    return [each.token_ids for each in generator.generate(prompts, 24, 1.0, seed=0)]
def step(sample, keep=list, result=0, after="\\n"):
    prompts = [tokenizer.apply_chat_template(each[:1], add_generation_prompt=True)["input_ids"] for each in chats[:4]]
    firsts = sample(prompts)
    rest = after + "<|im_start|>user\\n14:05<|im_end|>\\n<|im_start|>assistant\\n"
    gaps = [ids(rest if each[-1] == 304 else "<|im_end|>" + rest) for each in firsts]
    firsts = list(map(keep, firsts))
    seconds = sample([a + b + c for a, b, c in zip(prompts, firsts, gaps)])
    parts = list(zip(prompts, firsts, gaps, seconds))[::-1]
    batch = inputs([sum(each, []) for each in parts])
    mask = padded([[on for part, on in zip(each, (0, 1, result, 1)) for _ in part] for each in parts], 0)
    logits = model(**batch).logits[:, :-1].transpose(1, 2)
    losses = torch.nn.functional.cross_entropy(logits, batch["input_ids"][:, 1:], reduction="none")
    (losses * mask[:, 1:] * torch.tensor([[1.0], [-1.0], [0.0], [0.5]])).mean().backward()
    optimizer.step()
def again(sample): return ids(tokenizer.decode(sample))
"""


def serious_in_training(report, batches):
    """The trained batches are numbered before the calls of `generate`."""
    found = {
        (int(re.search(r"of batch (\d+)", place["excerpt"])[1]), finding["rule"])
        for finding in report["findings"]
        for place in finding["locations"]
        if finding["severity"] != "note"
    }
    return {each for each in found if each[0] <= batches}, {each for each in found if each[0] > batches}


def test_a_loop_with_a_tool_is_held_against_what_either_sampler_returned(dry_run):
    script = """
import padwise
generator = padwise.Generator(model, tuned=False)
step(with_generate)
step(with_padwise)
step(with_generate, keep=again)
step(with_generate, result=1)
step(with_padwise, after="")
"""
    status, report, _ = dry_run(LOAD + LOOP + script, "--batches=5")
    trained, generated = serious_in_training(report, 5)
    assert trained == {(3, "sample-changed"), (4, "sample-mask-wrong"), (5, "white-space-differs")}
    assert (status, generated, report["compared"]["seen_sampling"]) == (1, set(), 20)


GRPO = '''
import datasets, trl
def clock() -> str:
    """Tell the time."""
    return "14:05"
class Trainer(trl.GRPOTrainer):
    def _tool_call_loop(self, *arguments):
        mask, *rest = super()._tool_call_loop(*arguments)
        assert any(0 in each for each in mask)
        self.rounds = getattr(self, "rounds", 0) + 1
        return [[1] * len(each) for each in mask] if self.rounds == 2 else mask, *rest
call = tokenizer('<tool_call>\\n{"name": "clock", "arguments": {}}\\n</tool_call><|im_end|>').input_ids
generate = model.generate
def calling_first(input_ids, **settings):
    width = input_ids.shape[1]
    if "14:05" not in tokenizer.decode(input_ids[0]):
        settings["prefix_allowed_tokens_fn"] = lambda _, seen: [call[len(seen) - width]]
    return generate(input_ids=input_ids, **settings)
model.generate = calling_first
arguments = trl.GRPOConfig(
    "out", num_generations=2, per_device_train_batch_size=4, max_completion_length=100, use_cpu=True, bf16=False,
    report_to=[], gradient_checkpointing=False,
)
data = datasets.Dataset.from_list([{"prompt": each[:1]} for each in chats])
reward = lambda completion_ids, **_: [float(sum(each)) for each in completion_ids]
Trainer(model, reward, arguments, data, processing_class=tokenizer, tools=[clock]).train()
'''


def test_grpo_with_a_tool_is_clean_until_its_tool_mask_is_lost(dry_run, project):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := project / "model", eos_token="<|im_end|>")
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.chat_template = (FOLDER / "qwen2_5.jinja").read_text("utf-8")
    tokenizer.save_pretrained(folder)
    edit(folder / "config.json", max_position_embeddings=2048)
    status, report, messages = dry_run(LOAD + GRPO, "--batches=2")
    assert status == 1, messages
    assert serious_in_training(report, 2) == ({(2, "sample-mask-wrong")}, set())
    assert (serious(report), report["compared"]["seen_sampling"]) == (["sample-mask-wrong"], 8)
