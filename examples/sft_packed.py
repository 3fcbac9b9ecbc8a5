"""Fine-tune with TRL's SFTTrainer on packed Parquet, which this makes:

padwise pack HuggingFaceTB/SmolLM2-135M-Instruct examples/chats.jsonl --max-length 512 -o packed.parquet
"""

import sys
import tempfile

from datasets import load_dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import padwise

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = padwise.unpad(AutoModelForCausalLM.from_pretrained(name, dtype="float32"))
packed = load_dataset("parquet", data_files="packed.parquet", split="train")

with tempfile.TemporaryDirectory() as folder:
    config = SFTConfig(
        folder,
        packing=False,  # the rows are packed already
        max_length=None,  # and must not be cut
        padding_free=True,  # or older versions of TRL drop the boundaries between sequences
        per_device_train_batch_size=1,
        num_train_epochs=1,
        bf16=False,
        save_strategy="no",
    )
    trainer = SFTTrainer(model, config, train_dataset=packed, callbacks=[padwise.CheckCallback()])
    print(f"loss {trainer.train().training_loss:.3f}")
