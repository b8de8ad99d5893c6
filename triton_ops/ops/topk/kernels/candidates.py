"""From elements in registers to a list of candidates: the items of the best, as ascending uint16s in shared memory.

The list starts from a threshold: a key that at least `k` elements reach and at most `most` exceed. Both searches for it
start from a `low` that at least k reach and a `high` that none exceeds. They return the key, and how many exceed it.
Histograms take one or two rounds. Probes take more, but need no keys, and so suit a program's whole block.

Ties are taken lowest item first. Padding has key 0 and so never exceeds a threshold; where it ties, it must lie before
item `first` or after k real elements.
"""

import triton
import triton.language as tl

from triton_ops.device.bitmasks import (
    bitmasks_above,
    bitmasks_reaching,
    bits_per_bitmask,
    first_bits,
    list_bits,
    low_bits,
    tally,
)
from triton_ops.device.histogram import BUCKETS, bucket_of_rank
from triton_ops.device.keys import best_key, bit_length, count_above, largest
from triton_ops.device.layout import as_held
from triton_ops.device.reductions import sums_and_maxima
from triton_ops.device.target import threads

_INTERPOLATED_ROUNDS = tl.constexpr(8)


@triton.jit
def by_histograms(
    keys: tl.tensor, low: tl.tensor, high: tl.tensor, k: tl.tensor, most: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each round counts the keys above `low` in buckets, best first, and keeps the bucket of the k-th."""
    above = 0
    while low < high:
        distances, extent = high - keys, high - low  # keys above `high` wrap around to a distance beyond the extent
        shift = tl.maximum(bit_length(extent - 1) - 8, 0).to(keys.dtype)
        buckets = tl.where(distances < extent, (distances >> shift).to(tl.int32), BUCKETS)
        bucket, before, after = bucket_of_rank(buckets, k - above)
        top = high - (bucket.to(keys.dtype) << shift)
        bottom = top - tl.minimum(tl.full((), 1, keys.dtype) << shift, top - low)  # the first key below the bucket
        is_low, fits = bucket == BUCKETS, above + after <= most
        high = tl.where(is_low, low, tl.where(fits, bottom, top))
        low = tl.where(is_low | fits, high, bottom + 1)
        above += tl.where(fits & ~is_low, after, before)
    return high, above


@triton.jit
def by_probes(
    x: tl.tensor, low: tl.tensor, high: tl.tensor, over: tl.tensor, k: tl.tensor, most: tl.tensor, ORDER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each round counts what exceeds one key. `over` is about how many reach `low`, which is seldom far off.

    Any probe between the two ends will do. Interpolating takes half the rounds that bisecting does, and bisecting
    bounds the worst case.
    """
    probe = tl.where(over > 4 * most, low, low + ((high - low) >> 4))  # so many are most likely ties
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
def extremes(keys: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The worst key and the best. A barrier must come before this runs again.

    Padding lies far below all else, and would make the buckets wide. So it is left out if k keys remain.
    """
    is_filled, negated = (keys > 0).to(tl.uint32), 0 - keys
    if keys.dtype == tl.uint32:
        filled, worst, best = sums_and_maxima((is_filled, negated, keys), 1, AMONG_OTHERS=True)
    else:
        filled, worst, best = tl.sum(is_filled), tl.max(negated), tl.max(keys)
    return tl.where(filled.to(tl.int32) >= k, 0 - worst, 0), best


@triton.jit
def lane_maxima(x: tl.tensor, k: tl.tensor, ORDER: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr) -> tl.tuple:
    """The best key of each lane, a key that k elements reach, and the best key.

    `x` was loaded `VECTOR` elements at a time. They are dealt into lanes such that each lane lies in one thread.
    """
    maxima = best_key(tl.reshape(as_held(x, VECTOR), (x.numel // LANES, LANES)), 0, ORDER)
    low, high = extremes(maxima, k)
    return maxima, low, high


@triton.jit
def bounds(
    x: tl.tensor, k: tl.tensor, most: tl.tensor, ORDER: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A key that at least `k` elements reach, and on most data no more than `most`; and the best key.

    If k lanes have a maximum that reaches a bound, so do k elements; and the maxima are far cheaper to search.
    """
    maxima, worst, best = lane_maxima(x, k, ORDER, LANES, VECTOR)
    key, above = by_histograms(maxima, worst, best, k, k + tl.minimum((most - k) // 3, LANES // 16))
    return key + (above >= k).to(key.dtype), best


@triton.jit
def _with_first_ties(
    bitmasks: tl.tensor, reaching: tl.tensor, count: tl.tensor, first: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    skipped = low_bits(first - tl.arange(0, bitmasks.numel) * BITS)
    return bitmasks | first_bits((reaching ^ bitmasks) & (skipped ^ 0xFFFFFFFF), count)


@triton.jit
def list_candidates(
    x: tl.tensor,
    bounds: tl.tuple,
    k: tl.tensor,
    most: tl.tensor,
    first: tl.tensor,
    smem: tl.tensor,
    ORDER: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Lists from `k` to `most` of the best. Returns their count, and a key that they all reach.

    The `bounds` enclose the k-th best key. If no more than `most` reach the lower one, they are the list.
    """
    BITS: tl.constexpr = bits_per_bitmask(x.numel, threads())
    low, high = bounds
    bitmasks = bitmasks_reaching(x, low, ORDER, VECTOR, BITS)
    tallied = tally(bitmasks)
    if (tallied[1] > most) | (low == 0):
        low, above = by_probes(x, low, high, tallied[1], k, most, ORDER)
        bitmasks = bitmasks_above(x, low, ORDER, VECTOR, BITS)
        if above < k:
            bitmasks = _with_first_ties(
                bitmasks, bitmasks_reaching(x, low, ORDER, VECTOR, BITS), k - above, first, BITS
            )
        tallied = tally(bitmasks)
    list_bits(bitmasks, tallied, 0, smem, tl.uint16, BITS)
    return tallied[1], low


@triton.jit
def list_candidates_by_key(
    keys: tl.tensor, bounds: tl.tuple, k: tl.tensor, most: tl.tensor, smem: tl.tensor, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Is `list_candidates` where the lower bound is far off, as it is if `most` leaves little slack."""
    BITS: tl.constexpr = bits_per_bitmask(keys.numel, threads())
    low, high = bounds
    low, above = by_histograms(as_held(keys, VECTOR), low, high, k, most)
    bitmasks = bitmasks_above(keys, low, largest(), VECTOR, BITS)
    if above < k:
        bitmasks = _with_first_ties(bitmasks, bitmasks_reaching(keys, low, largest(), VECTOR, BITS), k - above, 0, BITS)
    list_bits(bitmasks, tally(bitmasks), 0, smem, tl.uint16, BITS)
    return tl.maximum(above, k), low + (above >= k).to(low.dtype)
