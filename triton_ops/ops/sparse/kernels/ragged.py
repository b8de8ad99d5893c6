"""Ragged slots: flat values and indices, of which each row has the run that ends at its offset.

`flat_winners_kernel` makes that form. The other two kernels read it, and leave runs as `device/runs.py` has them, with
the rows as keys. So the kernels that add up a table's gradient also add up each row's run, however long it is.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import load_factors, start_of
from triton_ops.device.runs import count_below, load_indices, nan_from


@triton.jit
def flat_winners_kernel(
    winners_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Ascending winners (slots,) among all of the scores (rows, n) -> their columns (slots,), and offsets (rows,)."""
    pdl_wait()
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(indices_ptr + position, tl.load(winners_ptr + position, position < slots, other=0) % n, position < slots)
    if tl.program_id(0) * BLOCK < rows:
        tl.store(offsets_ptr + position, count_below(winners_ptr, (position + 1) * n, slots, step), position < rows)


@triton.jit
def row_starts_kernel(
    offsets_ptr: tl.tensor, starts_ptr: tl.tensor, offsets: Rows, slots: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """offsets (rows, 1) -> starts (rows + 1,), and after those whether the offsets fall or leave the slots.

    That is a mistake, and the first row then gets every slot, so that no later kernel reads out of bounds.
    """
    pdl_wait()
    mistakes, done = tl.zeros((BLOCK,), tl.int32), 0
    while done < offsets.total:
        row = done + tl.arange(0, BLOCK)
        start = tl.load(start_of(offsets_ptr, offsets, row - 1), row > 0, other=0).to(tl.int64)
        end = tl.load(start_of(offsets_ptr, offsets, row)).to(tl.int64)
        mistakes, done = mistakes | ((end < start) | (end > slots)).to(tl.int32), done + BLOCK
    is_mistake, done = tl.max(mistakes), 0
    while done <= offsets.total:
        row = done + tl.arange(0, BLOCK)
        start = tl.load(start_of(offsets_ptr, offsets, row - 1), row > 0, other=0).to(tl.int32)
        tl.store(starts_ptr + row, tl.where((is_mistake > 0) & (row > 0), slots, start), row <= offsets.total)
        done += BLOCK
    tl.store(starts_ptr + offsets.total + 1, is_mistake)


@triton.jit
def slot_rows_kernel(
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    weights: Rows,
    chosen: Rows,
    rows: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """starts (rows + 2,), indices and perhaps values (slots,) -> keys, sources and perhaps scales (slots,).

    A slot's key is its row, or `rows` if it follows the last run. Its source is its index into a table of `n` rows, -1
    for padding, or `n` for a mistake. With values, a mistake has the scale NaN and the source -1.
    """
    pdl_wait()
    slot, zero = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.zeros((), tl.int32)
    exists, row = slot < chosen.length, count_below(starts_ptr + 1, slot + 1, rows, step)
    index, _ = load_indices(indices_ptr, chosen, zero, slot, exists, n)
    index = tl.where(
        tl.load(starts_ptr + rows + 1) > 0, n, tl.where((row < rows) & (index >= 0), tl.minimum(index, n), -1)
    )
    if values_ptr is not None:
        values = load_factors(values_ptr, weights, zero, slot, exists & (index >= 0), DTYPE)
        tl.store(scales_ptr + slot, nan_from(n, index, values), exists)
        index = tl.where(index < n, index, -1)
    tl.store(keys_ptr + slot, row, exists)
    tl.store(sources_ptr + slot, index, exists)
