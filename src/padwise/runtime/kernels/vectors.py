"""A SIMD vector of float32 for numba kernels, which LLVM maps to whatever registers the processor has.

Loads and stores take an array and an offset in elements from its start, and check nothing.
"""

import platform
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

_FEATURES = binding.get_host_cpu_features()
# Two registers, so that six of these are enough independent sums to keep both multiply-add units busy.
LANES = 32 if _FEATURES.get("avx512f") else 16
REGISTERS_HOLD = 16 if _FEATURES.get("avx512f") else 8  # vectors
WIDENS_FLOAT16 = bool(_FEATURES.get("f16c")) or platform.machine() in ("arm64", "aarch64")

_INT, _FLOAT = ir.IntType(32), ir.FloatType()
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="padwise_vector")


@register_model(_Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_VECTOR = _Vector()


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function that Python calls, and keep its machine code on disk if there is a folder to write to."""

    def compile_on_first_call(function: Callable[..., Any]) -> Any:
        try:
            return njit(function, cache=True, nogil=True, **options)
        except RuntimeError:  # numba found no such folder
            return njit(function, nogil=True, **options)

    return compile_on_first_call


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel. It borrows its arrays, since counting references would cost more than its work."""
    return njit(function, forceinline=True, _nrt=False, error_model="numpy")


def _address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointee.as_pointer())


def _call(builder: Any, name: str, result: Any, arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **options)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(_INTS, list(lanes)))


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """From float32; from uint16, as float16; or from uint32, as bfloat16 with the low lanes in the low bits."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if array.dtype == types.float32:
            return builder.load(_address(context, builder, signature, arguments, _FLOATS), align=4)
        if array.dtype == types.uint16:
            halves = ir.VectorType(ir.HalfType(), LANES)
            return builder.fpext(
                builder.load(_address(context, builder, signature, arguments, halves), align=2), _FLOATS
            )
        half = ir.VectorType(_INT, LANES // 2)
        pairs = builder.load(_address(context, builder, signature, arguments, half), align=4)
        low, high = builder.shl(pairs, ir.Constant(half, 16)), builder.and_(pairs, ir.Constant(half, -65536))
        return builder.bitcast(_shuffle(builder, low, high, range(LANES)), _FLOATS)

    return _VECTOR(array, types.intp), build


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments, _FLOATS), align=4)

    return types.void(array, types.intp, _VECTOR), build


def _prefetcher(*, whole_vector: bool) -> Any:
    def typed(_: Any, array: Any, offset: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            address = _address(context, builder, signature, arguments, ir.IntType(8))
            read, nearness, of_data = _INT(0), _INT(2), _INT(1)
            for line in range(0, LANES * (4 if array.dtype == types.float32 else 2) if whole_vector else 1, 64):
                start = builder.gep(address, [_INT(line)])
                _call(builder, "llvm.prefetch.p0", ir.VoidType(), [start, read, nearness, of_data])

        return types.void(array, types.intp), build

    return intrinsic(typed)


# Start to bring a vector, or only its first cache line, into the second-level cache. It may lie outside the array.
prefetch, prefetch_line = _prefetcher(whole_vector=True), _prefetcher(whole_vector=False)


@intrinsic
def _keep_order(_: Any) -> Any:
    """Costs no instruction. The compiler moves no load across it, and does not unroll a loop that holds it."""

    def build(_: Any, builder: Any, __: Any, ___: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    return types.void(), build


@inlined
def keep_in_registers(sums: int) -> None:
    """Ends a loop's body that adds to this many vectors.

    The compiler would load later inputs early. Where registers are few, as in AVX2, the sums then spill to memory,
    which halves the speed.
    """
    if sums + 4 > REGISTERS_HOLD:
        _keep_order()


@njit
def new_counter() -> Any:
    """A function of its own, since a parallel kernel would start its threads to fill this one element."""
    return np.zeros(1, np.int64)


@intrinsic
def take_turn(_: Any, counter: Any) -> Any:
    """Add one to an array's first element, atomically, and give what it was."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", data, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), build


def _repeated(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.Constant(_FLOATS, ir.Undefined), value, _INT(0))
    return _shuffle(builder, vector, vector, [0] * LANES)


@intrinsic
def full(_: Any, value: Any) -> Any:
    return _VECTOR(types.float32), lambda _, builder, __, arguments: _repeated(builder, arguments[0])


@intrinsic
def broadcast(_: Any, array: Any, offset: Any) -> Any:
    """One element, in every lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _repeated(builder, builder.load(_address(context, builder, signature, arguments, _FLOAT)))

    return _VECTOR(array, types.intp), build


@intrinsic
def multiply_add(_: Any, first: Any, second: Any, addend: Any) -> Any:
    name = f"llvm.fmuladd.v{LANES}f32"
    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), lambda _, builder, __, vectors: _call(builder, name, _FLOATS, vectors)


def _binary(operation: Callable[[Any, Any, Any], Any]) -> Any:
    def typed(_: Any, first: Any, second: Any) -> Any:
        return _VECTOR(_VECTOR, _VECTOR), lambda _, builder, __, vectors: operation(builder, *vectors)

    return intrinsic(typed)


add, multiply, divide = map(_binary, (ir.IRBuilder.fadd, ir.IRBuilder.fmul, ir.IRBuilder.fdiv))
# Both keep a NaN in their first argument.
maximum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))
minimum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))


def _reduction(name: str, *start: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, vectors: Any) -> Any:
        full_name = f"llvm.vector.reduce.{name}.v{LANES}f32"
        return _call(builder, full_name, _FLOAT, [*start, *vectors], fastmath=("reassoc",))

    return intrinsic(lambda _, vector: (types.float32(_VECTOR), build))


total, largest = _reduction("fadd", _FLOAT(0)), _reduction("fmax")


@intrinsic
def _shifted_into_exponent(_: Any, vector: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, vectors: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(vectors[0], _INTS), ir.Constant(_INTS, 23)), _FLOATS)

    return _VECTOR(_VECTOR), build


_ROUNDER = 1.5 * 2**23 + 127  # adding this leaves a number's nearest integer, plus the exponent's bias, in the low bits


@inlined
def exp(x: Any) -> Any:
    """As 2**n * exp(r), with |r| <= ln(2) / 2, where seven terms of the series are exact in float32. 0 below -88."""
    x = minimum(maximum(x, full(-88.0)), full(88.0))
    rounded = multiply_add(x, full(1.4426950408889634), full(_ROUNDER))
    n = add(rounded, full(-_ROUNDER))
    r = multiply_add(n, full(2.1219444e-4), multiply_add(n, full(-0.693359375), x))  # ln(2), in two parts
    # Pairs of terms, since one long chain of additions would leave the processor waiting.
    square = multiply(r, r)
    series = multiply_add(
        multiply_add(r, full(1 / 5040), full(1 / 720)), square, multiply_add(r, full(1 / 120), full(1 / 24))
    )
    series = multiply_add(series, square, multiply_add(r, full(1 / 6), full(1 / 2)))
    series = multiply_add(series, square, add(r, full(1.0)))
    return multiply(series, _shifted_into_exponent(rounded))
