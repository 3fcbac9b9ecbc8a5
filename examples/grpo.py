"""GRPO with TRL's GRPOTrainer: when a group's completions are trained on, their prompt is computed once."""

import sys
import tempfile

from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

import padwise


def is_correct(completions, answer, **_):
    return [float(expected in reply[0]["content"]) for reply, expected in zip(completions, answer, strict=True)]


name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = padwise.unpad(AutoModelForCausalLM.from_pretrained(name, dtype="float32"))
questions = Dataset.from_list(
    [{"prompt": [{"role": "user", "content": f"What is {n} plus {n}?"}], "answer": str(2 * n)} for n in range(8, 12)]
)

with tempfile.TemporaryDirectory() as folder:
    settings = GRPOConfig(
        folder, num_train_epochs=1, num_generations=4, max_completion_length=16, bf16=False, save_strategy="no"
    )
    trainer = GRPOTrainer(model, is_correct, settings, train_dataset=questions)
    padwise.log_savings(trainer)
    trainer.train()
print(padwise.savings(model))
