"""Powers. In float32, a ** b is 2 ** (b log2 a).

a ** b in float32, as 2 ** (b log2 a).

The libdevice that Triton ships has an older `pow` than torch's, which takes 120 instructions and is less accurate.
An error in log2 a is magnified by up to 256, so with `PRECISE` the large terms are each carried as a float and its
rounding error, and the result is within 1 ulp. A result that will be rounded to 16 bits needs none of that.
"""

import math

import numpy as np
import triton
import triton.language as tl

from triton_ops.device import portable
from triton_ops.device.conversion import round_as
from triton_ops.device.portable import fma
from triton_ops.device.unary import reciprocal, square_root

_SQRT_HALF_BITS = tl.constexpr(0x3F3504F3)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding this rounds to a whole number, which then stands in the low bits
_INF = tl.constexpr(math.inf)


@triton.constexpr_function
def _log_term(degree: int) -> float:
    """log2 m is the sum of these times s ** degree over the odd degrees, where s = (m - 1) / (m + 1)."""
    return 2 / math.log(2) / degree


@triton.constexpr_function
def _exp_term(degree: int) -> float:
    return math.log(2) ** degree / math.factorial(degree)


@triton.constexpr_function
def _lost_in_float32(constant: float) -> float:
    return constant - float(np.float32(constant))


@triton.jit
def _times_plus(x: tl.tensor, CONSTANT: tl.constexpr, y: tl.tensor) -> tl.tensor:
    return fma(x, tl.full(x.shape, CONSTANT, tl.float32), y)


@triton.jit
def _horner(total: tl.tensor, x: tl.tensor, CONSTANT: tl.constexpr) -> tl.tensor:
    return fma(total, x, tl.full(x.shape, CONSTANT, tl.float32))


@triton.jit
def _accumulate(high: tl.tensor, low: tl.tensor, x: tl.tensor, CONSTANT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """high + low + x * CONSTANT, with all that rounding loses moved to `low`. The product must not dwarf `high`."""
    total = _times_plus(x, CONSTANT, high)
    return total, _times_plus(x, CONSTANT, high - total) + _times_plus(x, _lost_in_float32(CONSTANT), low)


@triton.jit
def _log2(x: tl.tensor, PRECISE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns a high and a low part, for a positive, finite x = m * 2 ** exponent, with m between the roots of 1/2 and
    2.

        bits of x - bits of sqrt(1/2) = | exponent, 9 bits with its sign | 23 bits that are not used |
    """
    denormal = x < 2.0**-126
    bits = tl.where(denormal, x * 2.0**24, x).to(tl.int32, bitcast=True)
    shift = (bits - _SQRT_HALF_BITS) >> 23
    m = (bits - (shift << 23)).to(tl.float32, bitcast=True)
    exponent = (shift - tl.where(denormal, 24, 0)).to(tl.float32)

    root = tl.rsqrt(m + 1)
    inverse = root * root  # cheaper than a division, and `s_error` makes up for it
    s = (m - 1) * inverse
    square = s * s
    cube = square * s
    tail = tl.full(x.shape, _log_term(11 if PRECISE else 7), tl.float32)
    for degree in tl.static_range(9 if PRECISE else 5, 3, -2):
        tail = _horner(tail, square, _log_term(degree))
    if PRECISE:
        s_error = fma(s * -1, m - 1, _times_plus(s, -2, m - 1)) * inverse
        cube_error = fma(s, fma(s, s, square * -1), fma(s, square, cube * -1))
        low = _times_plus(cube_error, _log_term(3), tail * square * cube)
        low = _times_plus(fma(s_error, square, s_error), _log_term(1), low)
        high, low = _accumulate(exponent, low, s, _log_term(1))
        return _accumulate(high, low, cube, _log_term(3))
    else:
        return _times_plus(s, _log_term(1), fma(_horner(tail, square, _log_term(3)), cube, exponent)), s


@triton.jit
def _exp2_of_product(b: tl.tensor, high: tl.tensor, low: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """2 ** (b (high + low)), for a product below 200 in size. Only `PRECISE` looks at `low`."""
    shifted = fma(b, high, tl.full(b.shape, _ROUNDER, tl.float32))
    minus_whole = _ROUNDER - shifted
    if PRECISE:
        product = b * high
        fraction = (product + minus_whole) + fma(b, low, fma(b, high, product * -1))
    else:
        fraction = fma(b, high, minus_whole)
    tail = tl.full(b.shape, _exp_term(8 if PRECISE else 6), tl.float32)
    for degree in tl.static_range(7 if PRECISE else 5, 1, -1):
        tail = _horner(tail, fraction, _exp_term(degree))
    if PRECISE:
        one = tl.full(b.shape, 1, tl.float32)
        result, rest = _accumulate(one, tail * (fraction * fraction), fraction, _exp_term(1))
        result += rest
    else:
        result = _horner(_horner(tail, fraction, _exp_term(1)), fraction, 1)

    # In two halves, because the whole power of two may be no float32.
    whole = shifted.to(tl.int32, bitcast=True)  # the shifts drop all that belongs to _ROUNDER
    half = whole >> 1 << 23
    scaled = (result.to(tl.int32, bitcast=True) + half).to(tl.float32, bitcast=True)
    return scaled * ((whole << 23) - half + 0x3F800000).to(tl.float32, bitcast=True)


@triton.jit
def float32_power(a: tl.tensor, b: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """The special cases are those of C's `pow`."""
    size = tl.abs(a)
    high, low = _log2(size, PRECISE)
    product = b * tl.where(size == 0, -_INF, tl.where(size < _INF, high, size))
    beyond = tl.where(product < 0, 0, product * _INF)  # 0, infinity or NaN
    result = tl.where(tl.abs(product) < 200, _exp2_of_product(b, high, low, PRECISE), beyond)
    result = tl.where((b == 0) | (a == 1) | ((size == 1) & (b == b)), 1, result)

    parity = b * 0.5 - tl.floor(b * 0.5)  # NaN for an infinite b, which counts as even
    negated = (a.to(tl.int32, bitcast=True) < 0) & (parity == 0.5)
    undefined = (a < 0) & (size < _INF) & (tl.floor(b) < b)
    return tl.where(undefined, float("nan"), tl.where(negated, result * -1, result))


@triton.jit
def _integer_power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Squares repeatedly, and wraps on overflow. A negative power is 0, unless the base is 1 or -1."""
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
