"""Sorts more winners than one program holds: a launch sorts runs of them, and each later launch merges pairs of runs.

The winners come in index order and every step is stable, so ties go to the lowest index.
"""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.room import own_room
from triton_ops.kernels.rows import readable_length, row_and_part, row_offset
from triton_ops.kernels.topk.collect import Source, Winners, store_winners
from triton_ops.kernels.topk.finish import sort_all
from triton_ops.kernels.topk.order import exceeds, to_key


@triton.jit
def sort_runs_kernel(
    input_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    rooms_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    dst: Rows,
    ORDER: tl.constexpr,
    WIDTH: tl.constexpr,
    BUCKETS: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    """With no `columns_ptr`, the winners are the whole row. With several runs, `dst` must be contiguous."""
    await_previous_launch()
    row, run = row_and_part(tl.cdiv(dst.length, WIDTH))
    first, offset = run * WIDTH, row_offset(src, row)
    length = readable_length(src, lengths_ptr, lengths, row)
    source = Source(input_ptr + offset, length, None if columns_ptr is None else columns_ptr + offset, -first)
    count, winners = tl.minimum(dst.length - first, WIDTH), Winners(values_ptr + first, indices_ptr + first, row)
    sort_all(count, count, source, src, own_room(rooms_ptr, ROOM), winners, dst, ORDER, WIDTH, BUCKETS)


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
    """Each winner finds by bisection how many of the other run come before it. A `run` is a multiple of `BLOCK`."""
    await_previous_launch()
    k = dst.length
    row, part = row_and_part(tl.cdiv(k, BLOCK))
    first, place = part * BLOCK, tl.max_contiguous(part * BLOCK + tl.arange(0, BLOCK), 1)
    runs_ptr += row.to(tl.int64) * k
    values = tl.load(runs_ptr + place, place < k)
    columns = tl.load(columns_ptr + row.to(tl.int64) * k + place, place < k)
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
    store_winners(Winners(values_ptr, indices_ptr, row), dst, place - (first & run) + found, values, columns, place < k)
