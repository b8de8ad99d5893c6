"""One pass over rows of any length and layout. A program takes the same *segment* of `ROWS` rows, `BLOCK` at a time.

Unaligned rows keep their 16-byte accesses by setting aside an *edge* of less than a `VECTOR` at each end:

    | edge | segment 0 | segment 1 | ... | last segment | edge |

The first and the last segment look after the edges. With a `VECTOR` of 1 there are none.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.rows import aligned_start, at, row_and_part, row_length, row_offset, widened


class Segment(NamedTuple):
    """The fields down to `length` are columns, with a value for each row."""

    row: tl.tensor  # the last program may have spare ones, which repeat the last row
    row_start: tl.tensor
    origin: tl.tensor  # a pointer to `column`
    column: tl.tensor
    length: tl.tensor
    longest: tl.tensor  # no row's `length` is above this
    number: tl.tensor


@triton.jit
def segment_of(
    tensor_ptr: tl.tensor,
    rows: Rows,
    segments: tl.tensor,
    blocks: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> Segment:
    row_tile, number = row_and_part(segments)
    row = widened(row_tile, rows.total) * ROWS + tl.arange(0, ROWS)[:, None]
    offset = row_offset(rows, tl.minimum(row, rows.total - 1))
    start = number.to(tl.int64) * blocks * BLOCK
    longest = tl.minimum(row_length(rows) - start, blocks * BLOCK).to(tl.int32)
    if VECTOR == 1:
        origin, column = at(tensor_ptr + offset, rows, start), tl.zeros_like(offset) + start
        length = tl.zeros(row.shape, tl.int32) + longest // rows.align * rows.align
    else:
        base, skew = aligned_start(tensor_ptr, rows)
        boundary = (offset + skew + start + (VECTOR - 1)) // VECTOR * VECTOR
        origin, column = base + boundary, boundary - skew - offset
        length = tl.maximum(tl.minimum(rows.length - column, blocks * BLOCK), 0).to(tl.int32) // VECTOR * VECTOR
    return Segment(row, tensor_ptr + offset, origin, column, length, longest, number)


@triton.jit
def _tail_start(segment: Segment, rows: Rows, VECTOR: tl.constexpr) -> tl.tensor:
    return rows.length - (rows.length - segment.column % VECTOR) % VECTOR


@triton.jit
def columns_of(segment: Segment, rows: Rows, segments: tl.tensor, VECTOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where the segment begins and ends with its edges. The last one may hold nothing but its edge."""
    begin = tl.minimum(segment.column, _tail_start(segment, rows, VECTOR))
    number = tl.zeros(begin.shape, tl.int32) + segment.number
    return tl.where(number == 0, 0, begin), tl.where(number == segments - 1, rows.length, begin + segment.length)


@triton.jit
def edges_of(segment: Segment, rows: Rows, segments: tl.tensor, VECTOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The columns of both edges, and which of them are this segment's."""
    lane = tl.arange(0, 2 * VECTOR)[None, :]
    column = tl.where(lane < VECTOR, lane, _tail_start(segment, rows, VECTOR) + (lane - VECTOR))
    in_head = (lane < segment.column % VECTOR) & (tl.zeros_like(lane) + segment.number == 0)
    in_tail = (lane >= VECTOR) & (column < rows.length) & (tl.zeros_like(lane) + segment.number == segments - 1)
    return column, in_head | in_tail
