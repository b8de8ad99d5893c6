"""The one order of top-k, as unsigned integer keys: a larger key is better, and equal keys are ties.

A float's key is its magnitude bits with its sign applied, counted from -inf:

    -inf ... -0.0 = 0.0 ... +inf    every NaN
     0          INF         2 INF   2 INF + 1      INF is the bit pattern of +inf

With `LARGEST` false the scale is mirrored. Either way the dtype's worst value has key 0, so it serves as padding.
A key fits in as many bits as its value has, and is held in at least 32.
"""

import triton
import triton.language as tl

from triton_ops.kernels.rows import at
from triton_ops.runtime.device import INTERPRETED
from triton_ops.runtime.rows import Rows

# The interpreter runs a custom reduction as a Python loop over the elements.
_REDUCE_AS_FLOATS = tl.constexpr(not INTERPRETED)


@triton.constexpr_function
def unsigned_type(bits: int) -> tl.dtype:
    return tl.core.get_int_dtype(bits, False)


@triton.constexpr_function
def _infinity_bits(dtype: tl.dtype) -> int:
    return (1 << (dtype.primitive_bitwidth - 1)) - (1 << dtype.fp_mantissa_width)


@triton.constexpr_function
def _worst_bits(dtype: tl.dtype, largest: bool) -> int:
    sign = 1 << (dtype.primitive_bitwidth - 1)
    if dtype.is_floating():
        return sign | _infinity_bits(dtype) if largest else sign - 1
    lowest = sign if dtype.is_int_signed() else 0
    return lowest if largest else lowest ^ (2 * sign - 1)


@triton.jit
def to_key(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    WIDTH: tl.constexpr = x.dtype.primitive_bitwidth
    bits = x.to(unsigned_type(WIDTH), bitcast=True).to(unsigned_type(max(WIDTH, 32)))
    if x.dtype.is_floating():
        INF: tl.constexpr = _infinity_bits(x.dtype)
        SIGN: tl.constexpr = 1 << (WIDTH - 1)
        # A negative NaN wraps around zero to a huge number, so one minimum catches the NaNs of both signs.
        key = tl.where(bits >= SIGN, SIGN - bits, bits) + INF
        key = tl.minimum(key, tl.full((), 2 * INF + 1, key.dtype))
        if not LARGEST:
            key = (2 * INF + 1) - key
        return key
    else:
        return bits ^ _worst_bits(x.dtype, LARGEST)


@triton.jit
def load_padded(
    row_start: tl.tensor, rows: Rows, column: tl.tensor, mask: tl.tensor, LARGEST: tl.constexpr
) -> tl.tensor:
    """Elements of a row, with the dtype's worst value where `mask` is false."""
    DTYPE: tl.constexpr = row_start.dtype.element_ty
    worst = tl.full((), _worst_bits(DTYPE, LARGEST), unsigned_type(DTYPE.primitive_bitwidth))
    return tl.load(at(row_start, rows, column), mask, other=worst.to(DTYPE, bitcast=True))


@triton.jit
def _larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def best_key(x: tl.tensor, AXIS: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    """The best key along `AXIS`. Comparing floats as floats takes one instruction an element in place of four."""
    if _REDUCE_AS_FLOATS and x.dtype.is_floating() and x.dtype.primitive_bitwidth <= 32:
        if LARGEST:
            best = tl.reduce(x.to(tl.float32), AXIS, _larger_or_nan)
        else:
            best = tl.min(x.to(tl.float32), AXIS)  # NaN only if all are NaN, as befits the worst value
        return to_key(best.to(x.dtype), LARGEST)
    else:
        return tl.max(to_key(x, LARGEST), AXIS)


@triton.jit
def count_above(keys: tl.tensor, bound: tl.tensor) -> tl.tensor:
    if keys.dtype.primitive_bitwidth == 32:
        # Adding up the carries of key + ~bound takes a third fewer instructions than adding up comparisons.
        return tl.sum(((keys.to(tl.uint64) + (bound ^ 0xFFFFFFFF)) >> 32).to(tl.int32))
    else:
        return tl.sum((keys > bound).to(tl.int32))
