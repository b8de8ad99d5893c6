"""Listing each row's candidates with the whole GPU, in three launches: guess a threshold, mark what passes, list it.

A row is cut into segments of `WORDS` words, and `BAND` segments make a band. A segment's candidates follow those of the
earlier bands and of the earlier segments in its own, so a program adds up few counts however long the row is.
"""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.rows import aligned_start, readable_length, row_and_part, row_offset
from triton_ops.kernels.topk.order import as_key
from triton_ops.kernels.topk.threshold import guess_threshold, load_group, mark
from triton_ops.kernels.topk.words import count_bits, list_bits, tally

BAND = tl.constexpr(256)  # and so many bands are the most that a row has


@triton.jit
def threshold_kernel(
    input_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    cuts_ptr: tl.tensor,
    band_counts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    k: tl.tensor,
    capacity: tl.tensor,
    bands: tl.tensor,
    ORDER: tl.constexpr,
    SAMPLE: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    await_previous_launch()
    row = tl.program_id(0)
    length = readable_length(src, lengths_ptr, lengths, row)
    threshold, cut = guess_threshold(input_ptr + row_offset(src, row), length, k, capacity, ORDER, SAMPLE, RUN)
    tl.store(thresholds_ptr + row, threshold)
    tl.store(cuts_ptr + row, cut)
    tl.store(band_counts_ptr + row * bands + tl.arange(0, BAND), 0, tl.arange(0, BAND) < bands)


@triton.jit
def mark_kernel(
    input_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    cuts_ptr: tl.tensor,
    words_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    band_counts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    segments: tl.tensor,
    groups: tl.tensor,
    ORDER: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Stores the words of a segment of `groups`, and how many of its elements pass.

    It reads the input while the threshold is still being chosen, which is safe as `threshold_kernel` never overlaps.
    The input leaves the cache first, so that the words stay there.
    """
    row, segment = row_and_part(segments)
    origin, skew = aligned_start(input_ptr + row_offset(src, row), src)
    end = readable_length(src, lengths_ptr, lengths, row) + skew
    words_ptr += tl.program_id(0).to(tl.int64) * groups * (GROUP // 32)
    counts, group = tl.zeros((GROUP // 32,), tl.int32), 0
    while group < groups:
        start = (segment * groups + group) * GROUP
        x = load_group(origin, src, start, skew, end, lengths_ptr is not None, ORDER, GROUP, EVICT_FIRST=True)
        await_previous_launch()
        words = mark(x, start, skew, end, as_key(tl.load(thresholds_ptr + row)), tl.load(cuts_ptr + row) + skew, ORDER)
        tl.store(words_ptr + group * (GROUP // 32) + tl.arange(0, GROUP // 32), words)
        counts, group = counts + count_bits(words), group + 1
    count = tl.sum(counts)
    tl.store(counts_ptr + tl.program_id(0), count)
    tl.atomic_add(band_counts_ptr + row * tl.cdiv(segments, BAND) + segment // BAND, count, count > 0, sem="relaxed")


@triton.jit
def list_kernel(
    input_ptr: tl.tensor,
    words_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    band_counts_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    src: Rows,
    k: tl.tensor,
    capacity: tl.tensor,
    segments: tl.tensor,
    WORDS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Lists a segment's candidates. A row with too few or too many gets no list, and a total of 0."""
    bands, others = tl.cdiv(segments, BAND), tl.arange(0, BAND)
    row, part = row_and_part(bands * tl.minimum(segments, BAND))
    # A sorted row has all its candidates in a few neighbouring segments, which should not share a multiprocessor.
    band, place_in_band = part % bands, part // bands
    segment = band * BAND + place_in_band
    await_previous_launch()  # only now, so that the divisions above run while it waits
    if segment < segments:
        words = tl.load(words_ptr + (row * segments + segment).to(tl.int64) * WORDS + tl.arange(0, WORDS))
        counts = tl.load(counts_ptr + row * segments + band * BAND + others, others < place_in_band, other=0)
        band_counts = tl.load(band_counts_ptr + row * bands + others, others < bands, other=0)
        own = tl.load(counts_ptr + row * segments + segment)
        total, before = tl.sum(band_counts), tl.sum(counts + tl.where(others < band, band_counts, 0))
        is_usable = (k <= total) & (total <= capacity)
        tl.store(totals_ptr + row, tl.where(is_usable, total, 0), segment == 0)
        if is_usable & (own > 0):
            row_start, first = input_ptr + row_offset(src, row), row.to(tl.int64) * capacity + before
            first_column = segment * (WORDS * 32) - aligned_start(row_start, src)[1]
            list_bits(words, tally(words), first_column, columns_ptr + first, tl.uint32, 32)
            done = 0
            while done < own:
                place = done + tl.arange(0, STEP)
                columns = tl.load(columns_ptr + first + place, place < own)
                tl.store(candidates_ptr + first + place, tl.load(row_start + columns, place < own), place < own)
                done += STEP
