"""Puts a candidate list in order, by working out each entry's rank. The entries stay in their threads.

An entry's *distance* is how far its key lies below the best. The distances' range is cut into at least as many buckets
as there are entries. An entry's rank is the number of entries in earlier buckets, and of those in its own that come
before it. Where buckets are full, as around zero, each is cut again into as many as it has entries. Where even that
leaves a crowd, as ties can, a merge sort ranks them all.

    smem: | one integer for each entry | one counter for each bucket | one for what is not listed |
"""

import triton
import triton.language as tl

from triton_ops.device.keys import bit_length
from triton_ops.device.layout import log2
from triton_ops.device.reductions import by_thread, running_count, running_sums
from triton_ops.device.smem import smem_append, smem_increment, smem_load, smem_store

_FULL = tl.constexpr(20)  # with more in a bucket, comparing takes longer than cutting it again
_CROWD = tl.constexpr(96)  # with so many in a bucket, comparing takes as long as merging
_AT_ONCE = tl.constexpr(4)


@triton.jit
def _by_merging(distances: tl.tensor, smem: tl.tensor) -> tl.tensor:
    """Two sorted runs merge when each entry has found, by bisection, how many of the other run come before it."""
    position = tl.arange(0, distances.numel)
    merged, run = position, 1
    while run < distances.numel:
        smem_store(smem, merged, distances)
        tl.debug_barrier()
        is_later, other_run = (position & run) != 0, (position ^ run) & -run
        found, step = other_run, run
        while step > 0:
            step //= 2
            other = smem_load(smem, found + tl.maximum(step - 1, 0), distances.dtype)
            found += tl.where((other < distances) | ((other == distances) & is_later), tl.maximum(step, 1), 0)
        merged, run = merged - (position & run) + (found - other_run), run * 2
        tl.debug_barrier()
    return merged


@triton.jit
def _count(
    bucket: tl.tensor, is_listed: tl.tensor, counters: tl.tensor, BUCKETS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Sets each counter to its bucket's start. Returns each entry's counter and bucket size, and the largest size."""
    # Each thread adds up neighbouring buckets, whose counters lie apart so that threads use different banks.
    every = tl.arange(0, BUCKETS)
    OWN: tl.constexpr = by_thread(every).shape[0]
    counter = bucket % OWN * (BUCKETS // OWN) + bucket // OWN
    smem_increment(counters, tl.where(is_listed, counter, BUCKETS).to(tl.int32))
    tl.debug_barrier()
    size = smem_load(counters, counter, tl.uint32, is_listed)
    sizes = by_thread(smem_load(counters, every, tl.uint32).to(tl.int32))
    before, _, largest = running_sums(tl.sum(sizes, 0), tl.max(sizes, 0))
    tl.debug_barrier()
    smem_store(counters, every, tl.ravel(before[None, :] + tl.cumsum(sizes, 0) - sizes).to(tl.uint32))
    tl.debug_barrier()
    return counter, size, largest


@triton.jit
def _clear(counters: tl.tensor, BUCKETS: tl.constexpr) -> None:
    smem_store(counters, tl.arange(0, BUCKETS), tl.zeros((BUCKETS,), tl.uint32))
    tl.debug_barrier()


@triton.jit
def ranks(keys: tl.tensor, count: tl.tensor, bounds: tl.tuple, smem: tl.tensor, BUCKETS: tl.constexpr) -> tl.tensor:
    """For each of the first `count`, how many have a better key, or an equal one and an earlier position.

    The `bounds` enclose their keys. The smem buffer's first part is not written before a barrier.
    """
    BITS: tl.constexpr = keys.dtype.primitive_bitwidth
    POSITION_BITS: tl.constexpr = log2(keys.numel)
    low, high = bounds
    position, counters = tl.arange(0, keys.numel), smem + keys.numel * BITS // 8
    distances, is_listed, rank = high - keys, position < count, position
    _clear(counters, BUCKETS)

    # The positions follow the distances as further digits, which shares out ties where the range is narrow.
    digits = tl.maximum(bit_length(high - low), 1).to(keys.dtype)
    fraction = (distances << (BITS - digits)) | (
        (position.to(keys.dtype) << (BITS - 1 - POSITION_BITS)) >> (digits - 1)
    )
    fraction = (fraction >> (BITS - 32)).to(tl.uint32)
    counter, size, largest = _count(fraction >> (32 - log2(BUCKETS)), is_listed, counters, BUCKETS)
    if keys.numel > _CROWD and largest > _FULL:
        if largest > min(_CROWD, keys.numel // 4):
            # The usual crowd is of zeros or -inf that fill up a list. Those come last, in the order that they are in.
            is_last = is_listed & (keys == low)
            before, lasts = running_count(is_last.to(tl.int32))
            rank, is_listed = count - lasts + before, is_listed & ~is_last
        bucket = smem_load(counters, counter, tl.uint32) + tl.umulhi(fraction << log2(BUCKETS), size)
        tl.debug_barrier()
        _clear(counters, BUCKETS)
        counter, size, largest = _count(bucket, is_listed, counters, BUCKETS)

    if keys.numel > _CROWD and largest > _CROWD:
        rank = _by_merging(tl.where(position < count, distances, high - low), smem)
    else:
        # The digits that an entry loses are those of its first bucket. Inverted, none is below the 0 of a missing one.
        entry = 0 - ((distances << POSITION_BITS) | position.to(keys.dtype)) - 1
        smem_append(smem, counters, tl.where(is_listed, counter.to(tl.int32), position), entry, is_listed)
        tl.debug_barrier()
        start = (smem_load(counters, counter, tl.uint32, is_listed) - size).to(tl.int32)
        rank, done = tl.where(is_listed, start, rank), 0
        while done < largest:
            for each in tl.static_range(_AT_ONCE):
                is_there = each < size.to(tl.int32) - done
                rank += (smem_load(smem, start + done + each, keys.dtype, is_there) > entry).to(tl.int32)
            done += _AT_ONCE
    return rank
