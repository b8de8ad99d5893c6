"""Planes: one program holds whole rows, and finds all the ranks that are wanted of them."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.rows import row_length, start_of, widened
from triton_ops.kernels.thresholds.planes import (
    among_all,
    by_word,
    count_in_rows,
    narrow,
    planes_of,
    slots_by_order,
    slots_of,
)
from triton_ops.kernels.thresholds.ranks import ranks_of, store_found
from triton_ops.kernels.topk.collect import Winners
from triton_ops.kernels.topk.loading import load_padded
from triton_ops.kernels.topk.order import to_key


@triton.jit
def _count_numbers(planes: tl.tuple) -> tl.tensor:
    """Among the smallest, only NaNs and padding have the key 0."""
    nonzero = planes[0]
    for bit in tl.static_range(1, len(planes)):
        nonzero |= planes[bit]
    return count_in_rows(nonzero)


@triton.jit
def planes_kernel(
    input_ptr: tl.tensor,
    ks_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    k: tl.tensor,
    src: Rows,
    ks: Rows,
    dst: Rows,
    ORDER: tl.constexpr,
    PAIR: tl.constexpr,
    NAN_WINS: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """With `NAN_WINS`, a row that has a NaN gives the first one, whatever the rank.

    Where rows are few, the programs along the grid's second axis share out a row's groups of ranks.
    """
    await_previous_launch()
    first_row, n = widened(tl.program_id(0), src.total) * ROWS, src.length
    row, column = slots_of(ROWS, WORDS, src.align, ACROSS)
    x = load_padded(start_of(input_ptr, src, first_row + row), src, column, column < row_length(src), ORDER)
    planes = planes_of(by_word(to_key(x, ORDER), ROWS, src.align, ACROSS), x.dtype.primitive_bitwidth)
    if NAN_WINS:
        numbers = _count_numbers(planes)

    row = first_row + tl.arange(0, ROWS)[:, None]
    row_start, winners = start_of(input_ptr, src, row), Winners(values_ptr, indices_ptr, row)
    place = tl.program_id(1) * (1 + PAIR)
    while place < dst.length:
        rank, following = ranks_of(k, ks_ptr, ks, row, place // (1 + PAIR), n)
        if NAN_WINS:
            rank, following = tl.where(numbers < n, numbers + 1, rank), tl.where(numbers < n, numbers + 1, following)
        searches = (among_all(planes, rank), among_all(planes, following)) if PAIR else (among_all(planes, rank),)
        columns = slots_by_order(narrow(planes, searches), src.align)
        for each in tl.static_range(len(columns)):
            store_found(row_start, src, columns[each], winners, dst, place + each)
        place += tl.num_programs(1) * (1 + PAIR)
