"""Addressing inside a `Rows` argument."""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert


@triton.jit
def row_offset(rows: Rows, row: tl.tensor) -> tl.tensor:
    """Elements from the start of the tensor to the start of `row`."""
    offset = row.to(tl.int64) * 0  # in Gluon, `zeros` would need a layout
    if rows.starts is not None:  # such rows have no alignment
        offset += tl.load(rows.starts + tl.minimum(row, rows.total - 1)) * rows.step
    for axis in tl.static_range(len(rows.sizes) - 1):
        offset += (row % rows.sizes[axis]).to(tl.int64) * rows.strides[axis]
        row = row // rows.sizes[axis]
    return (offset + row.to(tl.int64) * rows.strides[len(rows.sizes) - 1]) * rows.align


@triton.jit
def row_length(rows: Rows) -> tl.tensor:
    """The length, in a form whose alignment the compiler can see: a mask made from it keeps loads 16 bytes wide."""
    return rows.length // rows.align * rows.align


@triton.jit
def readable_length(rows: Rows, lengths_ptr: tl.tensor, lengths: Rows, row: tl.tensor) -> tl.tensor:
    """The row's own length if there are such lengths, and otherwise that of all rows."""
    if lengths_ptr is None:
        return row_length(rows)
    else:
        length = tl.load(start_of(lengths_ptr, lengths, row)).to(tl.int64)
        return widened(tl.minimum(tl.maximum(length, 0), rows.length), rows.length)


@triton.jit
def start_of(tensor_ptr: tl.tensor, rows: Rows, row: tl.tensor) -> tl.tensor:
    """Points to each `row`. The last program's spare rows repeat the last row, which saves masking them."""
    return tensor_ptr + row_offset(rows, tl.minimum(row, rows.total - 1))


@triton.jit
def at(row_start: tl.tensor, rows: Rows, column: tl.tensor) -> tl.tensor:
    """Pointers to `column` of a row."""
    if rows.contiguous:
        return row_start + column
    else:
        return row_start + tl.cast(column, tl.int64) * rows.step


@triton.jit
def load_rows(tensor_ptr: tl.tensor, rows: Rows, row: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads `columns` of each `row`, with zeros outside `mask` and past the rows' end."""
    pointers = at(tensor_ptr + row_offset(rows, row), rows, columns)
    return tl.load(pointers, mask & (columns < row_length(rows)), other=0.0)


@triton.jit
def aligned_start(row_start: tl.tensor, rows: Rows) -> tuple[tl.tensor, tl.tensor]:
    """The 16-byte boundary at or below a contiguous row, and the `skew`: the elements from there to the row."""
    if rows.contiguous and rows.align == 1:
        address = row_start.to(tl.int64)
        skew = (address & 15).to(tl.int32) // (row_start.dtype.element_ty.primitive_bitwidth // 8)
        return tl.multiple_of((address & -16).to(row_start.dtype), 16), skew
    else:
        return row_start, tl.zeros((), tl.int32)


@triton.jit
def row_and_part(parts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Splits the program id where each row has `parts` programs. Other grid axes would stop at 65535."""
    return tl.program_id(0) // parts, tl.program_id(0) % parts


@triton.jit
def parts_in(length: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Divides a positive length and rounds up. `tl.cdiv` would overflow just below 2**31."""
    return (length - 1) // WIDTH + 1


@triton.jit
def widened(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """`x` in a type that can count to `limit`. Size arguments have 64 bits only when they need them."""
    return x.to(limit.dtype)


@triton.jit
def tile_positions(rows: Rows, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's rows, of shape (ROWS, 1), and its positions in them, of shape (1, WIDTH)."""
    row_tile, part = row_and_part(parts_in(rows.length, WIDTH))
    row = widened(row_tile, rows.total) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, widened(part, rows.length) * WIDTH + tl.arange(0, WIDTH)[None, :]


class Winners(NamedTuple):
    """Where the winners of `row` go."""

    values_ptr: tl.tensor
    indices_ptr: tl.tensor
    row: tl.tensor


@triton.jit
def store_winners(
    winners: Winners, dst: Rows, position: tl.tensor, values: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> None:
    offset = row_offset(dst, winners.row)
    tl.store(at(winners.values_ptr + offset, dst, position), values, mask)
    tl.store(at(winners.indices_ptr + offset, dst, position), columns.to(tl.int64), mask)


@triton.jit
def load_factors(
    tensor_ptr: tl.tensor, rows: Rows, row: tl.tensor, columns: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Loads float32s that are rounded to the matmul's dtype, as autocast would have rounded the whole tensor."""
    return convert(convert(load_rows(tensor_ptr, rows, row, columns, mask), DTYPE), tl.float32)
