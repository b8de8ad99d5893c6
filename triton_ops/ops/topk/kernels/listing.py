"""Listing each row's candidates with the whole GPU, in three launches: guess a threshold, mark what passes, list it.

A row is cut into segments of `BITMASKS` bitmasks, and `SUPERBLOCK` segments make a superblock. A segment's candidates
follow those of the earlier superblocks and of the earlier segments in its own, so a program adds up few counts however
long the row is.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.bitmasks import count_bits, list_bits, tally
from triton_ops.device.keys import as_key
from triton_ops.device.loads import load_group
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import aligned_start, readable_length, row_and_part, row_offset
from triton_ops.ops.topk.kernels.threshold import guess_threshold, mark

SUPERBLOCK = tl.constexpr(256)  # and so many superblocks are the most that a row has


@triton.jit
def threshold_kernel(
    input_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    cuts_ptr: tl.tensor,
    superblock_counts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    k: tl.tensor,
    capacity: tl.tensor,
    superblocks: tl.tensor,
    ORDER: tl.constexpr,
    SAMPLE: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """input (rows, n) -> thresholds, cuts (rows,). It also clears superblock_counts (rows, superblocks)."""
    pdl_wait()
    row = tl.program_id(0)
    length = readable_length(src, lengths_ptr, lengths, row)
    threshold, cut = guess_threshold(input_ptr + row_offset(src, row), length, k, capacity, ORDER, SAMPLE, RUN)
    tl.store(thresholds_ptr + row, threshold)
    tl.store(cuts_ptr + row, cut)
    tl.store(
        superblock_counts_ptr + row * superblocks + tl.arange(0, SUPERBLOCK), 0, tl.arange(0, SUPERBLOCK) < superblocks
    )


@triton.jit
def mark_kernel(
    input_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    cuts_ptr: tl.tensor,
    bitmasks_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    superblock_counts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    segments: tl.tensor,
    groups: tl.tensor,
    ORDER: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """input (rows, n) -> bitmasks (rows, n / 32), counts (rows, segments), superblock_counts (rows, superblocks).

    It marks and counts what passes in a segment of `groups`. It reads the input while the threshold is still being
    chosen, which is safe as all launches before `threshold_kernel` have ended. The input leaves the cache first, so
    that the bitmasks stay there.
    """
    row, segment = row_and_part(segments)
    origin, skew = aligned_start(input_ptr + row_offset(src, row), src)
    end = readable_length(src, lengths_ptr, lengths, row) + skew
    bitmasks_ptr += tl.program_id(0).to(tl.int64) * groups * (GROUP // 32)
    counts, group = tl.zeros((GROUP // 32,), tl.int32), 0
    while group < groups:
        start = (segment * groups + group) * GROUP
        x = load_group(origin, src, start, skew, end, lengths_ptr is not None, ORDER, GROUP, EVICT_FIRST=True)
        pdl_wait()
        bitmasks = mark(
            x, start, skew, end, as_key(tl.load(thresholds_ptr + row)), tl.load(cuts_ptr + row) + skew, ORDER
        )
        tl.store(bitmasks_ptr + group * (GROUP // 32) + tl.arange(0, GROUP // 32), bitmasks)
        counts, group = counts + count_bits(bitmasks), group + 1
    count = tl.sum(counts)
    tl.store(counts_ptr + tl.program_id(0), count)
    tl.atomic_add(
        superblock_counts_ptr + row * tl.cdiv(segments, SUPERBLOCK) + segment // SUPERBLOCK,
        count,
        count > 0,
        sem="relaxed",
    )


@triton.jit
def list_kernel(
    input_ptr: tl.tensor,
    bitmasks_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    superblock_counts_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    src: Rows,
    k: tl.tensor,
    capacity: tl.tensor,
    segments: tl.tensor,
    BITMASKS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """bitmasks (rows, n / 32) and their counts -> candidates, columns (rows, capacity), totals (rows,).

    A program lists one segment. A row with too few or too many candidates gets no list, and a total of 0.
    """
    superblocks, others = tl.cdiv(segments, SUPERBLOCK), tl.arange(0, SUPERBLOCK)
    row, part = row_and_part(superblocks * tl.minimum(segments, SUPERBLOCK))
    # A sorted row has all its candidates in a few neighbouring segments, which should not share a multiprocessor.
    superblock, number = part % superblocks, part // superblocks
    segment = superblock * SUPERBLOCK + number
    pdl_wait()  # only now, so that the divisions above run while it waits
    if segment < segments:
        bitmasks = tl.load(bitmasks_ptr + (row * segments + segment).to(tl.int64) * BITMASKS + tl.arange(0, BITMASKS))
        counts = tl.load(counts_ptr + row * segments + superblock * SUPERBLOCK + others, others < number, other=0)
        superblock_counts = tl.load(superblock_counts_ptr + row * superblocks + others, others < superblocks, other=0)
        own = tl.load(counts_ptr + row * segments + segment)
        total, before = tl.sum(superblock_counts), tl.sum(counts + tl.where(others < superblock, superblock_counts, 0))
        is_usable = (k <= total) & (total <= capacity)
        tl.store(totals_ptr + row, tl.where(is_usable, total, 0), segment == 0)
        if is_usable & (own > 0):
            row_start, first = input_ptr + row_offset(src, row), row.to(tl.int64) * capacity + before
            first_column = segment * (BITMASKS * 32) - aligned_start(row_start, src)[1]
            list_bits(bitmasks, tally(bitmasks), first_column, columns_ptr + first, tl.uint32, 32)
            done = 0
            while done < own:
                position = done + tl.arange(0, STEP)
                columns = tl.load(columns_ptr + first + position, position < own)
                tl.store(
                    candidates_ptr + first + position, tl.load(row_start + columns, position < own), position < own
                )
                done += STEP
