"""The denominator of a softmax, taken in parts while a row streams by.

A *partial* is the pair (peak, sum of exp((x - peak) / temperature)) for a part of a row, whose largest logit is `peak`.
A part that is all -inf has the partial (-inf, 0). A NaN or +inf makes the sum NaN, and so, as in torch, the whole row.

`inverse_temperature` is 1 / temperature, passed as the bits of a float32.
"""

import math

import triton
import triton.language as tl

from triton_ops.kernels.elementwise.conversion import convert, float32_from_bits

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def over_temperature(x: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    return x * float32_from_bits(inverse_temperature)


@triton.jit
def exponential(x: tl.tensor, peak: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """exp((x - peak) / temperature). Subtracting first keeps the logits near the peak exact."""
    below = convert(x, tl.float32) - tl.where(peak == float("-inf"), 0, peak)
    return tl.exp2(below * over_temperature(tl.full((), _LOG2_E, tl.float32), inverse_temperature))


@triton.jit
def _along_rows(x: tl.tensor, REDUCE: tl.constexpr, ROW_AXIS: tl.constexpr) -> tl.tensor:
    if ROW_AXIS is None:
        return REDUCE(x)
    else:
        for axis in tl.static_range(len(x.shape)):
            if axis != ROW_AXIS:
                x = REDUCE(x, axis, keep_dims=True)
        return x


@triton.jit
def partial_of(x: tl.tensor, inverse_temperature: tl.tensor, ROW_AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each row, where `ROW_AXIS` counts them. With None, `x` is all from one row."""
    peak = _along_rows(convert(x, tl.float32), tl.max, ROW_AXIS)
    return peak, _along_rows(exponential(x, peak, inverse_temperature), tl.sum, ROW_AXIS)


@triton.jit
def merged(first: tl.tuple, second: tl.tuple, inverse_temperature: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    peak = tl.maximum(first[0], second[0])
    return peak, first[1] * exponential(first[0], peak, inverse_temperature) + second[1] * exponential(
        second[0], peak, inverse_temperature
    )


@triton.jit
def store_partial(partials_ptr: tl.tensor, part: tl.tensor, partial: tl.tuple, mask: tl.tensor) -> None:
    tl.store(partials_ptr + 2 * part.to(tl.int64), partial[0], mask)
    tl.store(partials_ptr + 2 * part.to(tl.int64) + 1, partial[1], mask)
