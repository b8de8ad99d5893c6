"""Tile: one program holds several short rows, and takes each row's best element k times."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.exponentials import capped, of_row, partials_of, store_partials
from triton_ops.kernels.layout import pinned, spread
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.rows import readable_length, start_of, widened
from triton_ops.kernels.topk.bitonic import log2
from triton_ops.kernels.topk.collect import Winners, store_winners
from triton_ops.kernels.topk.loading import load_across, load_padded
from triton_ops.kernels.topk.order import order_bits
from triton_ops.kernels.topk.rounds import best_columns, missed_any, rank, tile_coordinates


@triton.jit
def tile_kernel(
    input_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    src: Rows,
    lengths: Rows,
    dst: Rows,
    ORDER: tl.constexpr,
    SORTED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    PLACES: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Rounds on 32 bits cost a third of those on 64, but a 32-bit key leaves no room there for its column.

    So float32 drops low bits, and its winners are a guess. Equal keys stay equal and are taken in column order; hence
    the guess is the right set unless a better key was left out, and the whole keys then put it in order. A tile that
    guessed wrong repeats the rounds on 64 bits. int32, whose values differ mostly in their low bits, starts there.
    """
    await_previous_launch()
    DTYPE: tl.constexpr = input_ptr.dtype.element_ty
    k, first_row = dst.length, widened(tl.program_id(0), src.total) * ROWS

    if SIDE > 1:  # strided rows are read in vectors across the rows, and change threads in shared memory
        flat = tl.arange(0, BLOCK * ROWS // SIDE) * SIDE
        x = load_across(input_ptr, src, first_row + flat % ROWS, flat // ROWS, flat // ROWS < src.length, ORDER, SIDE)
        keys = spread(tl.permute(tl.reshape(order_bits(x, ORDER), (BLOCK // SPAN, SPAN, ROWS)), (0, 2, 1)))
        keys = pinned(tl.reshape(keys, (BLOCK // SPAN, ROWS, SPAN)))
    else:
        row, start, lane = tile_coordinates(ROWS, BLOCK, SPAN)
        column, length = start + lane, readable_length(src, lengths_ptr, lengths, first_row + row)
        x = load_padded(start_of(input_ptr, src, first_row + row), src, column, column < length, ORDER)
        if partials_ptr is not None:
            row = first_row + tl.arange(0, ROWS)[:, None]
            logits = tl.reshape(capped(x, column < length, softcap), (BLOCK // SPAN, ROWS, SPAN))
            partials = partials_of(logits, of_row(inverse_temperature, row, src.total))
            store_partials(partials_ptr, row, 0, 1, partials, row < src.total)
        keys = order_bits(x, ORDER)
    keys = tl.reshape(keys, (BLOCK // SPAN, ROWS, SPAN))

    if DTYPE == tl.float32:
        winners = best_columns(keys >> log2(BLOCK), k, PLACES)
    elif DTYPE.primitive_bitwidth == 32:
        winners = best_columns(keys.to(tl.uint64), k, PLACES)
    else:
        winners = best_columns(keys, k, PLACES)

    row, place = first_row + tl.arange(0, ROWS * PLACES) // PLACES, tl.arange(0, ROWS * PLACES) % PLACES
    row_start, length = start_of(input_ptr, src, row), readable_length(src, lengths_ptr, lengths, row)
    values = load_padded(row_start, src, winners, winners < length, ORDER)
    if DTYPE == tl.float32:
        if missed_any(keys, tl.reshape(order_bits(values, ORDER), (ROWS, PLACES)), k):
            winners = best_columns(keys.to(tl.uint64), k, PLACES)
            values = load_padded(row_start, src, winners, winners < length, ORDER)

    wanted = (row < src.total) & (place < k)
    if not SORTED:
        place = rank(-winners, k, PLACES)
    elif DTYPE == tl.float32:
        place = rank(order_bits(values, ORDER), k, PLACES)
    store_winners(Winners(values_ptr, indices_ptr, row), dst, place, values, winners, wanted)
