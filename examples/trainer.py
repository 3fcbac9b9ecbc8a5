"""Fine-tune on chats with Trainer: batches under a token budget, no pads, and a guard on the first of them."""

import sys
import tempfile
from pathlib import Path

from datasets import load_dataset
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import padwise

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = padwise.unpad(AutoModelForCausalLM.from_pretrained(name, dtype="float32"))
chats = load_dataset("json", data_files=str(Path(__file__).with_name("chats.jsonl")), split="train")
encoded = chats.map(padwise.SafeTokenizer(name), batched=True)

with tempfile.TemporaryDirectory() as folder:
    trainer = Trainer(
        model,
        TrainingArguments(folder, num_train_epochs=1, logging_steps=1, save_strategy="no"),
        data_collator=padwise.Collator(model, flat=True),
        train_dataset=encoded,
        callbacks=[padwise.CheckCallback()],
    )
    lengths = [len(ids) for ids in encoded["input_ids"]]
    padwise.use_sampler(trainer, padwise.TokenBudgetSampler(lengths, max_tokens=512, flat=True))
    print(f"loss {trainer.train().training_loss:.3f}")
