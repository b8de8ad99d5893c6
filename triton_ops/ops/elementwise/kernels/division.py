"""Quotients and remainders. `DTYPE` is the dtype of the result, to which torch rounds some steps on the way."""

import triton
import triton.language as tl

from triton_ops.device import portable
from triton_ops.device.conversion import round_as
from triton_ops.device.unary import div, reciprocal


@triton.jit
def _divide_integers(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The truncated quotient and its remainder. Both are 0 for b = 0, and the lowest integer over -1 wraps."""
    minus_one = (b < 0) & (b + 1 == 0)
    divisor = tl.where((b == 0) | minus_one, 1, b)
    quotient = a // divisor
    return tl.where(b == 0, 0, tl.where(minus_one, 0 - a, quotient)), a - quotient * divisor


@triton.jit
def _rounds_down(rest: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Whether the floored quotient is one below the truncated one, which left `rest`."""
    return (rest != 0) & ((b < 0) != (rest < 0))


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        return portable.fmod(a, b)
    else:
        return _divide_integers(a, b)[1]


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = fmod(a, b)
    return tl.where(_rounds_down(rest, b), rest + b, rest)


@triton.jit
def _truncate(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@triton.jit
def trunc_divide(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if a.dtype.is_floating():
        return _truncate(round_as(div(a, b), DTYPE))
    else:
        return _divide_integers(a, b)[0]


@triton.jit
def trunc_divide_by_number(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _truncate(a * reciprocal(b))


@triton.jit
def _nearest_whole(quotient: tl.tensor, a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Removes the rounding error from a quotient that should be whole. A zero gets the sign of a / b."""
    whole = round_as(tl.floor(quotient), DTYPE)
    whole = tl.where(quotient - whole > 0.5, whole + 1, whole)
    return tl.where(quotient == 0, a * 0 * tl.where(b < 0, -1, 1).to(a.dtype), whole)


@triton.jit
def _floor_divide(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr, STEPS: tl.constexpr) -> tl.tensor:
    """As in Python, floats go by the exact remainder: 1.0 // 0.1 is 9, though 1.0 / 0.1 rounds to 10."""
    if a.dtype.is_floating():
        rest = portable.fmod(a, b)
        quotient = round_as(div(tl.where(b == 0, a, round_as(a - rest, STEPS)), b), STEPS)
        lowered = tl.where(_rounds_down(rest, b), round_as(quotient - 1, STEPS), quotient)
        return tl.where(b == 0, quotient, _nearest_whole(lowered, a, b, DTYPE))
    else:
        quotient, rest = _divide_integers(a, b)
        return quotient - _rounds_down(rest, b).to(a.dtype)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _floor_divide(a, b, DTYPE, a.dtype)


@triton.jit
def floor_divide_on_cpu(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _floor_divide(a, b, DTYPE, DTYPE)


@triton.jit
def floor_divide_by_number(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    rest, inverse = portable.fmod(a, b), reciprocal(b)
    quotient = (a - rest) * inverse
    whole = _nearest_whole(tl.where(_rounds_down(rest, b), quotient - 1, quotient), a, b, DTYPE)
    return tl.where(b == 0, a * inverse, whole)
