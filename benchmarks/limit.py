"""A yardstick: how fast torch multiplies large float32 matrices, and how much of that a model needs."""

import time

import torch


def best_flops():
    x, times = torch.randn(2048, 2048), []
    for _ in range(20):
        start = time.perf_counter()
        x @ x
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def flops_a_token(module):
    return 2 * sum(layer.weight.numel() for layer in module.modules() if isinstance(layer, torch.nn.Linear))


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result
