"""Between a token's slots and its rows in the experts' runs."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import at, load_rows, row_length, start_of, tile_positions, widened
from triton_ops.device.runs import load_indices, nan_from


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
    """The sorted order (slots,), starts (n + 1,) -> offsets (n,), slots (tokens, k), perhaps sources, scales (slots,).

    Those are each slot's row, and each row's token and router's weight. A slot of no expert has the row -1 if it is
    padding, and a row past the end if its id is above `n`.
    """
    pdl_wait()
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(offsets_ptr + row, tl.load(starts_ptr + 1 + row, row < n), row < n)
    slot = tl.load(order_ptr + row, row < slots, other=0)
    token, has_expert = slot // chosen.length, row < tl.load(starts_ptr + n)
    position = slot - token * chosen.length
    expert, _ = load_indices(experts_ptr, chosen, token, position, ~has_expert, n)
    tl.store(slots_ptr + slot, tl.where(has_expert, row, tl.where(expert > n, slots, -1)), row < slots)
    if weights_ptr is not None:
        weight = tl.load(at(start_of(weights_ptr, weights, token), weights, position))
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
    """input (tokens, d), slots (tokens, k) -> result (tokens * k, d), perhaps times scales (tokens * k,).

    It reads each token once, and writes it to the row of each of its slots.
    """
    pdl_wait(launch_dependents=False)
    token, columns = tile_positions(src, ROWS, WIDTH)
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
    """Writes zeros to result (slots, d) past the last of the offsets (experts,).

    Each program takes many rows, so that few start when there are none.
    """
    pdl_wait()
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
    column_tiles: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """terms (rows, column_tiles), slots (slots,) -> result (slots,), the sum of each slot's row. Padding gets 0."""
    pdl_wait()
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(slots_ptr + slot, slot < slots, other=-1)
    total, column_tile = nan_from(slots, row, tl.zeros((BLOCK,), tl.float32)), 0
    while column_tile < column_tiles:
        total += tl.load(terms_ptr + row * column_tiles + column_tile, (row >= 0) & (row < slots), other=0.0)
        column_tile += 1
    tl.store(result_ptr + slot, convert(total, result_ptr.dtype.element_ty), slot < slots)
