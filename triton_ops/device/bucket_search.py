"""Radix selection by a cluster, 10 bits a round, among unsigned integers that its members hold in any form.

A `Search` knows a range that has the wanted number. In a round, each member counts its numbers into 1024 buckets of
that range, and then all find the same bucket in the sum of their tables:

    clear_tables(tables, ...)
    count_into(tables, numbers, searches)     # any number of times
    searches = narrowed(tables, searches, ...)

Buckets count down from the range's top. A number outside the range may land in one, but only behind all that are
inside, so it can cost a round and never changes the result. Two searches can take their rounds together.

With weights, a search is for the number at which their running sum reaches a goal. Shared memory adds only 32 bits at
once, so a weight of 42 bits is added in three *limbs*, each with a table of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_ops.device.cluster import cluster_barrier, cluster_load
from triton_ops.device.lanes import count_lanes, from_lane, running_sum_of_lanes, warp_and_lane
from triton_ops.device.smem import smem_add, smem_clear, smem_increment, smem_load, smem_store, smem_sum_of_32
from triton_ops.device.target import is_hopper_or_later, threads

BITS, BUCKETS = tl.constexpr(10), tl.constexpr(1024)
WEIGHT_LIMBS, _LIMB_BITS = tl.constexpr(3), tl.constexpr(14)
MOST_WEIGHED = 2**18  # numbers of one member, whose limbs then add up in 32 bits

# A table, in uint32s:  | 1024 buckets | a count that nobody reads | the sums of each 32 buckets | what a round found |
_SUMS, _FOUND = tl.constexpr(BUCKETS + 4), tl.constexpr(BUCKETS + 36)
TABLE_BYTES = tl.constexpr(4 * (BUCKETS + 40))


class Search(NamedTuple):
    """The wanted number is among the 2**`bits` from `high` down, of which the cluster holds at most `size`.

    It has this `rank` there, from 1. With weights, their running sum reaches `rank` at it.
    """

    high: tl.tensor
    bits: tl.tensor
    rank: tl.tensor
    size: tl.tensor


@triton.jit
def search_from(high: tl.tensor, bits: tl.tensor, rank: tl.tensor) -> Search:
    return Search(high, tl.cast(bits, tl.int32), rank, tl.full((), 2**31 - 1, tl.int32))


@triton.jit
def lowest_in(search: Search) -> tl.tensor:
    below_high = (tl.full((), 1, search.high.dtype) << search.bits.to(search.high.dtype)) - 1
    return search.high - tl.minimum(search.high, below_high)


@triton.jit
def holds_more_than(most: tl.tensor, searches: tl.tuple) -> tl.tensor:
    """Whether the range of the first or the last search has more than so many numbers, and can be narrowed."""
    first, last = searches[0], searches[len(searches) - 1]
    return ((first.size > most) & (first.bits > 0)) | ((last.size > most) & (last.bits > 0))


@triton.jit
def clear_tables(tables: tl.tensor, COUNT: tl.constexpr) -> None:
    for at in tl.static_range(COUNT):
        smem_clear(tables + at * TABLE_BYTES, BUCKETS)
    tl.debug_barrier()


@triton.jit
def _shift_of(search: Search) -> tl.tensor:
    return tl.maximum(search.bits - BITS, 0)


@triton.jit
def count_into(tables: tl.tensor, numbers: tl.tensor, searches: tl.tuple, weights: tl.tensor = None) -> None:
    """Each search has a table. With `weights` there is one search, and the tables of their limbs follow its own."""
    for at in tl.static_range(len(searches)):
        distances = (searches[at].high - numbers) >> _shift_of(searches[at]).to(numbers.dtype)
        buckets = tl.minimum(distances, BUCKETS).to(tl.int32)
        smem_increment(tables + at * TABLE_BYTES, buckets)
        for limb in tl.static_range(0 if weights is None else WEIGHT_LIMBS):
            part = (weights >> limb * _LIMB_BITS).to(tl.uint32) & (2**_LIMB_BITS - 1)
            smem_add(tables + (1 + limb) * TABLE_BYTES, buckets, part, buckets < BUCKETS)


@triton.jit
def _totals_at(table: tl.tensor, index: tl.tensor, LIMBS: tl.constexpr, CLUSTER: tl.constexpr) -> tl.tuple:
    """Returns the counts of all members, and what the ranks go by: those again, or the weights."""
    counts, weights = tl.zeros(index.shape, tl.uint32), tl.zeros(index.shape, tl.uint64)
    for member in tl.static_range(CLUSTER):
        counts += cluster_load(table, index, member, CLUSTER)
        for limb in tl.static_range(LIMBS):
            part = cluster_load(table + (1 + limb) * TABLE_BYTES, index, member, CLUSTER)
            weights += part.to(tl.uint64) << limb * _LIMB_BITS
    return counts, weights if LIMBS else counts


@triton.jit
def _among_buckets(totals: tl.tuple, goal: tl.tensor) -> tl.tuple:
    """Returns the bucket that reaches the goal, what is left of that for it, and its size."""
    counts, weights = totals
    is_short = tl.cumsum(weights) < goal
    found, rest = tl.sum(is_short.to(tl.int32)), goal - tl.sum(tl.where(is_short, weights, 0))
    return found, rest, tl.sum(tl.where(tl.arange(0, BUCKETS) == found, counts, 0))


@triton.jit
def _among_lanes(totals: tl.tuple, goal: tl.tensor) -> tl.tuple:
    """Is `_among_buckets` for 32, of which each lane has one."""
    counts, weights = totals
    running = running_sum_of_lanes(weights)
    found = count_lanes(running < goal)
    return found, goal - from_lane(running - weights, found), from_lane(counts, found)


@triton.jit
def _by_warps(tables: tl.tensor, goals: tl.tuple, LIMBS: tl.constexpr, CLUSTER: tl.constexpr) -> tl.tuple:
    """One warp takes each search: first among the sums of 32 buckets, and then among those buckets.

    So a member reads only 64 words of each other's table, and its other warps leave their turns to other programs.
    """
    WARPS: tl.constexpr = threads() // 32
    warp, lane = warp_and_lane()
    for at in tl.static_range(len(goals) + LIMBS):
        if warp == at % WARPS:
            table = tables + at * TABLE_BYTES
            smem_store(table, _SUMS + lane, smem_sum_of_32(table + 128 * lane, lane))
    if CLUSTER > 1 or LIMBS:
        cluster_barrier(CLUSTER)
    slot = tl.full((), _FOUND // 2, tl.int32)
    for at in tl.static_range(len(goals)):
        if warp == at % WARPS:
            own = tables + at * TABLE_BYTES
            coarse, rest, _ = _among_lanes(_totals_at(own, _SUMS + lane, LIMBS, CLUSTER), goals[at])
            fine, rest, size = _among_lanes(_totals_at(own, 32 * coarse + lane, LIMBS, CLUSTER), rest)
            smem_store(own, slot, (size.to(tl.uint64) << 32) | (32 * coarse + fine).to(tl.uint32), lane == 0)
            smem_store(own, slot + 1, rest.to(tl.uint64), lane == 0)
    cluster_barrier(CLUSTER)
    found: tl.tuple = ()
    for at in tl.static_range(len(goals)):
        both = smem_load(tables + at * TABLE_BYTES, slot, tl.uint64)
        found += ((both.to(tl.int32), smem_load(tables + at * TABLE_BYTES, slot + 1, tl.uint64), both >> 32),)
    return found


@triton.jit
def _in_bucket(search: Search, found: tl.tuple) -> Search:
    bucket, rest, size = found
    high = search.high - (bucket.to(search.high.dtype) << _shift_of(search).to(search.high.dtype))
    return Search(high, _shift_of(search), rest.to(search.rank.dtype), tl.where(bucket < BUCKETS, size.to(tl.int32), 0))


@triton.jit
def narrowed(tables: tl.tensor, searches: tl.tuple, CLUSTER: tl.constexpr, LIMBS: tl.constexpr = 0) -> tl.tuple:
    """Ends a round, after which the tables may be cleared. A search whose range had too little gets the size 0."""
    tl.debug_barrier()
    goals = [each.rank.to(tl.uint64 if LIMBS else tl.uint32) for each in searches]
    if is_hopper_or_later() and not tables.dtype.is_ptr():
        found = _by_warps(tables, goals, LIMBS, CLUSTER)
    else:
        found = ()
        for at in tl.static_range(len(searches)):
            totals = _totals_at(tables + at * TABLE_BYTES, tl.arange(0, BUCKETS), LIMBS, CLUSTER)
            found += (_among_buckets(totals, goals[at]),)
        cluster_barrier(CLUSTER)
    if len(searches) == 1:  # in a tuple that is built up, Triton would lose the names of their fields
        return (_in_bucket(searches[0], found[0]),)
    else:
        return _in_bucket(searches[0], found[0]), _in_bucket(searches[1], found[1])
