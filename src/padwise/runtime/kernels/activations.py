"""Activation functions of one vector."""

from typing import Any

from padwise.runtime.kernels.vectors import add, divide, exp, full, inlined, maximum, multiply, multiply_add


@inlined
def silu(x: Any) -> Any:
    return divide(x, add(full(1.0), exp(multiply(x, full(-1.0)))))


@inlined
def gelu(x: Any) -> Any:
    """max(x, 0) less |x| times the normal tail, by Abramowitz and Stegun's 7.1.28, which is within 2e-7."""
    size = maximum(x, multiply(x, full(-1.0)))
    root = full(0.0000430638 / 2**3)
    for term in (
        0.0002765672 / 2**2.5,
        0.0001520143 / 4,
        0.0092705272 / 2**1.5,
        0.0422820123 / 2,
        0.0705230784 / 2**0.5,
        1.0,
    ):
        root = multiply_add(root, size, full(term))
    for _ in range(4):
        root = multiply(root, root)
    return add(maximum(x, full(0.0)), divide(multiply(size, full(-0.5)), root))
