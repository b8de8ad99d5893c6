"""A tile of any width, as a tuple of tiles side by side. Triton's sizes are powers of two, so 576 is (512, 64)."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.portable import dot_accumulate
from triton_ops.device.rows import load_rows


@triton.jit
def _columns_of(WIDTHS: tl.constexpr, PART: tl.constexpr) -> tl.tensor:
    """Only the last part may be narrower than the others."""
    return PART * WIDTHS[0] + tl.arange(0, WIDTHS[PART])


@triton.jit
def load_tile(
    tensor_ptr: tl.tensor, rows: Rows, row: tl.tensor, mask: tl.tensor, WIDTHS: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tuple:
    """Loads each `row`, with zeros outside `mask` and past the rows' end."""
    tile = ()
    for part in tl.static_range(len(WIDTHS)):
        x = load_rows(tensor_ptr, rows, row[:, None], _columns_of(WIDTHS, part)[None, :], mask[:, None])
        tile += (x.T if TRANSPOSED else x,)
    return tile


@triton.jit
def zero_sums(HEADS: tl.constexpr, WIDTHS: tl.constexpr) -> tl.tuple:
    """Returns float32 zeros of shape (width, HEADS)."""
    sums = ()
    for part in tl.static_range(len(WIDTHS)):
        sums += (tl.zeros((tl.constexpr(WIDTHS[part]), HEADS), tl.float32),)
    return sums


@triton.jit
def products(tile: tl.tuple, transposed: tl.tuple, TF32_PRODUCTS: tl.constexpr) -> tl.tensor:
    """(slots, width) @ (width, heads). The second factor may have fewer parts."""
    total = tl.zeros((tile[0].shape[0], transposed[0].shape[1]), tl.float32)
    for part in tl.static_range(len(transposed)):
        if TF32_PRODUCTS == 3:  # the tensor cores cut a long sum's last bits off, which shows at this precision
            total += dot_accumulate(tl.zeros_like(total), tile[part], transposed[part], TF32_PRODUCTS)
        else:
            total = dot_accumulate(total, tile[part], transposed[part], TF32_PRODUCTS)
    return total


@triton.jit
def add_weighted(sums: tl.tuple, tile: tl.tuple, weights: tl.tensor, TF32_PRODUCTS: tl.constexpr) -> tl.tuple:
    """sums (width, heads) + tile (slots, width).T @ weights (slots, heads). The sums may have fewer parts."""
    added = ()
    for part in tl.static_range(len(sums)):
        added += (dot_accumulate(sums[part], tile[part].T, weights, TF32_PRODUCTS),)
    return added


@triton.jit
def scaled(sums: tl.tuple, factor: tl.tensor) -> tl.tuple:
    """Multiplies sums (width, heads) by a factor for each head."""
    result = ()
    for part in tl.static_range(len(sums)):
        result += (sums[part] * factor[None, :],)
    return result


@triton.jit
def store_sums(
    matrix_ptr: tl.tensor, row: tl.tensor, mask: tl.tensor, sums: tl.tuple, WIDTHS: tl.constexpr, D: tl.constexpr
) -> None:
    """Rounds sums (width, heads), and stores each head's as a `row` of a contiguous matrix that is `D` wide."""
    for part in tl.static_range(len(sums)):
        columns = _columns_of(WIDTHS, part)[:, None]
        x = convert(sums[part], matrix_ptr.dtype.element_ty)
        tl.store(matrix_ptr + row.to(tl.int64)[None, :] * D + columns, x, mask[None, :] & (columns < D))


@triton.jit
def store_rows(matrix_ptr: tl.tensor, row: tl.tensor, mask: tl.tensor, x: tl.tensor, D: tl.constexpr) -> None:
    """Rounds a tile of one part, and stores it in each int64 `row` of a contiguous matrix that is `D` wide."""
    columns = tl.arange(0, x.shape[1])[None, :]
    tl.store(matrix_ptr + row * D + columns, convert(x, matrix_ptr.dtype.element_ty), mask & (columns < D))
