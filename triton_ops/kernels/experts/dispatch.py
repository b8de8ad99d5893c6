"""Between a token's slots and its rows in the experts' runs."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.elementwise.conversion import convert
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.rows import at, load_rows, places_of, row_length, start_of, widened
from triton_ops.kernels.runs import load_indices, nan_from


@triton.jit
def slots_kernel(
    order_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    chosen: Rows,
    weights: Rows,
    slots: tl.tensor,
    n: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """From the sorted slots: the offsets, each slot's row, and perhaps each row's token and its router's weight.

    A slot of no expert has the row -1 if it is padding, and a row past the end if its id is above `n`.
    """
    await_previous_launch()
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(offsets_ptr + row, tl.load(starts_ptr + 1 + row, row < n), row < n)
    slot = tl.load(order_ptr + row, row < slots, other=0)
    token, has_expert = slot // chosen.length, row < tl.load(starts_ptr + n)
    place = slot - token * chosen.length
    expert, _ = load_indices(experts_ptr, chosen, token, place, ~has_expert, n)
    tl.store(slots_ptr + slot, tl.where(has_expert, row, tl.where(expert > n, slots, -1)), row < slots)
    if weights_ptr is not None:
        weight = tl.load(at(start_of(weights_ptr, weights, token), weights, place))
        tl.store(sources_ptr + row, token, row < slots)
        tl.store(scales_ptr + row, convert(weight, tl.float32), row < slots)


@triton.jit
def dispatch_kernel(
    input_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    result_ptr: tl.tensor,
    src: Rows,
    dst: Rows,
    k: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Reads each token once, and writes it to the row of each of its slots, perhaps times that row's scale."""
    await_previous_launch(LETS_NEXT_START=False)
    token, columns = places_of(src, ROWS, WIDTH)
    x = convert(load_rows(input_ptr, src, token, columns, token < src.total), result_ptr.dtype.element_ty)
    done = 0
    while done < k:
        row = tl.load(slots_ptr + token * k + done, token < src.total, other=-1)
        is_row, copy = (row >= 0) & (row < dst.total), x
        if scales_ptr is not None:
            copy = convert(convert(x, tl.float32) * tl.load(scales_ptr + row, is_row, other=0.0), x.dtype)
        tl.store(start_of(result_ptr, dst, row) + columns, copy, is_row & (columns < row_length(dst)))
        done += 1


@triton.jit
def clear_padding_kernel(
    offsets_ptr: tl.tensor,
    result_ptr: tl.tensor,
    dst: Rows,
    experts: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes zeros past the last run. Each program takes many rows, so that few start when there are none."""
    await_previous_launch()
    first = tl.load(offsets_ptr + experts - 1) + tl.program_id(0) * ROWS
    while first < dst.total:
        row, done = first + tl.arange(0, ROWS)[:, None], widened(tl.zeros((), tl.int32), dst.length)
        while done < dst.length:
            columns = tl.multiple_of(done, WIDTH) + tl.arange(0, WIDTH)[None, :]
            zeros = convert(tl.zeros((ROWS, WIDTH), tl.float32), result_ptr.dtype.element_ty)
            tl.store(start_of(result_ptr, dst, row) + columns, zeros, (row < dst.total) & (columns < row_length(dst)))
            done += WIDTH
        first += tl.num_programs(0) * ROWS


@triton.jit
def slot_sums_kernel(
    terms_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    result_ptr: tl.tensor,
    slots: tl.tensor,
    stripes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """For each slot the sum of its row's terms, of which there is one for each stripe. Padding gets 0."""
    await_previous_launch()
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(slots_ptr + slot, slot < slots, other=-1)
    total, stripe = nan_from(slots, row, tl.zeros((BLOCK,), tl.float32)), 0
    while stripe < stripes:
        total += tl.load(terms_ptr + row * stripes + stripe, (row >= 0) & (row < slots), other=0.0)
        stripe += 1
    tl.store(result_ptr + slot, convert(total, result_ptr.dtype.element_ty), slot < slots)
