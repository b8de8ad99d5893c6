"""Radix: find the k-th best key four bits a launch, then copy out what passes it. It takes any n and any k.

A row is cut into segments, one a program. Programs meet only between launches, with no atomics and no waiting:
each stores a tally of its segment, and in the next launch each adds up the row's tallies and reaches the same verdict.

    tally[0, d]   the segment's keys that are better than all of bucket d
    tally[1, d]   the segment's keys in bucket d

The 16 buckets divide the range still in question. Each program keeps the `top` key of that range for itself.
"""

import triton
import triton.language as tl

from triton_ops.kernels.rows import at, readable_length, row_and_part, row_offset, widened
from triton_ops.kernels.topk.finish import store_winners
from triton_ops.kernels.topk.loading import load_padded
from triton_ops.kernels.topk.order import as_key, to_key, unsigned_type
from triton_ops.runtime.rows import Rows

DIGIT_BITS = 4
TALLY_SIZE = tl.constexpr(32)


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
    src: Rows,
    lengths_ptr: tl.tensor,
    lengths: Rows,
    k: tl.tensor,
    segments: tl.tensor,
    blocks: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's first column, how many it takes from a row that is padded to k, and how many of those to read."""
    row, segment = row_and_part(segments)
    start = segment.to(tl.int64) * blocks * BLOCK
    readable = tl.minimum(readable_length(src, lengths_ptr, lengths, row) - start, blocks * BLOCK)
    length = readable
    if lengths_ptr is not None:
        readable = tl.maximum(readable, 0)
        length = tl.maximum(readable, tl.minimum(k - start, blocks * BLOCK))
    return start, length.to(tl.int32), readable.to(tl.int32)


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
def radix_count_kernel(
    input_ptr: tl.tensor,
    tops_ptr: tl.tensor,
    previous_ptr: tl.tensor,
    tallies_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    k: tl.tensor,
    segments: tl.tensor,
    blocks: tl.tensor,
    shift: tl.tensor,
    ORDER: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Narrows the range by the previous tallies, then tallies the digit at `shift` of the keys still inside it."""
    KEY_BITS: tl.constexpr = input_ptr.dtype.element_ty.primitive_bitwidth
    program = tl.program_id(0).to(tl.int64)
    row, segment = row_and_part(segments)
    start, length, readable = _segment(src, lengths_ptr, lengths, k, segments, blocks, BLOCK)
    origin = at(input_ptr + row_offset(src, row), src, start)
    top = tl.full((), (1 << KEY_BITS) - 1, unsigned_type(max(KEY_BITS, 32)))
    better = tl.zeros((), tl.int32)
    undecided = length > 0
    if shift + 4 < KEY_BITS:
        top = tl.load(tops_ptr + program).to(top.dtype)
        digit, top, above = _narrow(
            previous_ptr + (program - segment) * TALLY_SIZE, top, shift + 4, src, k, segments, SEGMENTS
        )
        better = tl.load(previous_ptr + program * TALLY_SIZE + digit)
        undecided = (above < k) & (tl.load(previous_ptr + program * TALLY_SIZE + 16 + digit) > 0)

    counts = tl.zeros((16, BLOCK // (8 * RUN)), tl.int32)
    done = 0
    while undecided & (done < length):
        columns = done + tl.arange(0, 8)[:, None] * (BLOCK // 8) + tl.arange(0, BLOCK // 8)[None, :]
        keys = to_key(load_padded(origin, src, columns, columns < readable, ORDER), ORDER)
        # Keys above `top` wrap around to a depth of 16 or more.
        depth = (top - keys) >> shift.to(top.dtype)
        counts += _count_digits(15 - (depth & 15), (depth < 16) & (columns < length), RUN)
        done += BLOCK

    inside = tl.sum(counts, 1)
    tally_ptr = tallies_ptr + program * TALLY_SIZE + tl.arange(0, 16)
    tl.store(tally_ptr, better + tl.sum(inside) - tl.cumsum(inside))
    tl.store(tally_ptr + 16, inside)
    tl.debug_barrier()  # every thread has read the old top
    tl.store(tops_ptr + program, top)


@triton.jit
def radix_collect_kernel(
    input_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    tops_ptr: tl.tensor,
    tallies_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    dst: Rows,
    segments: tl.tensor,
    blocks: tl.tensor,
    ORDER: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Copies a segment's winners to their places, in index order. The tallies tell how many come before them."""
    program = tl.program_id(0).to(tl.int64)
    row, segment = row_and_part(segments)
    start, length, readable = _segment(src, lengths_ptr, lengths, dst.length, segments, blocks, BLOCK)
    origin = at(input_ptr + row_offset(src, row), src, start)
    tallies_ptr += (program - segment) * TALLY_SIZE
    top = as_key(tl.load(tops_ptr + program))
    digit, threshold, above = _narrow(tallies_ptr, top, tl.zeros((), tl.int32), src, dst.length, segments, SEGMENTS)

    earlier = tl.arange(0, SEGMENTS) < segment
    tally_ptr = tallies_ptr + tl.arange(0, SEGMENTS) * TALLY_SIZE + digit
    ties_taken = tl.minimum(tl.sum(tl.load(tally_ptr + 16, earlier, other=0).to(tl.int64)), dst.length - above)
    written = tl.sum(tl.load(tally_ptr, earlier, other=0).to(tl.int64)) + ties_taken
    ties_left = tl.minimum(dst.length - above - ties_taken, length).to(tl.int32)

    done = 0
    while done < length:
        columns = done + tl.arange(0, STEP)
        x = load_padded(origin, src, columns, columns < readable, ORDER)
        keys = to_key(x, ORDER)
        # One scan counts both kinds:  | better keys, 16 bits | ties, 16 bits |
        kinds = tl.where(keys > threshold, 1 << 16, ((keys == threshold) & (columns < length)).to(tl.int32))
        before, total = tl.cumsum(kinds) - kinds, tl.sum(kinds)
        wins = (keys > threshold) | ((kinds == 1) & ((before & 0xFFFF) < ties_left))
        place = (before >> 16) + tl.minimum(before & 0xFFFF, ties_left)
        store_winners(values_ptr, indices_ptr, dst, row, written + place, x, start + columns, wins)
        ties_used = tl.minimum(total & 0xFFFF, ties_left)
        written, ties_left, done = written + (total >> 16) + ties_used, ties_left - ties_used, done + STEP
