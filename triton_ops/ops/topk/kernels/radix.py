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

from triton_ops.core.tensors import Rows
from triton_ops.device.histogram import BUCKETS
from triton_ops.device.keys import key_type, to_key
from triton_ops.device.loads import load_padded
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.radix import OWN_KEYS, TALLY_SIZE, bucket_of, count_buckets, segment_share
from triton_ops.device.reductions import running_count
from triton_ops.device.rows import Winners, at, readable_length, row_and_part, row_offset, store_winners
from triton_ops.ops.topk.kernels.finish import Source


@triton.jit
def _narrow(row_tally_ptr: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The bucket of the k-th key, and whether the search is over: it is if exactly k keys are better than a bucket."""
    above = tl.load(row_tally_ptr + tl.arange(0, BUCKETS))
    counts = tl.sum((above < k).to(tl.int32) + ((above <= k).to(tl.int32) << 16))
    short, within = counts & 0xFFFF, counts >> 16
    return tl.minimum(short, within - 1), short < within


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
    """The row or list, this program's first item, how many it takes after padding to k, and how many to read."""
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
    """input (rows, n) -> tallies (rows * segments, 257), row_tallies (rows, bytes, 256), own (rows * segments, 3).

    It narrows the range by the previous tally, and then tallies this `byte` of the keys still inside it.
    """
    pdl_wait()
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
    """input (rows, n) and the last tallies -> values, indices (rows, k), in index order.

    A program copies one segment's winners. The tallies tell how many come before them.
    """
    pdl_wait()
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


@triton.jit
def winner_positions(keys: tl.tensor, threshold: tl.tensor, ties: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """The keys above `threshold` win, and the first `ties` that equal it. Returns which, their positions, and both
    counts.

    One scan counts both kinds:  | better keys, 16 bits | ties, 16 bits |
    """
    kinds = tl.where(keys > threshold, 1 << 16, ((keys == threshold) & exists).to(tl.int32))
    before, total = running_count(kinds)
    wins = (keys > threshold) | ((kinds == 1) & ((before & 0xFFFF) < ties))
    return wins, (before >> 16) + tl.minimum(before & 0xFFFF, ties), total >> 16, tl.minimum(total & 0xFFFF, ties)


@triton.jit
def copy_winners(
    source: Source,
    src: Rows,
    count: tl.tensor,
    kth: tl.tuple,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    STEP: tl.constexpr,
    first: tl.tensor,
    written: tl.tensor,
    is_list: tl.tensor,
) -> None:
    """Copies the winners among `count` elements from the `first` to the positions from `written` on.

    `kth` is the threshold and the ties that win. The source's length counts from the `first`, and its columns are used
    only if it `is_list`.
    """
    threshold, ties = kth
    origin, done, written = at(source.start, src, first), 0, written + tl.zeros_like(ties)
    while done < count:
        items = tl.max_contiguous(done + tl.arange(0, STEP), 1)  # one item a thread, so that the stores coalesce
        x = load_padded(origin, src, items, items < source.length, ORDER)
        columns = first + items
        if source.columns_ptr is not None:
            listed = tl.load(source.columns_ptr + columns, is_list & (items < source.length))
            columns = tl.where(is_list, listed, columns)
        wins, position, better, tied = winner_positions(to_key(x, ORDER), threshold, ties, items < count)
        store_winners(winners, dst, written + position, x, columns, wins)
        written, ties, done = written + better + tied, ties - tied, done + STEP
