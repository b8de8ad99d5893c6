"""Moves the rows that count in front of those that are ignored, so that a matmul can stop after the last of them.

Both kinds of row get a *position*. The host never learns the count, which the kernels read from memory.

    labels     7  -100  3  -100  9
    positions  0   4    1   3    2
    sources    0   2    4   3    1        the row at each position
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.rows import at, load_rows, row_length, row_offset, start_of, tile_positions


@triton.jit
def index_counts(index: tl.tensor, ignore_index: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    """Whether an int64 index makes its row count. With a `LEAST`, one below that is padding and does not."""
    counts = index == index if ignore_index is None else index != ignore_index
    return counts if LEAST is None else counts & (index >= LEAST)


@triton.jit
def mark_counted_kernel(
    indices_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    ignore_index: tl.tensor,
    chosen: Rows,
    LEAST: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """indices (rows, k) -> marks (rows,), which are 1 for a row that counts."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    marks, done = tl.zeros((ROWS, WIDTH), tl.int32), tl.zeros((), tl.int64)
    while done < chosen.length:
        position = done + tl.arange(0, WIDTH)[None, :]
        exists = (row < chosen.total) & (position < chosen.length)
        index = tl.load(at(start_of(indices_ptr, chosen, row), chosen, position), exists, other=0).to(tl.int64)
        marks |= (exists & index_counts(index, ignore_index, LEAST)).to(tl.int32)
        done += WIDTH
    tl.store(marks_ptr + row, tl.max(marks, 1, keep_dims=True), row < chosen.total)


@triton.jit
def order_rows_kernel(
    marks_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    rows: tl.tensor,
    chunk_rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """marks (rows,) -> positions, sources (rows,), and in counts (chunks,) the rows that count in each chunk.

    It runs as one program. With no marks, all rows count.
    """
    lane, done, count = tl.arange(0, BLOCK), tl.zeros((), tl.int64), 0
    while done < rows:
        row, exists = (done + lane).to(tl.int32), done + lane < rows
        marks = exists.to(tl.int32) if marks_ptr is None else tl.load(marks_ptr + row, exists, other=0)
        before = count + tl.cumsum(marks) - marks
        position = tl.where(marks != 0, before, rows - 1 - (row - before))
        tl.store(positions_ptr + row, position, exists)
        tl.store(sources_ptr + position, row, exists)
        done, count = done + BLOCK, count + tl.sum(marks)
    done = tl.zeros((), tl.int64)
    while done * chunk_rows < rows:
        first = (done + lane) * chunk_rows
        tl.store(counts_ptr + done + lane, tl.minimum(tl.maximum(count - first, 0), chunk_rows), first < rows)
        done += BLOCK


@triton.jit
def pack_rows_kernel(
    input_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    count_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    src: Rows,
    dst: Rows,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """input (rows, d), sources -> packed (positions, d). An ignored row becomes zeros, as a matmul would spread NaN."""
    position, columns = tile_positions(dst, ROWS, WIDTH)
    counts = position < tl.load(count_ptr)
    x = load_rows(input_ptr, src, tl.load(sources_ptr + position, counts, other=0), columns, counts)
    exists = (position < dst.total) & (columns < row_length(dst))
    tl.store(packed_ptr + row_offset(dst, position) + columns, convert(x, packed_ptr.dtype.element_ty), exists)
