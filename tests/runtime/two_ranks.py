"""Run under torchrun by test_trainer.py: write down which examples this rank gets, in a plain loop and in Trainer."""

import json
import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

import padwise

folder = Path(sys.argv[1])
examples = [{"input_ids": [index] * (2 + index % 23)} for index in range(101)]
lengths = [len(example["input_ids"]) for example in examples]
config = LlamaConfig(vocab_size=128, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
model = padwise.unpad(AutoModelForCausalLM.from_config(config))

sampler = padwise.TokenBudgetSampler(lengths, 64)
seen = {"loop": [batch.tolist() for batch in DataLoader(range(101), batch_sampler=sampler)], "trainer": []}
model.register_forward_pre_hook(
    lambda _, __, batch: seen["trainer"].append(batch["input_ids"][batch["position_ids"] == 0].tolist()),
    with_kwargs=True,
)
arguments = TrainingArguments(folder, num_train_epochs=2, use_cpu=True, report_to=[], save_strategy="no")
trainer = Trainer(model, arguments, padwise.Collator(model, flat=True), train_dataset=examples)
padwise.use_sampler(trainer, padwise.TokenBudgetSampler(lengths, 64, flat=True))
trainer.train()
seen["weights"] = sum(weight.sum().item() for weight in model.parameters())
(folder / f"rank{sampler.rank}.json").write_text(json.dumps(seen))
torch.distributed.barrier()
os._exit(0)  # gloo's threads sometimes abort an ordinary exit
