"""Sorts more winners than one program holds: a launch sorts runs of them, and each later launch merges pairs of runs.

The winners come in index order and every step is stable, so ties go to the lowest index.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.keys import exceeds, to_key
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import Winners, parts_in, readable_length, row_and_part, row_offset, store_winners
from triton_ops.device.smem import program_smem
from triton_ops.ops.topk.kernels.finish import Source, sort_all


@triton.jit
def sort_runs_kernel(
    input_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    smem_fallback_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    dst: Rows,
    ORDER: tl.constexpr,
    WIDTH: tl.constexpr,
    BUCKETS: tl.constexpr,
    SMEM_BYTES: tl.constexpr,
) -> None:
    """Winners and their columns (rows, k) -> values, indices (rows, k), sorted in runs of `WIDTH`.

    With no `columns_ptr`, the winners are the whole row. With several runs, `dst` must be contiguous.
    """
    pdl_wait()
    row, run = row_and_part(tl.cdiv(dst.length, WIDTH))
    first, offset = run * WIDTH, row_offset(src, row)
    length = readable_length(src, lengths_ptr, lengths, row)
    source = Source(input_ptr + offset, length, None if columns_ptr is None else columns_ptr + offset, -first)
    count, winners = tl.minimum(dst.length - first, WIDTH), Winners(values_ptr + first, indices_ptr + first, row)
    sort_all(
        count, count, source, src, program_smem(smem_fallback_ptr, SMEM_BYTES), winners, dst, ORDER, WIDTH, BUCKETS
    )


@triton.jit
def merge_kernel(
    runs_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    dst: Rows,
    run: tl.tensor,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """runs, columns (rows, k) -> values, indices (rows, k), with each pair of runs merged.

    Each winner finds by bisection how many of the other run come before it. A `run` is a multiple of `BLOCK`.
    """
    pdl_wait()
    k = dst.length
    row, part = row_and_part(tl.cdiv(k, BLOCK))
    first, position = part * BLOCK, tl.max_contiguous(part * BLOCK + tl.arange(0, BLOCK), 1)
    runs_ptr += row.to(tl.int64) * k
    values = tl.load(runs_ptr + position, position < k)
    columns = tl.load(columns_ptr + row.to(tl.int64) * k + position, position < k)
    keys, is_later, other_first = to_key(values, ORDER), (first & run) != 0, (first ^ run) & -run
    others_ptr, others = runs_ptr + other_first, tl.maximum(tl.minimum(k - other_first, run), 0)

    # The answer lies from `found` to `found + left`. Ties come before a winner of the later run.
    found, left = tl.zeros((BLOCK,), tl.int32), others
    while left > 0:
        half = (left + 1) // 2
        is_before, is_possible = exceeds(
            tl.load(others_ptr + (half - 1) + found), keys - is_later.to(keys.dtype), ORDER
        )
        found, left = tl.where(is_before & is_possible, found + half, found), left - half
    found = tl.where(is_later & (keys == 0), others, found)
    store_winners(
        Winners(values_ptr, indices_ptr, row), dst, position - (first & run) + found, values, columns, position < k
    )


@triton.jit
def sort_keys_kernel(
    winners_ptr: tl.tensor, keys_ptr: tl.tensor, total: tl.tensor, ORDER: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """winners (total,) -> signed keys (total,) that ascend from best to worst, for the longest rows.

    `torch.sort` orders those. It cannot sort the values themselves, because it misplaces some NaNs.
    """
    pdl_wait()
    FLIP: tl.constexpr = (1 << (winners_ptr.dtype.element_ty.primitive_bitwidth - 1)) - 1
    start = tl.program_id(0).to(tl.int64) * BLOCK
    position = start + tl.arange(0, BLOCK)
    if start + BLOCK <= total:  # a mask would make the loads one element wide
        tl.store(keys_ptr + position, to_key(tl.load(winners_ptr + position), ORDER) ^ FLIP)
    else:
        tl.store(
            keys_ptr + position,
            to_key(tl.load(winners_ptr + position, position < total), ORDER) ^ FLIP,
            position < total,
        )


@triton.jit
def permute_kernel(
    winners_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    order_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    dst: Rows,
    BLOCK: tl.constexpr,
) -> None:
    """winners, columns and the order from `torch.sort`, all (rows, k) -> values, indices (rows, k)."""
    pdl_wait()
    k = dst.length
    row, part = row_and_part(parts_in(k, BLOCK))
    position = part.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row_start = row.to(tl.int64) * k
    source = tl.load(order_ptr + row_start + position, position < k, other=0)
    values, columns = tl.load(winners_ptr + row_start + source), tl.load(columns_ptr + row_start + source)
    store_winners(Winners(values_ptr, indices_ptr, row), dst, position, values, columns, position < k)
