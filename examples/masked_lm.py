"""Go on training BERT's masked-language-model head, on packed rows that are masked anew each time."""

import sys
from pathlib import Path

import torch
from datasets import load_dataset
from torch.utils.data import DataLoader
from transformers import AutoModelForMaskedLM

import padwise

name = sys.argv[1] if len(sys.argv) > 1 else "google-bert/bert-base-uncased"
model = padwise.unpad(AutoModelForMaskedLM.from_pretrained(name)).train()
chats = load_dataset("json", data_files=str(Path(__file__).with_name("chats.jsonl")), split="train")
encoded = chats.map(padwise.SafeTokenizer(name, text_field="messages.1.content"), batched=True)
packed = padwise.pack_dataset(encoded, max_length=256, model=model)

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for batch in DataLoader(packed, batch_size=2, collate_fn=padwise.Collator(model, task="mlm", seed=0)):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
