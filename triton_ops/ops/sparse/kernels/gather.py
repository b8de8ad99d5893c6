"""Matmuls that read only the chosen rows of a table: `sparse_matmul` and `gather_linear`.

A program holds `ROWS` rows of the indices, `SLOTS` slots of each, and `WIDTH` columns of the table's row for each slot.
Neighbouring programs take other rows but the same columns, so that a column tile of the table can stay in the L2 cache.
Axis 1 of the grid shares out the terms of each sum. Where it has several parts, `add_parts_kernel` follows.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.rows import at, load_factors, parts_in, row_and_part, row_length, start_of, widened
from triton_ops.device.runs import load_indices, nan_from


@triton.jit
def tile_of(height: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows among `height`, along the first of three axes, and the number of its column tile."""
    column_tile, row_tile = row_and_part(parts_in(height, ROWS))
    return widened(row_tile, height) * ROWS + tl.arange(0, ROWS)[:, None, None], column_tile


@triton.jit
def columns_in_tile(rows: Rows, column_tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return widened(column_tile, rows.length) * WIDTH + tl.arange(0, WIDTH)[None, None, :]


@triton.jit
def store_sums(
    result_ptr: tl.tensor, dst: Rows, row: tl.tensor, columns: tl.tensor, sums: tl.tensor, mask: tl.tensor
) -> None:
    """Rounds the sums, once. Streaming stores leave the L2 cache to the rows being read."""
    sums = convert(sums, result_ptr.dtype.element_ty)
    tl.store(
        at(start_of(result_ptr, dst, row), dst, columns), sums, mask & (columns < row_length(dst)), cache_modifier=".cs"
    )


@triton.jit
def _own_terms(terms: tl.tensor, share: tl.tensor, STEP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first term and the end of this part's terms, where each part has a `share` of so many steps."""
    most = widened(share, terms) * STEP
    first = tl.program_id(1) * most
    return first, first + tl.minimum(terms - first, most)


@triton.jit
def sparse_matmul_kernel(
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    table_ptr: tl.tensor,
    result_ptr: tl.tensor,
    weights: Rows,
    chosen: Rows,
    table: Rows,
    dst: Rows,
    share: tl.tensor,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """values, indices (rows, k), table (n, d) -> result (parts * rows, d).

    Both factors of a padding slot are loaded as zeros, so that an infinite value cannot make a NaN.
    """
    row, column_tile = tile_of(chosen.total, ROWS)
    columns, is_row = columns_in_tile(table, column_tile, WIDTH), row < chosen.total
    total = tl.zeros((ROWS, 1, WIDTH), tl.float32)
    done, end = _own_terms(chosen.length, share, SLOTS)
    while done < end:
        slot = done + tl.arange(0, SLOTS)[None, :, None]
        index, is_real = load_indices(indices_ptr, chosen, row, slot, is_row & (slot < end), table.total)
        factors = load_factors(table_ptr, table, index, columns, is_real, DTYPE)
        values = 1.0 if values_ptr is None else load_factors(values_ptr, weights, row, slot, is_real, DTYPE)
        total += tl.sum(factors * nan_from(table.total, index, values), 1, keep_dims=True)
        done += SLOTS
    row += widened(tl.program_id(1), dst.total) * chosen.total
    store_sums(result_ptr, dst, row, columns, total, is_row)


@triton.jit
def gather_linear_kernel(
    input_ptr: tl.tensor,
    table_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    slot_rows_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    result_ptr: tl.tensor,
    src: Rows,
    table: Rows,
    chosen: Rows,
    biases: Rows,
    dst: Rows,
    share: tl.tensor,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """input (rows, d), table (n, d), indices (rows, k), bias (n,) -> result (parts * rows, k).

    Here a column tile holds slots, and the loop goes over d. A thread keeps one sum for each vector that it loads. One
    for each element would leave registers for half the programs. Each ragged slot counts as a row with k = 1, and
    slot_rows (rows,) says which of the input's it belongs to.
    """
    VECTOR: tl.constexpr = min(table.align, WIDTH)
    row, column_tile = tile_of(chosen.total, ROWS)
    slot, is_row = widened(column_tile, chosen.length) * SLOTS + tl.arange(0, SLOTS)[None, :, None], row < chosen.total
    index, is_real = load_indices(indices_ptr, chosen, row, slot, is_row & (slot < chosen.length), table.total)
    source, has_source = row, is_row
    if slot_rows_ptr is not None:
        source, has_source = tl.load(slot_rows_ptr + row, is_row, other=0), is_real
    total = tl.zeros((ROWS, SLOTS, WIDTH // VECTOR), tl.float32)
    done, end = _own_terms(table.length, share, WIDTH)
    while done < end:
        columns = columns_in_tile(table, done // WIDTH, WIDTH)
        terms = load_factors(table_ptr, table, index, columns, is_real, DTYPE)
        terms *= load_factors(input_ptr, src, source, columns, has_source, DTYPE)
        total += tl.sum(tl.reshape(terms, (ROWS, SLOTS, WIDTH // VECTOR, VECTOR)), 3)
        done += WIDTH
    scores = tl.sum(total, 2, keep_dims=True)
    if bias_ptr is not None:
        scores += load_factors(bias_ptr, biases, tl.zeros_like(row), index, is_real & (tl.program_id(1) == 0), DTYPE)
    row += widened(tl.program_id(1), dst.total) * chosen.total
    store_sums(result_ptr, dst, row, slot, tl.where(is_real, scores, nan_from(table.total, index, 0.0)), is_row)


@triton.jit
def add_parts_kernel(
    parts_ptr: tl.tensor, result_ptr: tl.tensor, numel: tl.tensor, parts: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """parts (parts, numel) -> result (numel,), which ends a split-K sum in a fixed order."""
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total, done = tl.zeros((8, BLOCK), tl.float32), 0
    while done < parts:
        part = done + tl.arange(0, 8)[:, None]
        total += tl.load(
            parts_ptr + part.to(tl.int64) * numel + position, (part < parts) & (position < numel), other=0.0
        )
        done += 8
    tl.store(result_ptr + position, convert(tl.sum(total, 0), result_ptr.dtype.element_ty), position < numel)
