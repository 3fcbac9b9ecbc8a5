"""Fine-tune in a plain loop, on flat batches."""

import json
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

import padwise

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = padwise.unpad(AutoModelForCausalLM.from_pretrained(name, dtype="float32")).train()
tok = padwise.SafeTokenizer(name)
with Path(__file__).with_name("chats.jsonl").open(encoding="utf-8") as lines:
    examples = [tok.encode_record(json.loads(line)) for line in lines]

sampler = padwise.TokenBudgetSampler([len(example.input_ids) for example in examples], max_tokens=512, flat=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for batch in DataLoader(examples, batch_sampler=sampler, collate_fn=padwise.Collator(model, flat=True)):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
