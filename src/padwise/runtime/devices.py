"""What padwise does differently on a GPU, and torch's settings while an engine runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


def batch_tokens(device: torch.device) -> int:
    """Return the default for the most tokens in an encoder's batch."""
    return 1024 if device.type == "cpu" else 32_768


def step_tokens(device: torch.device) -> int:
    """Return the default for the most tokens in a decoder's step. Each may need a row of logits."""
    return 512 if device.type == "cpu" else 4096


def call_tokens(device: torch.device) -> int:
    """Return how many tokens take a recurrent layer as long as one more call of it does."""
    return 32 if device.type == "cpu" else 2048


@contextmanager
def engine_settings() -> Iterator[None]:
    """Keep to the precision and the kernels that the engine was tested with, inside the caller's autocast too."""
    with ExitStack() as stack, without_cudnn_attention():
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep SDPA from cuDNN, which it prefers on an H100. cuDNN builds a plan for each shape, and ours seldom repeat."""
    if not torch.backends.cuda.cudnn_sdp_enabled():
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
