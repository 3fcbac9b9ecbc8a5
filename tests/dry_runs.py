"""Pieces of training scripts, and what the tests of `padwise dry-run` ask of a run."""

import sys

import psutil
import pytest

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="a dry run needs Linux")

LOAD = """
import copy, torch, transformers as hf
tokenizer = hf.AutoTokenizer.from_pretrained("model")
model = hf.AutoModelForCausalLM.from_pretrained("model")
chats = [
    [{"role": "user", "content": "Say " + "more " * n}, {"role": "assistant", "content": "Yes. " * n + "Done."}]
    for n in range(1, 17)
]
rows = [{"input_ids": tokenizer.apply_chat_template(each, return_dict=True)["input_ids"]} for each in chats]
"""
TRAINER = """
arguments = hf.TrainingArguments(
    "out", per_device_train_batch_size=2, save_steps=1, use_cpu=True, report_to=[], dataloader_num_workers=1
)
collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = hf.Trainer(model, arguments, collator, rows)
trainer.train()
trainer.save_model("final")
"""
LOOP = """
optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
before = [weight.clone() for weight in model.parameters()]
for start in range(0, 16, 2):
    batch = tokenizer.pad(rows[start : start + 2], return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    ({loss}).backward()
    optimizer.step()
    assert all(map(torch.equal, before, model.parameters()))
torch.save(model.state_dict(), "final.pt")
"""
RIGHT = "model(**batch, labels=labels).loss"


def running_in(folder):
    return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]


def serious(report):
    return [each["rule"] for each in report["findings"] if each["severity"] != "note"]
