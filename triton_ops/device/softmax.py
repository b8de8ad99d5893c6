"""The denominator of a softmax, taken in parts while a row streams by, with the same bits however the row is read.

A *partial* is (peak, total) and up to two moments for some logits, of which `peak` is the largest. A logit's *gap* is
(peak - logit) / temperature. The total adds up exp(-gap), and the n-th moment gap**n * exp(-gap). Logits that are
all -inf give (-inf, 0, 0, 0). A peak of NaN or +inf makes the whole row NaN, as in torch.

Sums are in float32. Float64 logits keep their precision until the peak is subtracted, so their partials are float64.

A sum of floats depends on its order, which Triton chooses by the config. So no such sum is left to Triton:

1. A row has a partial for each *part* of `PART_WIDTH` columns, counted from its start.
2. A part's terms are folded in half a few times. Each addition then has two given operands, usually in one thread.
3. What is left is added up in fixed point, which is exact in any order. So are the parts' partials.

Folding pairs the same columns in a part that is rotated, which lets an unaligned row keep its 16-byte loads.

`inverse_temperature` and `softcap` are passed as the bits of a float32.
"""

import math

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device import portable
from triton_ops.device.conversion import at_least_float32, convert, float32_from_bits
from triton_ops.device.keys import best_float, largest
from triton_ops.device.layout import log2
from triton_ops.device.loads import load_between, load_padded, rotated_parts
from triton_ops.device.rows import aligned_start, at, row_and_part, row_length, row_offset, start_of, widened

LEAST_TEMPERATURE, MOST_TEMPERATURE = tl.constexpr(1e-30), tl.constexpr(1e30)  # so that the inverse is a float32

PART_WIDTH = tl.constexpr(4096)
LN_2 = tl.constexpr(math.log(2))
_LOG2_E = tl.constexpr(math.log2(math.e))
_TANH_SERIES = tl.constexpr((21844 / 6081075, -1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3))  # u^13 to u^3
MOST_PEAK_EXPONENT = tl.constexpr(30.0)
FOLDED_WIDTH = tl.constexpr(1024)  # the 16-bit floats that four warps load at once


@triton.jit
def of_row(inverse_temperature: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Loads a row's inverse temperature, which is one number for all `rows` or a pointer to one for each."""
    if inverse_temperature.dtype.is_ptr():
        return tl.load(inverse_temperature + tl.minimum(row, rows - 1))
    else:
        return inverse_temperature


@triton.jit
def over_temperature(x: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    return x * float32_from_bits(inverse_temperature)


@triton.jit
def saturation(x: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """tanh(x / softcap), in float32 or float64."""
    if x.dtype == tl.float64:
        return portable.tanh(x / float32_from_bits(softcap).to(tl.float64))
    else:
        return _saturation_in_float32(x, softcap)


@triton.jit
def _saturation_in_float32(x: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """libdevice's tanh branches for every element, and so no two of them would overlap."""
    u = convert(x, tl.float32) * tl.div_rn(tl.full((), 1, tl.float32), float32_from_bits(softcap))
    decay = portable.flushing_exp2(tl.abs(u) * (-2 * _LOG2_E))
    far = (1 - decay) * portable.flushing_reciprocal(1 + decay)
    series = tl.full(u.shape, _TANH_SERIES[0], tl.float32)  # near 0, where that difference would cancel
    for term in tl.static_range(1, 6):
        series = portable.fma(series, u * u, tl.full(u.shape, _TANH_SERIES[term], tl.float32))
    return tl.where(tl.abs(u) < 0.5, portable.fma(series, u * u * u, u), tl.where(u < 0, far * -1, far))


@triton.jit
def capped(x: tl.tensor, exists: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Applies the softcap, in at least float32. Padding stays -inf, but a logit of -inf becomes -softcap."""
    if softcap is None:
        return at_least_float32(x)
    else:
        return tl.where(exists, saturation(x, softcap) * float32_from_bits(softcap), float("-inf"))


@triton.jit
def exponent_of(x: tl.tensor, peak: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """Returns minus the gap, as a power of 2. Subtracting first keeps the logits near the peak exact."""
    below = (x - tl.where(peak == float("-inf"), 0, peak)).to(tl.float32)
    return below * over_temperature(tl.full((), _LOG2_E, tl.float32), inverse_temperature)


@triton.jit
def peak_exponent(peak: tl.tensor, anchor: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """Returns the power of 2, at most 30, that stands for exp(`peak`) on a scale where exp(`anchor`) is 2**-30."""
    above = exponent_of(peak, tl.maximum(anchor, -3e38), inverse_temperature)
    return tl.minimum(above - MOST_PEAK_EXPONENT, MOST_PEAK_EXPONENT)


@triton.jit
def finite(exponent: tl.tensor) -> tl.tensor:
    """Clamps an exponent, so that its product with its exponential is 0 for a logit of -inf."""
    return tl.maximum(exponent, -256.0)


@triton.jit
def _to_fixed(x: tl.tensor, fraction_bits: tl.tensor) -> tl.tensor:
    """The factor is the float32 2 ** fraction_bits:  | 0 | 127 + fraction_bits, 8 bits | 0, 23 bits |"""
    return (x * float32_from_bits((127 + fraction_bits) << 23)).to(tl.int64)


@triton.jit
def _from_fixed(x: tl.tensor, fraction_bits: tl.tensor) -> tl.tensor:
    return x.to(tl.float32) * float32_from_bits((127 - fraction_bits) << 23)


@triton.jit
def _largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return best_float(x, AXIS, largest())


@triton.jit
def _across(x: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    """Reduces every axis except the last but one, which is that of the rows."""
    x = tl.expand_dims(REDUCE(x, len(x.shape) - 1), -1)
    return REDUCE(x, 0) if len(x.shape) == 3 else x


@triton.jit
def _sum_of_part(terms: tl.tensor, FOLDED: tl.constexpr) -> tl.tensor:
    if len(terms.shape) == 2:
        for _ in tl.static_range(log2(max(terms.shape[1] // FOLDED, 1))):
            terms = tl.sum(tl.reshape(terms, (terms.shape[0], 2, terms.shape[1] // 2)), 1)
    fraction_bits = tl.full((), 48, tl.int32)
    return _from_fixed(_across(_to_fixed(terms, fraction_bits), tl.sum), fraction_bits)


@triton.jit
def partials_of(x: tl.tensor, inverse_temperature: tl.tensor, MOMENTS: tl.constexpr = 0) -> tl.tuple:
    """Returns the partials as columns, for `capped` logits of shape (parts, up to `PART_WIDTH`).

    Short parts may have a further axis in front.
    """
    return partials_below(_across(x, _largest), x, inverse_temperature, MOMENTS, FOLDED_WIDTH)


@triton.jit
def partials_below(
    peak: tl.tensor, x: tl.tensor, inverse_temperature: tl.tensor, MOMENTS: tl.constexpr, FOLDED: tl.constexpr
) -> tl.tuple:
    """Is `partials_of` where each part's `peak` is known. The terms are folded until `FOLDED` are left."""
    exponent = exponent_of(x, peak, inverse_temperature)
    terms = portable.flushing_exp2(exponent)
    partials: tl.tuple = (peak, _sum_of_part(terms, FOLDED))
    for power in tl.static_range(1, MOMENTS + 1):
        terms *= finite(exponent) * -1
        partials += (_sum_of_part(terms, FOLDED) * LN_2**power,)
    return partials


@triton.jit
def store_partials(
    partials_ptr: tl.tensor, row: tl.tensor, part: tl.tensor, parts: tl.tensor, partials: tl.tuple, mask: tl.tensor
) -> None:
    first_ptr = partials_ptr + (row.to(tl.int64) * parts + part) * len(partials)
    for field in tl.static_range(len(partials)):
        tl.store(first_ptr + field, partials[field], mask)


@triton.jit
def whole_row(
    partials_ptr: tl.tensor,
    row: tl.tensor,
    parts: tl.tensor,
    classes: tl.tensor,
    inverse_temperature: tl.tensor,
    MOMENTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Merges a row's `parts` partials into one. It is NaN where the row or its temperature is at fault."""
    FIELDS: tl.constexpr = 2 + MOMENTS
    part = tl.arange(0, WIDTH)[None, :]
    first_ptr = partials_ptr + (row.to(tl.int64) * parts + part) * FIELDS
    peaks, done = tl.full(first_ptr.shape, float("-inf"), partials_ptr.dtype.element_ty), tl.zeros_like(parts)
    while done < parts:
        peaks = portable.maximum(peaks, tl.load(first_ptr + done * FIELDS, done + part < parts, float("-inf")), True)
        done += WIDTH
    peak = _across(peaks, _largest)

    # No sum is above the number of classes.
    fraction_bits = 61 + 127 - (classes.to(tl.float32).to(tl.int32, bitcast=True) >> 23)
    totals, done = tl.zeros(peaks.shape, tl.int64), tl.zeros_like(parts)
    moments, second_moments = totals, totals
    while done < parts:
        partial_ptr, exists = first_ptr + done * FIELDS, done + part < parts
        exponent = exponent_of(tl.load(partial_ptr, exists, float("-inf")), peak, inverse_temperature)
        scale, total = portable.flushing_exp2(exponent), tl.load(partial_ptr + 1, exists, 0).to(tl.float32)
        totals += _to_fixed(scale * total, fraction_bits)
        if MOMENTS >= 1:  # a part's gaps grow by that of its peak
            shift, own = finite(exponent) * -LN_2, tl.load(partial_ptr + 2, exists, 0).to(tl.float32)
            moment = own + shift * total
            moments += _to_fixed(scale * moment, fraction_bits)
            if MOMENTS == 2:
                second_moment = tl.load(partial_ptr + 3, exists, 0).to(tl.float32) + shift * (own + moment)
                second_moments += _to_fixed(scale * second_moment, fraction_bits)
        done += WIDTH
    is_valid = over_temperature(tl.where(peak < float("inf"), 1.0, 0.0), inverse_temperature) > 0
    sums = (totals, moments, second_moments)
    whole: tl.tuple = (tl.where(is_valid, peak, float("nan")),)
    for power in tl.static_range(MOMENTS + 1):
        whole += (tl.where(is_valid, _from_fixed(_across(sums[power], tl.sum), fraction_bits), float("nan")),)
    return whole


@triton.jit
def _load_unaligned(
    row_start: tl.tensor, src: Rows, start: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Loads one part of a row, rotated, and says which of its positions hold a logit."""
    origin, skew = aligned_start(row_start + start, src)
    positions, end = tl.arange(0, BLOCK)[None, :], tl.minimum(src.length - start, BLOCK).to(tl.int32) + skew
    if (start > 0) & (end >= BLOCK):
        x = tl.load(origin + positions)
    else:
        x = load_between(origin, src, positions, True, skew, tl.minimum(end, BLOCK), False, largest())
    return rotated_parts(x, origin, src, skew, end)


@triton.jit
def partials_kernel(
    logits_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    src: Rows,
    parts: tl.tensor,
    segments: tl.tensor,
    blocks: tl.tensor,
    MOMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """logits (rows, classes) -> partials (rows, parts, 2 + MOMENTS).

    A program takes `blocks` parts of `ROWS` rows in turn. Top-k's kernels take the same partials on the way.
    """
    row_tile, segment = row_and_part(segments)
    row = widened(row_tile, src.total) * ROWS + tl.arange(0, ROWS)[:, None]
    inverse_temperature = of_row(inverse_temperature, row, src.total)
    part = widened(segment, src.length) * blocks
    last = tl.minimum(part + blocks - 1, (src.length - 1) // BLOCK)
    while part <= last:
        if VECTOR > 1 and ROWS == 1:
            x, exists = _load_unaligned(logits_ptr + row_offset(src, row_tile), src, part * BLOCK, BLOCK)
        else:
            positions = tl.arange(0, BLOCK)[None, :]
            exists = positions < row_length(src) - part * BLOCK
            x = load_padded(at(start_of(logits_ptr, src, row), src, part * BLOCK), src, positions, exists, largest())
        partials = partials_of(capped(x, exists, softcap), inverse_temperature, MOMENTS)
        store_partials(partials_ptr, row, part, parts, partials, row < src.total)
        part += 1
