"""Radix: find the k-th best key four bits a launch, then copy out what passes it. It takes any n and any k.

A row is cut into segments, one a program. Programs meet only between launches, with no atomics and no waiting:
each stores a tally of its segment, and in the next launch each adds up the row's tallies and reaches the same verdict.

    tally[0, d]   the segment's keys that are better than all of bucket d
    tally[1, d]   the segment's keys in bucket d

The 16 buckets divide the range still in question. Each program keeps three keys for itself: the `top` of that range, and
the lowest and the highest of its own keys in it. Where those two share a digit, it tallies that digit without reading.

With `totals_ptr`, a row that has a list of candidates (see `bar.py`) is read from there, and any other in full.
"""

import triton
import triton.language as tl

from triton_ops.kernels.hints import await_previous_launch
from triton_ops.kernels.rows import at, readable_length, row_and_part, row_offset, widened
from triton_ops.kernels.topk.collect import copy_winners
from triton_ops.kernels.topk.loading import load_padded
from triton_ops.kernels.topk.order import key_type, to_key
from triton_ops.runtime.rows import Rows

DIGIT_BITS = 4
TALLY_SIZE = tl.constexpr(32)
OWN_KEYS = tl.constexpr(3)
GRAIN = tl.constexpr(512)  # segments are multiples of this


@triton.jit
def _narrow(
    tallies_ptr: tl.tensor,
    top: tl.tensor,
    shift: tl.tensor,
    src: Rows,
    k: tl.tensor,
    segments: tl.tensor,
    SEGMENTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The bucket in which the k-th key lies, its top key, and how many of the row's keys are better than that.

    If exactly k keys are better than some bucket, the last such bucket is taken: the search is then over.
    """
    segment = tl.arange(0, SEGMENTS)[:, None]
    digits = tl.arange(0, 16)
    tallies = tl.load(tallies_ptr + segment * TALLY_SIZE + digits[None, :], segment < segments, other=0)
    above = tl.sum(widened(tallies, src.length), 0)
    digit = tl.maximum(tl.sum((above >= k).to(tl.int32)) - 1, tl.sum((above > k).to(tl.int32)))
    return digit, top - ((15 - digit).to(top.dtype) << shift.to(top.dtype)), tl.sum(tl.where(digits == digit, above, 0))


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
    """The row or list, this program's first slot, how many it takes after padding to k, and how many of those to read."""
    row, segment = row_and_part(segments)
    row_start, length = input_ptr + row_offset(src, row), readable_length(src, lengths_ptr, lengths, row)
    if totals_ptr is not None:
        total = tl.load(totals_ptr + row)
        if total > 0:
            row_start, length = candidates_ptr + row.to(tl.int64) * capacity, total
    padded = length if lengths_ptr is None else tl.maximum(length, k)
    share = (((padded - 1) // segments // GRAIN).to(tl.int64) + 1) * GRAIN
    start = segment * share
    taken, readable = tl.minimum(padded - start, share), tl.minimum(length - start, share)
    return row_start, start, tl.maximum(taken, 0).to(tl.int32), tl.maximum(readable, 0).to(tl.int32)


@triton.jit
def _count_digits(digits: tl.tensor, counted: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Counts of the 16 digits in each thread's share of an 8-row block, with all 16 counters in one or two integers."""
    nibbles = tl.sum(tl.where(counted, tl.full((), 1, tl.uint64) << (digits * 4).to(tl.uint64), 0), 0)
    nibbles = tl.reshape(nibbles, (nibbles.numel // RUN, RUN))
    even = tl.sum(nibbles & 0x0F0F0F0F0F0F0F0F, 1)
    odd = tl.sum((nibbles >> 4) & 0x0F0F0F0F0F0F0F0F, 1)
    digit = tl.arange(0, 16)[:, None]
    counters = tl.where(digit % 2 == 0, even[None, :], odd[None, :])
    return ((counters >> (digit // 2 * 8).to(tl.uint64)) & 0xFF).to(tl.int32)


@triton.jit
def _tally(
    origin: tl.tensor,
    src: Rows,
    length: tl.tensor,
    readable: tl.tensor,
    top: tl.tensor,
    shift: tl.tensor,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The segment's keys in each bucket, and two keys that enclose them."""
    # Narrow keys have few digits to skip, and no instructions to spare.
    ENCLOSES: tl.constexpr = origin.dtype.element_ty.primitive_bitwidth >= 32
    counts = tl.zeros((16, BLOCK // (8 * RUN)), tl.int32)
    deepest = tl.zeros((BLOCK // 8,), top.dtype)
    shallowest, done = deepest + top, 0
    while done < length:
        columns = done + tl.arange(0, 8)[:, None] * (BLOCK // 8) + tl.arange(0, BLOCK // 8)[None, :]
        # Keys above `top` wrap around to a depth beyond the buckets.
        depth = top - to_key(load_padded(origin, src, columns, columns < readable, ORDER), ORDER)
        bucket = depth >> shift
        is_inside = (bucket < 16) & (columns < length)
        counts += _count_digits(15 - (bucket & 15), is_inside, RUN)
        if ENCLOSES:
            shallowest = tl.minimum(shallowest, tl.min(depth, 0))
            deepest = tl.maximum(deepest, tl.max(tl.where(is_inside, depth, 0), 0))
        done += BLOCK
    if ENCLOSES:
        return tl.sum(counts, 1), top - tl.max(deepest), top - tl.min(shallowest)
    else:
        return tl.sum(counts, 1), top ^ 0xFFFFFFFF, top


@triton.jit
def radix_count_kernel(
    input_ptr: tl.tensor,
    own_ptr: tl.tensor,
    previous_ptr: tl.tensor,
    tallies_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    k: tl.tensor,
    capacity: tl.tensor,
    segments: tl.tensor,
    shift: tl.tensor,
    ORDER: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Narrows the range by the previous tallies, then tallies the digit at `shift` of the keys still inside it."""
    await_previous_launch(ORDER)
    DTYPE: tl.constexpr = input_ptr.dtype.element_ty
    program, segment = tl.program_id(0).to(tl.int64), row_and_part(segments)[1]
    row_start, start, length, readable = _segment(input_ptr, candidates_ptr, totals_ptr, lengths_ptr, src, lengths, k, capacity, segments)
    own_ptr += program * OWN_KEYS
    top = tl.full((), (1 << DTYPE.primitive_bitwidth) - 1, key_type(DTYPE))
    lowest, highest, better, undecided = tl.zeros_like(top), top, 0, length
    if shift + 4 < DTYPE.primitive_bitwidth:
        top, lowest, highest = tl.load(own_ptr), tl.load(own_ptr + 1), tl.load(own_ptr + 2)
        digit, top, above = _narrow(
            previous_ptr + (program - segment) * TALLY_SIZE, top, shift + 4, src, k, segments, SEGMENTS
        )
        better = tl.load(previous_ptr + program * TALLY_SIZE + digit)
        undecided = tl.where(above < k, tl.load(previous_ptr + program * TALLY_SIZE + 16 + digit), 0)

    digits, bits = tl.arange(0, 16), shift.to(top.dtype)
    inside = tl.where(digits == ((highest >> bits) & 15).to(tl.int32), undecided, 0)
    if (undecided > 0) & ((lowest ^ highest) >> bits != 0):
        origin = at(row_start, src, start)
        inside, lowest, highest = _tally(origin, src, length, readable, top, bits, ORDER, BLOCK, RUN)

    tally_ptr = tallies_ptr + program * TALLY_SIZE + digits
    tl.store(tally_ptr, better + tl.sum(inside) - tl.cumsum(inside))
    tl.store(tally_ptr + 16, inside)
    tl.debug_barrier()  # every thread has read the old keys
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
    await_previous_launch(ORDER)
    program, k = tl.program_id(0).to(tl.int64), dst.length
    row, segment = row_and_part(segments)
    row_start, start, length, readable = _segment(input_ptr, candidates_ptr, totals_ptr, lengths_ptr, src, lengths, k, capacity, segments)
    tallies_ptr += (program - segment) * TALLY_SIZE
    top = tl.load(own_ptr + program * OWN_KEYS)
    digit, threshold, above = _narrow(tallies_ptr, top, tl.zeros((), tl.int32), src, k, segments, SEGMENTS)

    earlier = tl.arange(0, SEGMENTS) < segment
    tally_ptr = tallies_ptr + tl.arange(0, SEGMENTS) * TALLY_SIZE + digit
    ties_taken = tl.minimum(tl.sum(tl.load(tally_ptr + 16, earlier, other=0).to(tl.int64)), k - above)
    written = tl.sum(tl.load(tally_ptr, earlier, other=0).to(tl.int64)) + ties_taken
    ties = tl.minimum(k - above - ties_taken, length).to(tl.int32)

    is_list = False
    if totals_ptr is not None:
        is_list = tl.load(totals_ptr + row) > 0
        columns_ptr += row.to(tl.int64) * capacity
    copy_winners(row_start, src, start, length, readable, columns_ptr, is_list, threshold, ties, values_ptr, indices_ptr, dst, row, written, ORDER, STEP)
