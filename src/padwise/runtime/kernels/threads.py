"""How many threads the kernels have."""

import numba
import torch


def share_threads() -> None:
    """Give the kernels as many threads as torch has. numba keeps that number for each calling thread."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # starting numba's pool resets OpenMP's count
        torch.set_num_threads(threads)
