"""Loads and stores of the grouped GEMMs. A matrix comes as a TMA descriptor where the GPU has TMA, or as a pointer.

TMA clips only at the tensor's edge, but a tile must stop at its run's end: zeros in one factor would not hide another
expert's NaN in the other. So a run is addressed from its end, along an axis whose own edge then falls there. Two outer
axes move that edge to the end, and the extents cancel as the 64-bit address wraps:

    axis       0                1         2
    stride     2**34 - stride   stride    stride
    position   TMA_EXTENT       end       TMA_EXTENT - (end - row), which is inside the axis only while row < end
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.matmul import is_tma_descriptor
from triton_ops.device.rows import load_rows, row_length, row_offset

TMA_EXTENT = tl.constexpr(2**30)


@dataclass(frozen=True, repr=False)
class Tiling:
    """A program has `rows` by `columns` sums, and adds `block_k` terms to each at a time."""

    rows: int
    columns: int
    block_k: int
    is_persistent: bool  # whether it takes many tiles, and loads the next while it stores the last
    in_tf32: bool

    def __repr__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.block_k}{'_persistent' * self.is_persistent}{'_tf32' * self.in_tf32}"


@triton.jit
def zero_sums(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Triton 3.6 cannot make a shape of a `Tiling`'s own fields."""
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def sources_of(sources_ptr: tl.tensor, first: tl.tensor, end: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    """Where the rows from `first` on lie in a matrix of tokens, or with no sources in one that is dispatched."""
    row = first + tl.arange(0, HEIGHT)
    return row if sources_ptr is None else tl.load(sources_ptr + row, row < end, other=0)


@triton.jit
def _position(first: tl.tensor, end: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, ...]:
    return TMA_EXTENT, end, first - end + TMA_EXTENT, column


@triton.jit
def load_run(
    matrix: tl.tensor,
    rows: Rows,
    sources: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A row for each of `sources`, with zeros from `end` on. Only a dispatched matrix may have a TMA descriptor."""
    HEIGHT: tl.constexpr = sources.shape[0]
    if is_tma_descriptor(matrix):
        return matrix.load(_position(first, end, column)).reshape(HEIGHT, WIDTH)
    else:
        exists = first + tl.arange(0, HEIGHT) < end
        return load_rows(matrix, rows, sources[:, None], column + tl.arange(0, WIDTH)[None, :], exists[:, None])


@triton.jit
def store_run(matrix: tl.tensor, rows: Rows, first: tl.tensor, end: tl.tensor, column: tl.tensor, x: tl.tensor) -> None:
    """Rounds a tile, and stores its rows before `end`."""
    if is_tma_descriptor(matrix):
        tile = convert(x, matrix.dtype).reshape(1, 1, x.shape[0], x.shape[1])
        matrix.store(_position(first, end, column), tile)
    else:
        row, columns = first + tl.arange(0, x.shape[0])[:, None], column + tl.arange(0, x.shape[1])[None, :]
        mask = (row < end) & (columns < row_length(rows))
        tl.store(matrix + row_offset(rows, row) + columns, convert(x, matrix.dtype.element_ty), mask)


@triton.jit
def load_stack(
    stack: tl.tensor,
    rows: Rows,
    height: tl.tensor,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    MATRICES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads the same tile of so many neighbouring `MATRICES` of `height` rows, one above the other."""
    if is_tma_descriptor(stack):
        return stack.load([matrix, row, column]).reshape(MATRICES * HEIGHT, WIDTH)
    else:
        lane = tl.arange(0, MATRICES * HEIGHT)[:, None]
        own, columns = row + lane % HEIGHT, column + tl.arange(0, WIDTH)[None, :]
        return load_rows(stack, rows, (matrix + lane // HEIGHT) * height + own, columns, own < height)
