"""Which of several training processes this one is. Asking never imports torch."""

import os
import sys


def rank_and_world_size() -> tuple[int, int]:
    """Read both from torch's process group or, before there is one, from what `torchrun` puts in the environment."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def worker_seed() -> int:
    """Return a number that differs for each of a DataLoader's workers and each epoch, or 0 outside a worker."""
    data = sys.modules.get("torch.utils.data")
    worker = data and data.get_worker_info()
    return int(worker.seed) if worker else 0
