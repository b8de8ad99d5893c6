"""Finding a threshold among elements in registers, by counting what exceeds one probe after another."""

import triton
import triton.language as tl

from triton_ops.kernels.histogram import BUCKETS, histogram
from triton_ops.kernels.topk.order import best_key, count_above, largest, to_key

_INTERPOLATED_ROUNDS = tl.constexpr(8)
_FEWEST_FOR_HISTOGRAMS = tl.constexpr(512)


@triton.jit
def search(
    x: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    probe: tl.tensor,
    over: tl.tensor,
    k: tl.tensor,
    most: tl.tensor,
    ORDER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A key that at least `k` elements reach and at most `most` exceed, and how many exceed it.

    At least k must reach `low`, and none exceed `high`; `over` is about how many reach `low`. Any probe between the two
    keeps that true. Interpolating takes half the rounds that bisecting does, and bisecting bounds the worst case.
    """
    over, under, rounds = over + tl.zeros((), tl.int32), 0, 0
    while low < high:
        above = count_above(x, probe, ORDER)
        is_low = above > most
        over, under = tl.where(is_low, above, over), tl.where(is_low, under, above)
        high = tl.where(is_low, high, probe)
        low = tl.where(is_low, probe + 1, tl.where(above >= k, probe, low))
        share = (over - (k + most) // 2).to(tl.float32) / tl.maximum(over - under, 1).to(tl.float32)
        # If the first probe was too high, `low` itself settles a row that is mostly zeros or -inf.
        share = tl.where(rounds < _INTERPOLATED_ROUNDS, tl.where(is_low | (rounds > 0), share * 0.9 + 0.05, 0), 0.5)
        step = ((high - low).to(tl.float32) * tl.minimum(tl.maximum(share, 0), 0.95)).to(low.dtype)
        probe, rounds = low + step, rounds + 1
    return high, under


@triton.jit
def just_above(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The first probe where `low` is a bound, which is seldom far off."""
    return low + ((high - low) >> 4)


@triton.jit
def just_below(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The first probe among the best of a row. Most keys of floats lie near zero, where few winners do."""
    step = (high - low) - ((high - low) >> 1)
    if DTYPE.is_floating():
        step = tl.minimum(step, tl.full((), 3 << (DTYPE.fp_mantissa_width - 1), step.dtype))
    return high - step


@triton.jit
def kth(x: tl.tensor, low: tl.tensor, high: tl.tensor, count: tl.tensor, k: tl.tensor, ORDER: tl.constexpr) -> tl.tuple:
    """A key, and how many elements that equal it make up k with the better ones. About `count` reach `low`.

    Among many elements, `search` can take a dozen rounds to land between two neighbours, and twice that to cross the
    gap that the keys of floats leave around zero. Histograms take one round for each byte of the range.
    """
    keys = to_key(x, ORDER)
    if x.numel < _FEWEST_FOR_HISTOGRAMS:
        top, above = search(keys, low, high, just_above(low, high), count, k, k, largest())
    else:
        exponent = (high - low).to(tl.float32).to(tl.int32, bitcast=True) >> 23
        top, above, bits = high, 0, tl.minimum(tl.maximum(exponent - 126, 0), x.dtype.primitive_bitwidth)
        while bits > 0:
            bits = tl.maximum(bits - 8, 0)
            # Keys above `top` wrap around to a depth beyond the buckets.
            buckets = tl.minimum((top - keys) >> bits.to(top.dtype), BUCKETS).to(tl.int32)
            reached = above + tl.cumsum(histogram(buckets, x.dtype))
            # One reduction finds the last bucket that falls short:  | what it reaches | its number + 1, 9 bits |
            last = tl.max(tl.where(reached < k, (reached << 9) + tl.arange(0, BUCKETS) + 1, above << 9))
            top, above = top - ((last & 511).to(top.dtype) << bits.to(top.dtype)), last >> 9
    return top, k - above


@triton.jit
def lane_maxima(x: tl.tensor, k: tl.tensor, ORDER: tl.constexpr, LANES: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    """The best key of each lane, a key that k of those reach (if k is at most `LANES`), and the best key.

    The elements are dealt into lanes in runs of `RUN`, so that a lane lies in one thread.
    """
    maxima = tl.max(best_key(tl.reshape(x, (x.numel // (LANES * RUN), LANES, RUN)), 0, ORDER), 1)
    worst, best = tl.min(maxima), tl.max(maxima)
    if worst == 0:
        # Padding lies far below all else, and the search would spend its rounds in the gap.
        if count_above(maxima, worst, largest()) >= k:
            worst = tl.min(tl.where(maxima > 0, maxima, best))
    return maxima, worst, best


@triton.jit
def bounds(
    x: tl.tensor, k: tl.tensor, DTYPE: tl.constexpr, ORDER: tl.constexpr, LANES: tl.constexpr, RUN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A key that at least `k` elements reach, close to the k-th best on most data, and the best key.

    If k lanes have a maximum that reaches a bound, so do k elements; and the maxima are far cheaper to search.
    """
    maxima, worst, best = lane_maxima(x, k, ORDER, LANES, RUN)
    return search(maxima, worst, best, just_below(worst, best, DTYPE), LANES, k, k + k // 8, largest())[0], best
