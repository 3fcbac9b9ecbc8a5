"""Preference training with TRL's DPOTrainer: no pad is computed, and each prompt once for both of its answers."""

import copy
import sys
import tempfile

from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

import padwise

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = padwise.unpad(AutoModelForCausalLM.from_pretrained(name, dtype="float32"))
pairs = Dataset.from_list(
    [
        {
            "prompt": [{"role": "user", "content": f"What is {n} times {n}? Be brief."}],
            "chosen": [{"role": "assistant", "content": str(n * n)}],
            "rejected": [{"role": "assistant", "content": f"To multiply {n} by itself, add it up {n} times: {n * n}."}],
        }
        for n in range(8, 16)
    ]
)

with tempfile.TemporaryDirectory() as folder:
    settings = DPOConfig(folder, num_train_epochs=1, per_device_train_batch_size=4, bf16=False, save_strategy="no")
    trainer = DPOTrainer(model, ref_model=copy.deepcopy(model), args=settings, train_dataset=pairs)
    padwise.log_savings(trainer)
    trainer.train()
print(padwise.savings(model))
