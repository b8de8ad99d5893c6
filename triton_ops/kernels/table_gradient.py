"""A table's gradient with no atomics: each of its rows adds up the run of slots that chose it, in a fixed order.

Real indices are skewed, so a long run is added up as a tree. See `runs.py` for the pieces.

    pieces_kernel           sums each later piece of PIECE slots
    long_pieces_kernel      sums each later piece of PIECE * PIECE slots, from those sums
    table_gradient_kernel   adds a run's first PIECE slots, the other pieces of its first long piece, and the long ones

Below 2**18 slots of one index, no program adds more than 3 * PIECE terms. The tiles are those of `sparse_products.py`.
"""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.portable import fma
from triton_ops.kernels.rows import load_rows
from triton_ops.kernels.runs import later_piece, run_of
from triton_ops.kernels.sparse_products import load_factors, store_sums, stripe_of, tile_of

PIECE = tl.constexpr(64)


@triton.jit
def terms_kernel(
    values_ptr: tl.tensor,
    order_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    weights: Rows,
    slots: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each sorted slot's row and value, which spares every stripe a division and a dependent load."""
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = position < slots
    slot = tl.load(order_ptr + position, mask, other=0)
    row = slot // weights.length
    tl.store(sources_ptr + position, row, mask)
    value = load_factors(values_ptr, weights, row, slot - row * weights.length, mask, DTYPE)
    tl.store(scales_ptr + position, value, mask)


@triton.jit
def _add_slots(
    total: tl.tensor,
    input_ptr: tl.tensor,
    src: Rows,
    sources_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """With no input it adds the values alone, which gives a bias's gradient."""
    done, longest = 0, tl.max(count)
    while done < longest:
        slot = done + tl.arange(0, total.shape[1])[None, :, None]
        scale = tl.load(scales_ptr + slot, slot < count, other=0.0)
        if input_ptr is None:
            total += scale
        else:
            row = tl.load(sources_ptr + slot, slot < count, other=0)
            total = fma(load_factors(input_ptr, src, row, columns, slot < count, DTYPE), scale, total)
        done += total.shape[1]
    return total


@triton.jit
def _add_sums(
    total: tl.tensor, sums_ptr: tl.tensor, sums: Rows, first: tl.tensor, count: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    done, longest = 0, tl.max(count)
    while done < longest:
        number = done + tl.arange(0, total.shape[1])[None, :, None]
        total += load_rows(sums_ptr, sums, first + number, columns, number < count)
        done += total.shape[1]
    return total


@triton.jit
def pieces_kernel(
    input_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    src: Rows,
    sums: Rows,
    slots: tl.tensor,
    n: tl.tensor,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    window, stripe = tile_of(sums.total, ROWS)
    columns, total = stripe_of(sums, stripe, WIDTH), tl.zeros((ROWS, SLOTS, WIDTH), tl.float32)
    _, first, count = later_piece(keys_ptr, starts_ptr, window, slots, n, PIECE)
    total = _add_slots(total, input_ptr, src, sources_ptr + first, scales_ptr + first, count, columns, DTYPE)
    store_sums(sums_ptr, sums, window, columns, tl.sum(total, 1, keep_dims=True), count > 0)


@triton.jit
def long_pieces_kernel(
    keys_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    long_sums_ptr: tl.tensor,
    sums: Rows,
    slots: tl.tensor,
    n: tl.tensor,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    window, stripe = tile_of(tl.cdiv(sums.total, PIECE), ROWS)
    columns, total = stripe_of(sums, stripe, WIDTH), tl.zeros((ROWS, SLOTS, WIDTH), tl.float32)
    _, first, count = later_piece(keys_ptr, starts_ptr, window, slots, n, PIECE * PIECE)
    total = _add_sums(total, sums_ptr, sums, first // PIECE, tl.cdiv(count, PIECE), columns)
    store_sums(long_sums_ptr, sums, window, columns, tl.sum(total, 1, keep_dims=True), count > 0)


@triton.jit
def table_gradient_kernel(
    input_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    long_sums_ptr: tl.tensor,
    result_ptr: tl.tensor,
    src: Rows,
    sums: Rows,
    dst: Rows,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The buffers of sums are None where there are too few slots for a second piece."""
    index, stripe = tile_of(dst.total, ROWS)
    columns, total = stripe_of(dst, stripe, WIDTH), tl.zeros((ROWS, SLOTS, WIDTH), tl.float32)
    start, length = run_of(starts_ptr, index, dst.total)
    count = tl.minimum(length, PIECE)
    total = _add_slots(total, input_ptr, src, sources_ptr + start, scales_ptr + start, count, columns, DTYPE)
    if sums_ptr is not None:
        pieces = (tl.maximum(length, 1) - 1) // PIECE  # after the first
        total = _add_sums(total, sums_ptr, sums, start // PIECE + 1, tl.minimum(pieces, PIECE - 1), columns)
        if long_sums_ptr is not None:
            total = _add_sums(total, long_sums_ptr, sums, start // (PIECE * PIECE) + 1, pieces // PIECE, columns)
    store_sums(result_ptr, dst, index, columns, tl.sum(total, 1, keep_dims=True), index < dst.total)
