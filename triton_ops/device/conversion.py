"""Changes of dtype, as torch makes them."""

import triton
import triton.language as tl

from triton_ops.device.portable import float32_to_half, half_to_float32


@triton.constexpr_function
def _is_half(dtype: tl.dtype) -> bool:
    return dtype.is_floating() and dtype.primitive_bitwidth == 16


@triton.jit
def convert(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Converts to and from a 16-bit float by way of float32, so a float64 or a large integer is rounded twice."""
    if x.dtype == DTYPE:
        return x
    elif _is_half(x.dtype):
        return convert(half_to_float32(x), DTYPE)
    elif _is_half(DTYPE) and x.dtype.is_int():
        return float32_to_half(x.to(tl.float32) + 0.0, DTYPE)  # the sum keeps Triton from making one rounding of two
    elif _is_half(DTYPE):
        return float32_to_half(x.to(tl.float32), DTYPE)
    elif DTYPE == tl.int1:
        return x != 0
    elif DTYPE == tl.uint8 and x.dtype.is_floating():
        return x.to(tl.int64).to(DTYPE)  # so that a negative number wraps
    else:
        return x.to(DTYPE)


@triton.jit
def at_least_float32(x: tl.tensor) -> tl.tensor:
    return x if x.dtype == tl.float64 else convert(x, tl.float32)


@triton.jit
def round_as(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds `x` to the precision of `DTYPE`, and keeps its own dtype."""
    return convert(convert(x, DTYPE), x.dtype)


@triton.jit
def literal(ENCODED: tl.constexpr) -> tl.tensor:
    """A number that is compiled in, as the int64 that would have been passed for it."""
    return tl.full((), ENCODED, tl.int64)


@triton.jit
def float_from_bits(bits: tl.tensor) -> tl.tensor:
    """A Python float travels as the bits of a float64, because Triton would round it to float32."""
    return bits.to(tl.float64, bitcast=True)


@triton.jit
def float32_from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int32).to(tl.float32, bitcast=True)
