"""The ops that take a line or two. Operands share one dtype, which only in `where` can be bool or a 16-bit float."""

import triton
import triton.language as tl

from triton_ops.device import portable


@triton.jit
def where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition, a, b)


@triton.jit
def add_scaled(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    """Rounded once, as in torch."""
    if a.dtype.is_floating():
        return portable.fma(alpha, b, a)
    else:
        return a + alpha * b


@triton.jit
def lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """Interpolates from the nearer end, so that both are met exactly."""
    is_early = tl.abs(weight) < 0.5
    return portable.fma(tl.where(is_early, weight, weight - 1), end - start, tl.where(is_early, start, end))


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def sub(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - b


@triton.jit
def mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return portable.minimum(a, b, NAN=True)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return portable.maximum(a, b, NAN=True)


@triton.jit
def fmin(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return portable.minimum(a, b, NAN=False)


@triton.jit
def fmax(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return portable.maximum(a, b, NAN=False)


@triton.jit
def eq(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a == b


@triton.jit
def ne(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a != b


@triton.jit
def gt(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a > b


@triton.jit
def ge(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a >= b


@triton.jit
def lt(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a < b


@triton.jit
def le(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a <= b


@triton.jit
def logical_and(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) & (b != 0)


@triton.jit
def logical_or(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) | (b != 0)


@triton.jit
def logical_xor(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) ^ (b != 0)


@triton.jit
def bitwise_and(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a & b


@triton.jit
def bitwise_or(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def bitwise_xor(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a ^ b


@triton.jit
def _shift_is_in_range(count: tl.tensor) -> tl.tensor:
    return (count >= 0) & (count < count.dtype.primitive_bitwidth)


@triton.jit
def bitwise_left_shift(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(_shift_is_in_range(b), a << (b & (a.dtype.primitive_bitwidth - 1)), 0)


@triton.jit
def bitwise_right_shift(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    LAST: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return tl.where(_shift_is_in_range(b), a >> (b & LAST), a >> LAST >> 1)
