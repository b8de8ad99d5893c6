"""Sample: one program selects among a row's candidates, and makes up for a bar that was too low or too high."""

import triton
import triton.language as tl

from triton_ops.kernels.hints import await_previous_launch, prefetch
from triton_ops.kernels.rows import aligned_start, readable_length, row_offset
from triton_ops.kernels.topk.bar import append, fetch, guess_bar, mark
from triton_ops.kernels.topk.collect import copy_winners
from triton_ops.kernels.topk.finish import finish
from triton_ops.kernels.topk.loading import load_padded
from triton_ops.kernels.topk.order import key_type, largest, to_key
from triton_ops.kernels.topk.search import just_above, search
from triton_ops.kernels.topk.words import count_bits, list_bits
from triton_ops.runtime.rows import Rows


@triton.jit
def _listed(
    candidates_ptr: tl.tensor, listed: Rows, count: tl.tensor, ORDER: tl.constexpr, CAPACITY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The candidates, and their worst and best keys."""
    slots = tl.arange(0, CAPACITY)
    x = load_padded(candidates_ptr, listed, slots, slots < count, ORDER)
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
    k = tl.minimum(k, count)
    threshold, above = search(to_key(x, ORDER), low, high, just_above(low, high), count, k, k, largest())
    ties = k - above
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

    Exact whatever the bar. A full list keeps its k best, whose worst becomes the bar, since later ties lose. A row that
    ends with too few candidates is streamed again with no bar. With a `WIDTH`, the winners are sorted.
    """
    await_previous_launch(ORDER)
    row, k = tl.program_id(0), dst.length
    length = readable_length(src, lengths_ptr, lengths, row)
    row_start = input_ptr + row_offset(src, row)
    origin, skew = aligned_start(row_start, src)
    candidates_ptr += row.to(tl.int64) * CAPACITY
    columns_ptr += row.to(tl.int64) * CAPACITY
    no_bar, end = tl.zeros((), key_type(input_ptr.dtype.element_ty)), length + skew

    if totals_ptr is None:
        if ORDER.lab & 16:
            prefetch(origin, skew, end, GROUP)
        bar, cut = guess_bar(row_start, length, k, CAPACITY, ORDER, SAMPLE, RUN)
        count, done = 0, skew
    else:
        bar, cut, count = no_bar, length, tl.load(totals_ptr + row)
        done = tl.where(count > 0, end, skew)

    while done < end:
        start = done // 32 * 32
        if ORDER.lab & 16:
            prefetch(origin, start + GROUP, end, GROUP)
        words = mark(origin, src, start, skew, done, end, bar, cut, lengths_ptr is not None, ORDER, GROUP)
        if ORDER.lab & 256:
            count = append(words, start - skew, row_start, candidates_ptr, columns_ptr, count, CAPACITY, ORDER)
        else:
            list_bits(words, start - skew, columns_ptr + count, CAPACITY - count)
            grown = count + tl.sum(count_bits(words))
            fetch(row_start, candidates_ptr, columns_ptr, count, tl.minimum(grown, CAPACITY), STEP // 2)
            count = grown
        done = start + GROUP
        if count > CAPACITY:
            tl.debug_barrier()
            done = tl.load(columns_ptr + CAPACITY - 1) + 1 + skew
            bar = _keep_best(
                candidates_ptr,
                columns_ptr,
                listed,
                CAPACITY,
                k,
                candidates_ptr,
                columns_ptr,
                listed,
                tl.zeros_like(row),
                ORDER,
                CAPACITY,
                STEP,
            )
            cut, count = 0, k
        elif (done >= end) & (count < tl.minimum(k, length)):
            tl.debug_barrier()
            bar, cut, count, done = no_bar, length, 0, skew
    tl.debug_barrier()

    if WIDTH is None:
        _keep_best(
            candidates_ptr, columns_ptr, listed, count, k, values_ptr, indices_ptr, dst, row, ORDER, CAPACITY, STEP
        )
    else:
        x, low, high = _listed(candidates_ptr, listed, count, ORDER, CAPACITY)
        low = tl.where(count < k, no_bar, low)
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
