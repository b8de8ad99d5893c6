"""Rows with lengths and starts of their own: the launch before the selection, and the one after it.

Every algorithm reads a short row as if it went on in padding, which loses every tie and so comes last in the result.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.keys import unsigned_type
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import Winners, at, readable_length, start_of, store_winners, tile_positions, widened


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
    row = widened(tl.program_id(0), starts.total) * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(start_of(starts_ptr, starts, row)).to(tl.int64)
    first = tl.minimum(tl.maximum(start, 0), n)
    length = n - first
    if lengths_ptr is not None:
        given = tl.maximum(tl.load(start_of(lengths_ptr, lengths, row)).to(tl.int64), 0)
        length = tl.maximum(tl.minimum(given + tl.minimum(start, 0), length), 0)
    tl.store(clamped_starts_ptr + row, first, row < starts.total)
    tl.store(clamped_lengths_ptr + row, length, row < starts.total)


@triton.jit
def padding_kernel(
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    dst: Rows,
    lengths: Rows,
    VALUE_BITS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Marks the positions of values, indices (rows, k) that a short row could not fill.

    It also counts the other indices from the tensor's own start.
    """
    pdl_wait()
    DTYPE: tl.constexpr = values_ptr.dtype.element_ty
    row, position = tile_positions(dst, ROWS, WIDTH)
    exists, filled = (row < dst.total) & (position < dst.length), readable_length(src, lengths_ptr, lengths, row)
    if src.starts is not None:
        index_ptr, is_filled = at(start_of(indices_ptr, dst, row), dst, position), exists & (position < filled)
        tl.store(index_ptr, tl.load(index_ptr, is_filled) + tl.load(src.starts + row, row < dst.total), is_filled)
    unfilled = exists & (position >= filled)
    value = tl.full((), VALUE_BITS, unsigned_type(DTYPE.primitive_bitwidth)).to(DTYPE, bitcast=True)
    store_winners(Winners(values_ptr, indices_ptr, row), dst, position, value, tl.full((), -1, tl.int64), unfilled)
