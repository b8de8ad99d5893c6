"""Planes: one program holds whole rows, and finds all the ranks that are wanted of them."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.portable import prefetch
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
from triton_ops.kernels.topk.order import as_key, smallest, to_key


@triton.jit
def _smallest_floats(planes: tl.tuple, DTYPE: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    """From the planes of floats' own bits, those of keys that rank as `to_key`'s do, and which are no NaN.

    A word serves 32 elements, so this takes a third of the instructions.
    """
    FIRST_OF_FRACTION: tl.constexpr = len(planes) - DTYPE.fp_mantissa_width
    has_top_exponent, has_exponent, has_fraction = planes[1], planes[1], planes[FIRST_OF_FRACTION]
    for bit in tl.static_range(2, FIRST_OF_FRACTION):
        has_top_exponent, has_exponent = has_top_exponent & planes[bit], has_exponent | planes[bit]
    for bit in tl.static_range(FIRST_OF_FRACTION, len(planes)):
        has_fraction |= planes[bit]
    is_number, is_negative = (has_top_exponent & has_fraction) ^ 0xFFFFFFFF, planes[0] & (has_exponent | has_fraction)
    keys: tl.tuple = (is_negative & is_number,)
    for bit in tl.static_range(1, len(planes)):
        keys += ((planes[bit] ^ is_negative ^ 0xFFFFFFFF) & is_number,)
    return keys, is_number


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
    AHEAD: tl.constexpr,
) -> None:
    """With `NAN_WINS`, a row that has a NaN gives the first one, whatever the rank.

    Where rows are few, the programs along the grid's second axis share out a row's groups of ranks. A row that fills
    a multiprocessor leaves it nothing to load meanwhile, so it calls the one so many `AHEAD` into the cache.
    """
    await_previous_launch()
    first_row, n = widened(tl.program_id(0), src.total) * ROWS, src.length
    row, column = slots_of(ROWS, WORDS, src.align, ACROSS)
    x = load_padded(start_of(input_ptr, src, first_row + row), src, column, column < row_length(src), ORDER)
    if AHEAD:
        prefetch(start_of(input_ptr, src, first_row + AHEAD), n * (x.dtype.primitive_bitwidth // 8))
    if x.dtype.is_floating() and ORDER == smallest():
        planes = planes_of(by_word(as_key(x), ROWS, src.align, ACROSS), x.dtype.primitive_bitwidth)
        planes, is_number = _smallest_floats(planes, x.dtype)
        if NAN_WINS:
            numbers = count_in_rows(is_number)  # padding is a NaN
    else:
        planes = planes_of(by_word(to_key(x, ORDER), ROWS, src.align, ACROSS), x.dtype.primitive_bitwidth)

    row = first_row + tl.arange(0, ROWS)[:, None]
    row_start, winners = start_of(input_ptr, src, row), Winners(values_ptr, indices_ptr, row)
    place = tl.program_id(1) * (1 + PAIR)
    while place < dst.length:
        rank, following = ranks_of(k, ks_ptr, ks, row, place // (1 + PAIR), n)
        if NAN_WINS:
            rank, following = tl.where(numbers < n, numbers + 1, rank), tl.where(numbers < n, numbers + 1, following)
        searches = (among_all(planes, rank), among_all(planes, following)) if PAIR else (among_all(planes, rank),)
        columns = slots_by_order(narrow(planes, searches), src.align)
        store_found(row_start, src, columns, winners, dst, place, PAIR)
        place += tl.num_programs(1) * (1 + PAIR)
