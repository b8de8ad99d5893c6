"""Sample: one program selects among a row's candidates, and makes up for a threshold that was too low or too high."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.rows import aligned_start, readable_length, row_offset
from triton_ops.kernels.topk.collect import Source, Winners, copy_winners
from triton_ops.kernels.topk.finish import finish
from triton_ops.kernels.topk.loading import load_between, load_padded
from triton_ops.kernels.topk.order import key_type, to_key
from triton_ops.kernels.topk.search import kth
from triton_ops.kernels.topk.threshold import guess_threshold, load_group, mark
from triton_ops.kernels.topk.words import count_bits, pop_bit


@triton.jit
def _append(
    words: tl.tensor, first_column: tl.tensor, row_start: tl.tensor, listed: Source, CAPACITY: tl.constexpr
) -> tl.tensor:
    """Adds the marked elements to a list, as far as they fit. Returns its length as if all did.

    Their values are read again at once, while the cache still has them.
    """
    counts = count_bits(words)
    place, rounds = listed.length + tl.cumsum(counts) - counts, tl.max(counts)
    while rounds > 0:
        slot, rest = pop_bit(words)
        column, fits = first_column + slot, (words != 0) & (place < CAPACITY)
        tl.store(listed.columns_ptr + place, column, fits)
        tl.store(listed.start + place, tl.load(row_start + column, fits), fits)
        words, place, rounds = rest, place + 1, rounds - 1
    return listed.length + tl.sum(counts)


@triton.jit
def _load_list(
    listed: Source, lists: Rows, ORDER: tl.constexpr, CAPACITY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The candidates, and their worst and best keys."""
    slots = tl.arange(0, CAPACITY)
    if lists.align > 1:
        x = load_between(listed.start, lists, slots, True, 0, listed.length, True, ORDER)
    else:
        x = load_padded(listed.start, lists, slots, slots < listed.length, ORDER)
    keys = to_key(x, ORDER)
    best = tl.max(keys)
    return x, tl.min(tl.where(slots < listed.length, keys, best)), best


@triton.jit
def _keep_best(
    listed: Source,
    lists: Rows,
    k: tl.tensor,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    CAPACITY: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Copies the k best candidates in index order, and returns a key that they all reach."""
    x, low, high = _load_list(listed, lists, ORDER, CAPACITY)
    last = kth(x, low, high, listed.length, tl.minimum(k, listed.length), ORDER)
    copy_winners(listed, lists, listed.length, last, winners, dst, ORDER, STEP)
    return last[0]


@triton.jit
def _list_row(
    row: Source,
    src: Rows,
    k: tl.tensor,
    threshold: tl.tensor,
    cut: tl.tensor,
    full: Source,
    lists: Rows,
    HAS_LENGTHS: tl.constexpr,
    ORDER: tl.constexpr,
    GROUP: tl.constexpr,
    CAPACITY: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Streams a row, and lists candidates that hold its k best whatever the threshold. Returns how many.

    The list is given as it is when `full`. Then it keeps its k best, whose worst becomes the threshold, since later
    ties lose. A row that ends with too few candidates is streamed again with no threshold.
    """
    origin, skew = aligned_start(row.start, src)
    count, done, end = 0, skew, row.length + skew
    while done < end:
        start = done // 32 * 32
        x = load_group(origin, src, start, skew, end, HAS_LENGTHS, ORDER, GROUP)
        words = mark(x, start, done, end, threshold, cut + skew, ORDER)
        count = _append(words, start - skew, row.start, Source(full.start, count, full.columns_ptr), CAPACITY)
        done = start + GROUP
        if count > CAPACITY:
            tl.debug_barrier()
            done = tl.load(full.columns_ptr + CAPACITY - 1).to(tl.int32) + 1 + skew
            itself = Winners(full.start, full.columns_ptr, tl.zeros_like(k))
            threshold = _keep_best(full, lists, k, itself, lists, ORDER, CAPACITY, STEP)
            cut, count = 0, k
        elif (done >= end) & (count < tl.minimum(k, row.length)):
            tl.debug_barrier()
            threshold, cut, count, done = tl.zeros_like(threshold), row.length, 0, skew
    tl.debug_barrier()
    return count


@triton.jit
def sample_kernel(
    input_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    lists: Rows,
    dst: Rows,
    ORDER: tl.constexpr,
    SAMPLE: tl.constexpr,
    RUN: tl.constexpr,
    GROUP: tl.constexpr,
    CAPACITY: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """With `totals_ptr`, earlier launches have listed the candidates; otherwise this program streams the row itself.

    It also streams a row that they left with no list. With a `WIDTH`, the winners are sorted.
    """
    await_previous_launch()
    row, k = tl.program_id(0), dst.length
    length = readable_length(src, lengths_ptr, lengths, row)
    row_start = input_ptr + row_offset(src, row)
    candidates_ptr += row.to(tl.int64) * CAPACITY
    columns_ptr += row.to(tl.int64) * CAPACITY
    if totals_ptr is None:
        threshold, cut = guess_threshold(row_start, length, k, CAPACITY, ORDER, SAMPLE, RUN)
        count = tl.zeros((), tl.int32)
    else:
        threshold, cut, count = tl.zeros((), key_type(input_ptr.dtype.element_ty)), length, tl.load(totals_ptr + row)
    if count == 0:
        whole, full = Source(row_start, length, None), Source(candidates_ptr, CAPACITY, columns_ptr)
        count = _list_row(
            whole, src, k, threshold, cut, full, lists, lengths_ptr is not None, ORDER, GROUP, CAPACITY, STEP
        )

    candidates, winners = Source(candidates_ptr, count, columns_ptr), Winners(values_ptr, indices_ptr, row)
    if WIDTH is None:
        _keep_best(candidates, lists, k, winners, dst, ORDER, CAPACITY, STEP)
    else:
        x, low, high = _load_list(candidates, lists, ORDER, CAPACITY)
        low = tl.where(count < k, 0, low)
        finish(
            x, (low, high), candidates, lists, slots_ptr + row.to(tl.int64) * WIDTH, winners, dst, ORDER, True, WIDTH
        )
