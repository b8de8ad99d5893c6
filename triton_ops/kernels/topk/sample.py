"""Sample: one program selects among a row's candidates, and makes up for a bar that was too low or too high."""

import triton
import triton.language as tl

from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.rows import aligned_start, readable_length, row_offset
from triton_ops.kernels.topk.bar import guess_bar, load_group, mark
from triton_ops.kernels.topk.collect import copy_winners
from triton_ops.kernels.topk.finish import finish
from triton_ops.kernels.topk.loading import load_between, load_padded
from triton_ops.kernels.topk.order import key_type, to_key
from triton_ops.kernels.topk.search import kth
from triton_ops.kernels.topk.words import count_bits, pop_bit
from triton_ops.runtime.rows import Rows


@triton.jit
def _append(
    words: tl.tensor,
    first_column: tl.tensor,
    row_start: tl.tensor,
    candidates_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    count: tl.tensor,
    CAPACITY: tl.constexpr,
) -> tl.tensor:
    """Adds the marked elements to a list of `count`, as far as they fit. Returns the count as if all did.

    Their values are read again at once, while the cache still has them.
    """
    counts = count_bits(words)
    place, rounds = count + tl.cumsum(counts) - counts, tl.max(counts)
    while rounds > 0:
        slot, rest = pop_bit(words)
        column, fits = first_column + slot, (words != 0) & (place < CAPACITY)
        tl.store(columns_ptr + place, column, fits)
        tl.store(candidates_ptr + place, tl.load(row_start + column, fits), fits)
        words, place, rounds = rest, place + 1, rounds - 1
    return count + tl.sum(counts)


@triton.jit
def _listed(
    candidates_ptr: tl.tensor, listed: Rows, count: tl.tensor, ORDER: tl.constexpr, CAPACITY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The candidates, and their worst and best keys."""
    slots = tl.arange(0, CAPACITY)
    x = (
        load_between(candidates_ptr, listed, slots, True, 0, count, True, ORDER)
        if listed.align > 1
        else load_padded(candidates_ptr, listed, slots, slots < count, ORDER)
    )
    keys = to_key(x, ORDER)
    best = tl.max(keys)
    return x, tl.min(tl.where(slots < count, keys, best)), best


@triton.jit
def _keep_best(
    candidates_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    listed: Rows,
    count: tl.tensor,
    k: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    dst: Rows,
    row: tl.tensor,
    ORDER: tl.constexpr,
    CAPACITY: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Copies the k best candidates in index order, and returns a key that they all reach."""
    x, low, high = _listed(candidates_ptr, listed, count, ORDER, CAPACITY)
    threshold, ties = kth(x, low, high, count, tl.minimum(k, count), ORDER)
    copy_winners(
        candidates_ptr,
        listed,
        0,
        count,
        count,
        columns_ptr,
        True,
        threshold,
        ties,
        values_ptr,
        indices_ptr,
        dst,
        row,
        0,
        ORDER,
        STEP,
    )
    return threshold


@triton.jit
def _list_row(
    row_start: tl.tensor,
    src: Rows,
    length: tl.tensor,
    k: tl.tensor,
    bar: tl.tensor,
    cut: tl.tensor,
    candidates_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    listed: Rows,
    HAS_LENGTHS: tl.constexpr,
    ORDER: tl.constexpr,
    GROUP: tl.constexpr,
    CAPACITY: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Streams a row, and lists candidates that hold its k best whatever the bar. Returns how many.

    A full list keeps its k best, whose worst becomes the bar, since later ties lose. A row that ends with too few
    candidates is streamed again with no bar.
    """
    origin, skew = aligned_start(row_start, src)
    count, done, end = 0, skew, length + skew
    while done < end:
        start = done // 32 * 32
        x = load_group(origin, src, start, skew, end, HAS_LENGTHS, ORDER, GROUP)
        words = mark(x, start, done, end, bar, cut + skew, ORDER)
        count = _append(words, start - skew, row_start, candidates_ptr, columns_ptr, count, CAPACITY)
        done = start + GROUP
        if count > CAPACITY:
            tl.debug_barrier()
            done = tl.load(columns_ptr + CAPACITY - 1).to(tl.int32) + 1 + skew
            bar = _keep_best(
                candidates_ptr,
                columns_ptr,
                listed,
                CAPACITY,
                k,
                candidates_ptr,
                columns_ptr,
                listed,
                tl.zeros_like(k),
                ORDER,
                CAPACITY,
                STEP,
            )
            cut, count = 0, k
        elif (done >= end) & (count < tl.minimum(k, length)):
            tl.debug_barrier()
            bar, cut, count, done = tl.zeros_like(bar), length, 0, skew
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
    listed: Rows,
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
        bar, cut = guess_bar(row_start, length, k, CAPACITY, ORDER, SAMPLE, RUN)
        count = tl.zeros((), tl.int32)
    else:
        bar, cut, count = tl.zeros((), key_type(input_ptr.dtype.element_ty)), length, tl.load(totals_ptr + row)
    if count == 0:
        count = _list_row(
            row_start,
            src,
            length,
            k,
            bar,
            cut,
            candidates_ptr,
            columns_ptr,
            listed,
            lengths_ptr is not None,
            ORDER,
            GROUP,
            CAPACITY,
            STEP,
        )

    if WIDTH is None:
        _keep_best(
            candidates_ptr, columns_ptr, listed, count, k, values_ptr, indices_ptr, dst, row, ORDER, CAPACITY, STEP
        )
    else:
        x, low, high = _listed(candidates_ptr, listed, count, ORDER, CAPACITY)
        low = tl.where(count < k, 0, low)
        slots_ptr += row.to(tl.int64) * WIDTH
        finish(
            x,
            low,
            high,
            0,
            candidates_ptr,
            listed,
            count,
            None,
            0,
            columns_ptr,
            slots_ptr,
            values_ptr,
            indices_ptr,
            dst,
            None,
            ORDER,
            True,
            WIDTH,
        )
