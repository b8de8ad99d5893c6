"""Copies strided rows to contiguous ones, for the algorithms that would otherwise use a few bytes of each sector."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.keys import largest
from triton_ops.device.loads import load_across
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import parts_in, readable_length, row_and_part, row_length, row_offset, widened


@triton.jit
def pack_kernel(
    input_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    packed: Rows,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Strided input (rows, n) -> packed (rows, n). Threads read neighbouring rows, and write neighbouring columns."""
    pdl_wait()
    row_tile, part = row_and_part(parts_in(src.length, WIDTH))
    first_row, first_column = widened(row_tile, src.total) * ROWS, widened(part, src.length) * WIDTH
    flat = tl.arange(0, ROWS * WIDTH // SIDE) * SIDE
    row, column = first_row + flat % ROWS, first_column + flat // ROWS
    is_there = column < readable_length(src, lengths_ptr, lengths, row)
    x = load_across(input_ptr, src, row, column, is_there, largest(), SIDE)
    rows, columns = first_row + tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, WIDTH)[None, :]
    is_there = (rows < src.total) & (columns < row_length(packed))
    tl.store(packed_ptr + row_offset(packed, rows) + columns, tl.trans(tl.reshape(x, (WIDTH, ROWS))), is_there)
