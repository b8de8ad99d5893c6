"""Drop: where nearly all of a row wins, in index order, it is copied without its few losers."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.loads import load_padded
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import Winners, parts_in, readable_length, row_and_part, start_of, store_winners, widened


@triton.jit
def _dropped_before(
    position: tl.tensor, least: tl.tensor, most: tl.tensor, last_ptr: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """The losers before the winner at each `position`, which are from `least` to `most`, by bisection.

    They are listed backwards from `last_ptr`, each by its distance from the row's last column.
    """
    found, left = tl.zeros_like(position) + least, most - least
    while left > 0:
        half = (left + 1) // 2
        loser = found + (half - 1)
        winners_before = n - 1 - tl.load(last_ptr - loser) - loser
        found, left = tl.where(winners_before <= position, found + half, found), left - half
    return found


@triton.jit
def drop_kernel(
    input_ptr: tl.tensor,
    losers_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    dst: Rows,
    ORDER: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """input (rows, n), losers (rows, n - k) -> values, indices (rows, k).

    Neighbouring threads take neighbouring positions, or `ACROSS` neighbouring rows. With losers, `ROWS` is 1.
    """
    pdl_wait(launch_dependents=False)
    row_tile, part = row_and_part(parts_in(dst.length, WIDTH))
    flat, first = tl.max_contiguous(tl.arange(0, ROWS * WIDTH), 1), widened(part, src.length) * WIDTH
    row = row_tile if ROWS == 1 else widened(row_tile, src.total) * ROWS + (flat % ROWS if ACROSS else flat // WIDTH)
    position = first + (flat // ROWS if ACROSS else flat % WIDTH)
    column = position
    if losers_ptr is not None:
        losers = src.length - dst.length
        last_ptr = losers_ptr + (row.to(tl.int64) + 1) * losers - 1
        ends = _dropped_before(first + tl.arange(0, 2) * (WIDTH - 1), 0, losers, last_ptr, src.length)
        column += _dropped_before(position, tl.min(ends), tl.max(ends), last_ptr, src.length)
    length = readable_length(src, lengths_ptr, lengths, row)
    values = load_padded(start_of(input_ptr, src, row), src, column, column < length, ORDER)
    store_winners(
        Winners(values_ptr, indices_ptr, row),
        dst,
        position,
        values,
        column,
        (row < src.total) & (position < dst.length),
    )
