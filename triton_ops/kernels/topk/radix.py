"""Radix: find the k-th best key a byte a launch, then copy out what passes it. It takes any n and any k.

A row is cut into segments, one a program. Programs meet only between launches: each adds a tally of its segment to the
row's, and in the next launch each reads the row's and reaches the same verdict. The 256 buckets divide the range of
keys still in question, best first.

    tally[b]    the keys that are better than all of bucket b

Each program keeps three keys for itself: the `top` of that range, and the lowest and the highest of its own keys in it.
Where those two share a byte, as small integers do, it tallies that byte without reading.

With `totals_ptr`, a row that has a list of candidates (see `threshold.py`) is read from there, and any other in full.
With `ranks_ptr`, each row has a k of its own, and the k-th key itself is wanted, so the search never ends early.
"""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.histogram import BUCKETS, histogram
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.rows import at, readable_length, row_and_part, row_offset
from triton_ops.kernels.topk.collect import Source, Winners, copy_winners
from triton_ops.kernels.topk.loading import load_padded
from triton_ops.kernels.topk.order import key_type, to_key

TALLY_SIZE = tl.constexpr(BUCKETS + 1)  # a segment's own tally goes on past the last bucket
OWN_KEYS = tl.constexpr(3)
GRAIN = tl.constexpr(2048)  # segments are multiples of this


@triton.jit
def _narrow(row_tally_ptr: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The bucket of the k-th key, and whether the search is over: it is if exactly k keys are better than a bucket."""
    above = tl.load(row_tally_ptr + tl.arange(0, BUCKETS))
    counts = tl.sum((above < k).to(tl.int32) + ((above <= k).to(tl.int32) << 16))
    short, within = counts & 0xFFFF, counts >> 16
    return tl.minimum(short, within - 1), short < within


@triton.jit
def bucket_of(row_tally_ptr: tl.tensor, rank: tl.tensor) -> tl.tensor:
    return tl.sum((tl.load(row_tally_ptr + tl.arange(0, BUCKETS)) < rank).to(tl.int32)) - 1


@triton.jit
def segment_share(length: tl.tensor, segments: tl.tensor) -> tl.tensor:
    return (((length - 1) // segments // GRAIN).to(tl.int64) + 1) * GRAIN


@triton.jit
def _segment(
    input_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    k: tl.tensor,
    capacity: tl.tensor,
    segments: tl.tensor,
) -> tl.tuple:
    """The row or list, this program's first slot, how many it takes after padding to k, and how many to read."""
    row, segment = row_and_part(segments)
    row_start, length = input_ptr + row_offset(src, row), readable_length(src, lengths_ptr, lengths, row)
    if totals_ptr is not None:
        total = tl.load(totals_ptr + row)
        if total > 0:
            row_start, length = candidates_ptr + row.to(tl.int64) * capacity, total
    padded = length if lengths_ptr is None else tl.maximum(length, k)
    share = segment_share(padded, segments)
    start = segment * share
    taken, readable = tl.minimum(padded - start, share), tl.minimum(length - start, share)
    return row_start, start, tl.maximum(taken, 0).to(tl.int32), tl.maximum(readable, 0).to(tl.int32)


@triton.jit
def count_buckets(
    origin: tl.tensor,
    src: Rows,
    length: tl.tensor,
    readable: tl.tensor,
    top: tl.tensor,
    shift: tl.tensor,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
    nan_ptr: tl.tensor = None,
    remaining: tl.tensor = 0,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The segment's keys in each bucket, and two keys that enclose them.

    At `nan_ptr` it notes the elements from the first key 0 to the row's end, of which so many are `remaining` here.
    """
    ENCLOSES: tl.constexpr = top.dtype == tl.uint64  # narrower keys have few bytes to skip
    counts, shallowest, deepest, done = tl.zeros((BUCKETS,), tl.int32), top, tl.zeros_like(top), 0
    first_nan = length
    while done < length:
        columns = done + tl.arange(0, BLOCK)
        keys = to_key(load_padded(origin, src, columns, columns < readable, ORDER), ORDER)
        if nan_ptr is not None:
            if tl.min(keys) == 0:
                first_nan = tl.minimum(first_nan, tl.min(tl.where(keys == 0, columns, length)))
        depth = top - keys  # keys above `top` wrap around to a depth beyond the buckets
        buckets = tl.where(columns < length, tl.minimum(depth >> shift, BUCKETS).to(tl.int32), BUCKETS)
        counts += histogram(buckets)
        if ENCLOSES:
            shallowest = tl.minimum(shallowest, tl.min(depth))
            deepest = tl.maximum(deepest, tl.max(tl.where(buckets < BUCKETS, depth, 0)))
        done += BLOCK
    if nan_ptr is not None:
        tl.atomic_max(nan_ptr, (remaining - first_nan).to(nan_ptr.dtype.element_ty), first_nan < length, sem="relaxed")
    if ENCLOSES:
        return counts, top - deepest, top - shallowest
    else:
        return counts, top ^ 0xFFFFFFFF, top


@triton.jit
def clear_kernel(counters_ptr: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr) -> None:
    await_previous_launch()
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(counters_ptr + place, 0, place < total)


@triton.jit
def radix_count_kernel(
    input_ptr: tl.tensor,
    own_ptr: tl.tensor,
    tallies_ptr: tl.tensor,
    row_tallies_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    nans_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    k: tl.tensor,
    capacity: tl.tensor,
    segments: tl.tensor,
    byte: tl.tensor,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Narrows the range by the previous tally, then tallies this `byte` of the keys still inside it."""
    await_previous_launch()
    BYTES: tl.constexpr = input_ptr.dtype.element_ty.primitive_bitwidth // 8
    program, row = tl.program_id(0).to(tl.int64), row_and_part(segments)[0]
    row_start, start, length, readable = _segment(
        input_ptr, candidates_ptr, totals_ptr, lengths_ptr, src, lengths, k, capacity, segments
    )
    if totals_ptr is not None and length == 0:  # a list needs few of the segments
        return
    own_ptr += program * OWN_KEYS
    tallies_ptr += program * TALLY_SIZE
    row_tallies_ptr += (row.to(tl.int64) * BYTES + byte) * BUCKETS
    top = tl.full((), 256**BYTES - 1, key_type(input_ptr.dtype.element_ty))
    shift, lowest, highest, better, undecided = (8 * byte).to(top.dtype), tl.zeros_like(top), top, 0, length
    if byte + 1 < BYTES:
        top, lowest, highest = tl.load(own_ptr), tl.load(own_ptr + 1), tl.load(own_ptr + 2)
        if ranks_ptr is None:
            bucket, is_over = _narrow(row_tallies_ptr + BUCKETS, k)
        else:
            bucket, is_over = bucket_of(row_tallies_ptr + BUCKETS, tl.load(ranks_ptr + row)), False
        top -= bucket.to(top.dtype) << (shift + 8)
        better = tl.load(tallies_ptr + bucket)
        undecided = tl.where(is_over, 0, tl.load(tallies_ptr + bucket + 1) - better)

    buckets = tl.arange(0, BUCKETS)
    counts = tl.where(buckets == (((top - highest) >> shift) & 255).to(tl.int32), undecided, 0)
    if (undecided > 0) & ((lowest ^ highest) >> shift != 0):
        origin, nan_ptr = at(row_start, src, start), None if nans_ptr is None else nans_ptr + row
        counts, lowest, highest = count_buckets(
            origin, src, length, readable, top, shift, ORDER, BLOCK, nan_ptr, src.length - start
        )

    reached = better + tl.cumsum(counts)
    tl.atomic_add(row_tallies_ptr + buckets, reached - counts, reached > counts, sem="relaxed")
    tl.debug_barrier()  # every thread has read what is now replaced
    tl.store(tallies_ptr, better)
    tl.store(tallies_ptr + 1 + buckets, reached)
    tl.store(own_ptr, top)
    tl.store(own_ptr + 1, lowest)
    tl.store(own_ptr + 2, highest)


@triton.jit
def radix_collect_kernel(
    input_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    own_ptr: tl.tensor,
    tallies_ptr: tl.tensor,
    row_tallies_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    dst: Rows,
    capacity: tl.tensor,
    segments: tl.tensor,
    ORDER: tl.constexpr,
    SEGMENTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Copies a segment's winners to their places, in index order. The tallies tell how many come before them."""
    await_previous_launch()
    program, k = tl.program_id(0).to(tl.int64), dst.length
    row, segment = row_and_part(segments)
    row_start, start, length, readable = _segment(
        input_ptr, candidates_ptr, totals_ptr, lengths_ptr, src, lengths, k, capacity, segments
    )
    if length == 0:
        return
    row_tallies_ptr += row.to(tl.int64) * (input_ptr.dtype.element_ty.primitive_bitwidth // 8 * BUCKETS)
    top = tl.load(own_ptr + program * OWN_KEYS)
    bucket, _ = _narrow(row_tallies_ptr, k)
    threshold, all_ties = top - bucket.to(top.dtype), k - tl.load(row_tallies_ptr + bucket)

    earlier = tl.arange(0, SEGMENTS) < segment
    tallies_ptr += (program - segment + tl.arange(0, SEGMENTS)) * TALLY_SIZE + bucket
    better, reached = tl.load(tallies_ptr, earlier, other=0), tl.load(tallies_ptr + 1, earlier, other=0)
    ties_taken = tl.minimum(tl.sum((reached - better).to(all_ties.dtype)), all_ties)
    written = tl.sum(better.to(all_ties.dtype)) + ties_taken
    ties = tl.minimum(all_ties - ties_taken, length).to(tl.int32)

    is_list = False
    if totals_ptr is not None:
        is_list = tl.load(totals_ptr + row) > 0
        columns_ptr += row.to(tl.int64) * capacity
    source, winners = Source(row_start, readable, columns_ptr), Winners(values_ptr, indices_ptr, row)
    copy_winners(
        source, src, length, (threshold, ties), winners, dst, ORDER, STEP, first=start, written=written, is_list=is_list
    )
