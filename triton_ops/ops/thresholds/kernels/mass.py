"""A logit's *mass*: its probability over that of the row's best, in fixed point.

Sums of integers are exact in any order. So the cut of a top-p depends on neither the config nor the other rows.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device import portable
from triton_ops.device.conversion import convert, float32_from_bits, float_from_bits
from triton_ops.device.entries import entry_of
from triton_ops.device.keys import as_key, float_of_key, largest
from triton_ops.device.rows import start_of

UNIT = tl.constexpr(2.0**41)  # the mass of the best
MOST_CLASSES = 2**21  # their masses add up in 63 bits, and their roundings to less than 5e-7
_LOG2_E, _MOST_FLOAT = tl.constexpr(math.log2(math.e)), tl.constexpr(3.4028234663852886e38)


class Scale(NamedTuple):
    peak: tl.tensor
    bits_per_logit: tl.tensor


@triton.jit
def setting_of(number: tl.tensor, tensor_ptr: tl.tensor, rows: Rows, row: tl.tensor) -> tl.tensor:
    """The row's `p` or temperature as a float64, from a tensor or else from the bits of the `number`."""
    if tensor_ptr is None:
        return float_from_bits(number.to(tl.int64)).to(tl.float64)
    else:
        return convert(tl.load(start_of(tensor_ptr, rows, row)), tl.float64)


@triton.jit
def bits_per_logit_at(temperature: tl.tensor) -> tl.tensor:
    """A temperature of 0 or less, or NaN, counts as the lowest there is."""
    temperature = temperature.to(tl.float32)
    temperature = tl.minimum(tl.where(temperature > 1e-30, temperature, 1e-30), 1e30).to(tl.float64)
    return (tl.full((), _LOG2_E, tl.float64) / temperature).to(tl.float32)


@triton.jit
def scale_of(best_key: tl.tensor, temperature: tl.tensor, DTYPE: tl.constexpr) -> Scale:
    """A NaN weighs as +inf does."""
    peak = portable.minimum(
        convert(float_of_key(best_key, DTYPE), tl.float32), tl.full((), math.inf, tl.float32), False
    )
    return Scale(tl.maximum(peak, -_MOST_FLOAT), bits_per_logit_at(temperature))


@triton.jit
def packed(scale: Scale) -> tl.tensor:
    """Makes one uint64:  | peak, a float32's bits | bits_per_logit, a float32's bits |"""
    return (as_key(scale.peak).to(tl.uint64) << 32) | as_key(scale.bits_per_logit)


@triton.jit
def unpacked(bits: tl.tensor) -> Scale:
    return Scale(float32_from_bits(bits >> 32), float32_from_bits(bits))


@triton.jit
def odds_of(x: tl.tensor, scale: Scale) -> tl.tensor:
    """Returns a probability over the best's. Infinite logits share it, as the minimum drops inf - inf."""
    exponent = (convert(x, tl.float32) - scale.peak) * scale.bits_per_logit
    return portable.flushing_exp2(portable.minimum(exponent, tl.zeros_like(exponent), False))


@triton.jit
def mass_of(x: tl.tensor, scale: Scale) -> tl.tensor:
    odds = odds_of(x, scale)
    return portable.fma(odds, tl.full(odds.shape, UNIT, tl.float32), tl.full(odds.shape, 0.5, tl.float32)).to(tl.int64)


@triton.jit
def wanted_mass(p: tl.tensor, total: tl.tensor) -> tl.tensor:
    """What the kept logits must reach, for a `p` below 1."""
    share = tl.minimum(p, 1) * total.to(tl.float64)
    return tl.maximum(tl.minimum(tl.ceil(share).to(tl.int64), total), 1)


@triton.jit
def last_allowed(row_start: tl.tensor, limits_ptr: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The entry of the k-th best in a contiguous row, whose column is at `limits_ptr`. All reach 1."""
    if limits_ptr is None:
        return tl.full((), 1, tl.uint64)
    else:
        column = tl.load(limits_ptr + row)
        return entry_of(tl.load(row_start + column), column, largest())
