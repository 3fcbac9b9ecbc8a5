"""Run under torchrun by test_trainers.py: the loss and gradient norm under DDP and FSDP2, with and without `unpad`."""

import json
import os
import sys
from pathlib import Path

import torch
from alone import padded, with_unpadded_copy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from zoo import tiny_model

import padwise

torch.distributed.init_process_group("gloo")
rank, mesh = torch.distributed.get_rank(), init_device_mesh("cpu", (2,))
# The ranks have different numbers of sequences, and only one has anything to save.
batch = padded([[*range(10, 30)], [*range(10, 20), 40], [50, 51]] if rank == 0 else [[*range(60, 70)]])
batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)


def fsdp2(model):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model


def step(model, wrap):
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    loss = wrap(model.train())(**batch, use_cache=False).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    return [loss.item(), getattr(norm, "full_tensor", norm.clone)().item()]


results = {
    f"{model_type} {name}": [step(model, wrap) for model in with_unpadded_copy(tiny_model(model_type))[::-1]]
    for model_type in ("mistral", "lfm2")
    for name, wrap in (("ddp", DistributedDataParallel), ("fsdp2", fsdp2))
}
try:
    padwise.unpad(fsdp2(tiny_model("mistral")))
except padwise.ModelError as error:
    results["refusal"] = str(error)
if rank == 0:
    Path(sys.argv[1], "results.json").write_text(json.dumps(results))
torch.distributed.barrier()
os._exit(0)  # gloo's threads sometimes abort an ordinary exit
