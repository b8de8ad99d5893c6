"""Addressing inside a `Rows` argument."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows


@triton.jit
def row_offset(rows: Rows, row: tl.tensor) -> tl.tensor:
    """Elements from the start of the tensor to the start of `row`."""
    offset = tl.zeros(row.shape, tl.int64)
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
    """Where a program has several rows, the last program's spare ones repeat the last row, which saves masking them."""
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
    """With zeros outside `mask`, and past the rows' end."""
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
    """Where each row has `parts` programs. They share grid axis 0, because the other axes stop at 65535."""
    return tl.program_id(0) // parts, tl.program_id(0) % parts


@triton.jit
def parts_in(length: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """For a positive length. `tl.cdiv` would overflow just below 2**31."""
    return (length - 1) // WIDTH + 1


@triton.jit
def widened(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """`x` in a type that can count to `limit`. Size arguments have 64 bits only when they need them."""
    return x.to(limit.dtype)


@triton.jit
def places_of(rows: Rows, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows as a column and its places in them as a row, where each program has `ROWS` by `WIDTH`."""
    band, part = row_and_part(parts_in(rows.length, WIDTH))
    row = widened(band, rows.total) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, widened(part, rows.length) * WIDTH + tl.arange(0, WIDTH)[None, :]
