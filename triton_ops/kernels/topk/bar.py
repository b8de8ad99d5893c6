"""The bar: a guess, from a sample, at an element that somewhat more than k of a row reach. Those are the candidates.

A bar is a key and a `cut`. An element passes if its key is better, or equal and its column is before the cut.
So ties pass in index order, and the candidates are always the best so many of the row: if there are at
least k, they hold the answer. The bar (0, length) lets everything pass.

Candidates are listed in index order, as values and columns, in scratch memory that has room for `capacity` a row.
"""

import triton
import triton.language as tl

from triton_ops.kernels.hints import await_previous_launch, prefetch, ready_next_launch
from triton_ops.kernels.rows import aligned_start, readable_length, row_and_part, row_offset
from triton_ops.kernels.topk.loading import load_between
from triton_ops.kernels.topk.order import as_key, key_type, to_key
from triton_ops.kernels.topk.search import just_below, lane_maxima, search
from triton_ops.kernels.topk.words import count_bits, list_bits, low_bits, pop_bit, words_above, words_reaching
from triton_ops.runtime.rows import Rows

MAX_SEGMENTS = tl.constexpr(1024)
# Standard deviations by which the bar errs on the low side. One row in 50,000 then has fewer than k candidates.
MARGIN = tl.constexpr(4)


@triton.jit
def _sampled_columns(length: tl.tensor, SAMPLE: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """A run of neighbours from each equal part of the row. A hash places it, so that no period in the data can hide."""
    part, lane = tl.arange(0, SAMPLE) // RUN, tl.arange(0, SAMPLE) % RUN
    scrambled = part.to(tl.uint32) * 0x9E3779B1
    fraction = ((scrambled ^ (scrambled >> 15)) * 0x85EBCA6B) >> 16
    run = ((part.to(tl.int64) << 16) + fraction) * (length // RUN) // (SAMPLE // RUN << 16)
    return run.to(tl.int32) * RUN + lane


@triton.jit
def guess_bar(
    row_start: tl.tensor,
    length: tl.tensor,
    k: tl.tensor,
    capacity: tl.tensor,
    ORDER: tl.constexpr,
    SAMPLE: tl.constexpr,
    RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sampled element whose rank is that of the k-th best, scaled down and with a margin."""
    bar, cut = tl.zeros((), key_type(row_start.dtype.element_ty)), length
    expected = k.to(tl.float32) * SAMPLE / tl.maximum(length, k)
    # In a sorted row, a whole run passes or fails.
    rank = (expected + tl.maximum(MARGIN * (tl.sqrt(expected) + 1), RUN + 1)).to(tl.int32)
    if (length > capacity) & (length >= RUN) & (rank < SAMPLE):
        columns = _sampled_columns(length, SAMPLE, RUN)
        x = tl.load(row_start + columns)
        _, low, high = lane_maxima(x, rank, ORDER, SAMPLE // 16, 1)
        low = tl.where(rank <= SAMPLE // 16, low, bar)
        bar, above = search(x, low, high, just_below(low, high, x.dtype), SAMPLE // 2, rank, rank + rank // 16, ORDER)
        cut = 0
        if above < rank:
            ties = tl.cumsum((to_key(x, ORDER) == bar).to(tl.int32))
            cut = tl.min(tl.where(ties >= rank - above, columns + 1, length))
    return bar, cut


@triton.jit
def mark(
    origin: tl.tensor,
    src: Rows,
    start: tl.tensor,
    skew: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    bar: tl.tensor,
    cut: tl.tensor,
    HAS_LENGTHS: tl.constexpr,
    ORDER: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """The words of what passes among `GROUP` elements from `start`. Positions count from the row's `aligned_start`."""
    origin += tl.multiple_of(start, 32)
    slots, word_start = tl.arange(0, GROUP), tl.arange(0, GROUP // 32) * 32
    if (start >= skew) & (start + GROUP <= end):
        x = tl.load(origin + slots, eviction_policy="evict_first" if ORDER.lab & 4 else "")
    else:
        x = load_between(
            origin, src, slots, True, tl.where(start == 0, skew, 0), tl.minimum(end - start, GROUP), HAS_LENGTHS, ORDER
        )
    ties_end = cut + skew - start
    if ties_end > 0:
        words = words_reaching(x, bar, ORDER)
        if ties_end < GROUP:
            words = (words & low_bits(ties_end - word_start)) | words_above(x, bar, ORDER)
    else:
        words = words_above(x, bar, ORDER)
    return words & low_bits(end - start - word_start) & (low_bits(begin - start - word_start) ^ 0xFFFFFFFF)


@triton.jit
def append(
    words: tl.tensor,
    first_column: tl.tensor,
    row_start: tl.tensor,
    candidates_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    ORDER: tl.constexpr,
) -> tl.tensor:
    """Adds the marked elements to a list of `count`, as far as they fit. Returns the count as if all did."""
    counts = count_bits(words)
    place, rounds = count + tl.cumsum(counts) - counts, tl.max(counts)
    while rounds > 0:
        slot, rest = pop_bit(words)
        column, fits = first_column + slot, (words != 0) & (place < capacity)
        tl.store(columns_ptr + place, column, fits, eviction_policy="evict_last" if ORDER.lab & 32 else "")
        tl.store(
            candidates_ptr + place,
            tl.load(row_start + column, fits),
            fits,
            eviction_policy="evict_last" if ORDER.lab & 32 else "",
        )
        words, place, rounds = rest, place + 1, rounds - 1
    return count + tl.sum(counts)


@triton.jit
def fetch(
    row_start: tl.tensor,
    candidates_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """Fills in the values behind the columns just listed."""
    tl.debug_barrier()
    while begin < end:
        place = begin + tl.arange(0, STEP)
        columns = tl.load(columns_ptr + place, place < end)
        tl.store(candidates_ptr + place, tl.load(row_start + columns, place < end), place < end)
        begin += STEP


@triton.jit
def bar_kernel(
    input_ptr: tl.tensor,
    bars_ptr: tl.tensor,
    cuts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    k: tl.tensor,
    capacity: tl.tensor,
    ORDER: tl.constexpr,
    SAMPLE: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    if not ORDER.lab & 2:
        ready_next_launch()
    await_previous_launch(ORDER)
    row = tl.program_id(0)
    length = readable_length(src, lengths_ptr, lengths, row)
    bar, cut = guess_bar(input_ptr + row_offset(src, row), length, k, capacity, ORDER, SAMPLE, RUN)
    tl.store(bars_ptr + row, bar)
    tl.store(cuts_ptr + row, cut)


@triton.jit
def mark_kernel(
    input_ptr: tl.tensor,
    bars_ptr: tl.tensor,
    cuts_ptr: tl.tensor,
    words_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    segments: tl.tensor,
    groups: tl.tensor,
    ORDER: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Stores the words of a segment of `groups`, and how many of its elements pass."""
    row, segment = row_and_part(segments)
    origin, skew = aligned_start(input_ptr + row_offset(src, row), src)
    start = segment * groups * GROUP
    if lengths_ptr is None and not ORDER.lab & 8:
        prefetch(origin + skew, start, src.length, GROUP)  # while the bar is being chosen
    await_previous_launch(ORDER)
    end = readable_length(src, lengths_ptr, lengths, row) + skew
    bar, cut = as_key(tl.load(bars_ptr + row)), tl.load(cuts_ptr + row)
    words_ptr += tl.program_id(0).to(tl.int64) * groups * (GROUP // 32)
    counts, group = tl.zeros((GROUP // 32,), tl.int32), 0
    while group < groups:
        words = tl.zeros(counts.shape, tl.uint32)
        if start < end:
            words = mark(origin, src, start, skew, skew, end, bar, cut, lengths_ptr is not None, ORDER, GROUP)
        tl.store(words_ptr + group * (GROUP // 32) + tl.arange(0, GROUP // 32), words)
        counts, start, group = counts + count_bits(words), start + GROUP, group + 1
    tl.store(counts_ptr + tl.program_id(0), tl.sum(counts))


@triton.jit
def list_kernel(
    input_ptr: tl.tensor,
    words_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    src: Rows,
    k: tl.tensor,
    capacity: tl.tensor,
    segments: tl.tensor,
    segment_words: tl.tensor,
    ORDER: tl.constexpr,
    WORDS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Lists a segment's candidates after those of the earlier ones. A row with too few or too many gets a total of 0."""
    await_previous_launch(ORDER)
    row, segment = row_and_part(segments)
    row_start, others = input_ptr + row_offset(src, row), tl.arange(0, MAX_SEGMENTS)
    words_ptr += tl.program_id(0).to(tl.int64) * segment_words
    words = tl.load(words_ptr + tl.arange(0, WORDS), tl.arange(0, WORDS) < segment_words, other=0)
    counts = tl.load(counts_ptr + row * segments + others, others < segments, other=0)
    own = tl.load(counts_ptr + tl.program_id(0))
    total, begin = tl.sum(counts), tl.sum(tl.where(others < segment, counts, 0))
    is_usable = (k <= total) & (total <= capacity)
    tl.store(totals_ptr + row, tl.where(is_usable, total, 0), segment == 0)
    if is_usable & (own > 0):
        candidates_ptr += row.to(tl.int64) * capacity
        columns_ptr += row.to(tl.int64) * capacity
        first_column, count, done = segment * segment_words * 32 - aligned_start(row_start, src)[1], begin, 0
        while done < segment_words:
            list_bits(words, first_column + done * 32, columns_ptr + count, None)
            done += WORDS
            if done < segment_words:
                count += tl.sum(count_bits(words))
                places = done + tl.arange(0, WORDS)
                words = tl.load(words_ptr + places, places < segment_words, other=0)
        fetch(row_start, candidates_ptr, columns_ptr, begin, begin + own, STEP)
