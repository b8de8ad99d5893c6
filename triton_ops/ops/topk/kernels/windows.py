"""Rows with lengths and starts of their own: what comes before the selection, and what comes after it.

Every algorithm reads a short row as if it went on in padding, which loses every tie and so comes last in the result. A
program that has a row to itself then calls `finish_window`. Other algorithms end with `padding_kernel`.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.keys import from_bits
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import Winners, at, readable_length, start_of, store_winners, tile_positions, widened
from triton_ops.device.target import threads
from triton_ops.device.windows import load_window


@triton.jit
def windows_kernel(
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    clamped_starts_ptr: tl.tensor,
    clamped_lengths_ptr: tl.tensor,
    starts: Rows,
    lengths: Rows,
    n: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """starts, lengths (rows,) -> the same, clamped to what lies both in each row's window and in the tensor."""
    pdl_wait()
    row = widened(tl.program_id(0), starts.total) * BLOCK + tl.arange(0, BLOCK)
    first, length = load_window(starts_ptr, starts, lengths_ptr, lengths, row, n)
    tl.store(clamped_starts_ptr + row, first, row < starts.total)
    tl.store(clamped_lengths_ptr + row, length, row < starts.total)


@triton.jit
def _mark(
    winners: Winners,
    src: Rows,
    dst: Rows,
    position: tl.tensor,
    exists: tl.tensor,
    filled: tl.tensor,
    UNFILLED_BITS: tl.constexpr,
) -> None:
    """Marks the positions that a row has not `filled`, and counts the other indices from the tensor's own start."""
    if src.starts is not None:
        index_ptr, is_filled = (
            at(start_of(winners.indices_ptr, dst, winners.row), dst, position),
            exists & (position < filled),
        )
        first = tl.load(src.starts + tl.minimum(winners.row, dst.total - 1))
        tl.store(index_ptr, tl.load(index_ptr, is_filled) + first, is_filled)
    value = from_bits(tl.full((), UNFILLED_BITS, tl.uint64), winners.values_ptr.dtype.element_ty)
    store_winners(winners, dst, position, value, tl.full((), -1, tl.int64), exists & (position >= filled))


@triton.jit
def padding_kernel(
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    dst: Rows,
    lengths: Rows,
    UNFILLED_BITS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Finishes the windows of values, indices (rows, k), in place."""
    pdl_wait()
    row, position = tile_positions(dst, ROWS, WIDTH)
    exists, filled = (row < dst.total) & (position < dst.length), readable_length(src, lengths_ptr, lengths, row)
    _mark(Winners(values_ptr, indices_ptr, row), src, dst, position, exists, filled, UNFILLED_BITS)


@triton.jit
def finish_window(
    winners: Winners, src: Rows, dst: Rows, length: tl.tensor, positions: tl.tensor, UNFILLED_BITS: tl.constexpr
) -> None:
    """Finishes the row of so many `positions` that this program has just written. With None, it does nothing."""
    if positions is not None:
        STEP: tl.constexpr = 8 * threads()
        done = tl.minimum(length, positions) if src.starts is None else tl.zeros_like(positions)
        if done < positions:
            tl.debug_barrier()
        while done < positions:
            position = done + tl.arange(0, STEP)
            _mark(winners, src, dst, position, position < positions, length, UNFILLED_BITS)
            done += STEP


@triton.jit
def take_window(
    row_start: tl.tensor,
    winners: Winners,
    src: Rows,
    dst: Rows,
    length: tl.tensor,
    positions: tl.tensor,
    UNFILLED_BITS: tl.constexpr,
) -> None:
    """Writes a whole window in index order, and finishes it. If it is no longer than k, there is nothing to choose."""
    STEP: tl.constexpr = 8 * threads()
    first = 0 if src.starts is None else tl.load(src.starts + winners.row)
    unfilled = from_bits(tl.full((), UNFILLED_BITS, tl.uint64), row_start.dtype.element_ty)
    done = tl.zeros_like(positions)
    while done < positions:
        position = tl.max_contiguous(done + tl.arange(0, STEP), 1)
        values = tl.where(position < length, tl.load(at(row_start, src, position), position < length), unfilled)
        columns = tl.where(position < length, first + position, -1)
        store_winners(winners, dst, position, values, columns, position < positions)
        done += STEP
