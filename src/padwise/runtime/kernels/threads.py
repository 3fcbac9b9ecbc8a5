"""How many threads the kernels have."""

import numba
import torch

# A kernel offers this many turns at its work. However few threads it has, they take all, and the later ones find none.
MOST_THREADS: int = numba.config.NUMBA_NUM_THREADS


def share_threads() -> None:
    """Give the kernels as many threads as torch has. numba keeps that number for each calling thread."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, MOST_THREADS))
    if torch.get_num_threads() != threads:  # starting numba's pool resets OpenMP's count
        torch.set_num_threads(threads)
