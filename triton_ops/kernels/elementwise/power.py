"""Powers."""

import triton
import triton.language as tl

from triton_ops.kernels import portable
from triton_ops.kernels.elementwise.conversion import round_as
from triton_ops.kernels.elementwise.division import reciprocal
from triton_ops.kernels.elementwise.float_power import float32_power
from triton_ops.kernels.elementwise.unary import square_root


@triton.jit
def _integer_power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """By repeated squaring, wrapping on overflow. A negative power is 0, unless the base is 1 or -1."""
    base, exponent = a, tl.where(b < 0, b & 1, b)
    result = tl.full(base.shape, 1, base.dtype)
    longest = exponent if len(exponent.shape) == 0 else tl.max(exponent)
    while longest > 0:
        result = tl.where((exponent & 1) == 1, result * base, result)
        base, exponent, longest = base * base, exponent >> 1, longest >> 1
    return tl.where((b < 0) & (a != 1) & (a + 1 != 0), 0, result)


@triton.jit
def power(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if a.dtype == tl.float64:
        return portable.power(a, b)
    elif a.dtype == tl.float32:
        return float32_power(a, b, DTYPE == tl.float32)
    else:
        return _integer_power(a, b)


@triton.jit
def power_by_number(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The short cuts that torch takes for a Python exponent. They are faster, and differ from `pow` at -0.0 and -inf.

    All threads take the same branch, which costs less than compiling for each exponent would.
    """
    if b == 1:
        result = a
    elif b == 2:
        result = a * a
    elif b == 3:
        result = round_as(a * a, DTYPE) * a
    elif b == 0.5:
        result = square_root(a)
    elif b == -0.5:
        result = reciprocal(square_root(a))
    elif b == -1:
        result = reciprocal(a)
    elif b == -2:
        result = reciprocal(round_as(a * a, DTYPE))
    else:
        result = power(a, tl.broadcast_to(round_as(b, DTYPE), a.shape), DTYPE)
    return result
