"""For each expert, the sum over its run of the outer products of two matrices' rows.

One program adds up a whole run for a tile of the result, so a long run would leave most of the GPU idle. Such a run is
left to a second launch, in pieces, whose float32 sums `add_pieces_kernel` then adds in their order.
"""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.elementwise.conversion import convert
from triton_ops.kernels.experts.bands import band_at, pieces_in, run_of
from triton_ops.kernels.experts.tiles import load_run, sources_of, store_run, zero_sums
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.portable import add_product, pipelined_range
from triton_ops.kernels.tile_product import band_and_stripe


@triton.jit
def _rows_of(
    offsets_ptr: tl.tensor, pieces_ptr: tl.tensor, matrix: tl.tensor, shortest: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Those behind one matrix of the result: a piece, or a run that has no pieces."""
    if pieces_ptr is None:
        first, end = run_of(offsets_ptr, matrix)
        return first, tl.where(pieces_in(end - first, shortest) > 0, first, end)
    else:
        _, first, end = band_at(pieces_ptr, matrix)
        return first, end


@triton.jit
def weight_gradient_kernel(
    left: tl.tensor,
    right: tl.tensor,
    sources_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    result: tl.tensor,
    lefts: Rows,
    rights: Rows,
    dst: Rows,
    experts: tl.tensor,
    shortest: tl.tensor,
    GATHERED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The result is a stack with `left.T @ right` for each expert, or for each piece. One side may be `GATHERED`."""
    await_previous_launch(LETS_NEXT_START=False)
    bands, stripes = tl.cdiv(lefts.length, TILE.rows), tl.cdiv(rights.length, TILE.columns)
    tiles = (experts if pieces_ptr is None else tl.load(pieces_ptr)) * bands * stripes
    for tile in pipelined_range(tl.program_id(0), tiles, tl.num_programs(0), flatten=TILE.is_persistent):
        matrix = tile // (bands * stripes)
        band, stripe = band_and_stripe(tile % (bands * stripes), bands, stripes)
        first, end = _rows_of(offsets_ptr, pieces_ptr, matrix, shortest)
        total, steps = zero_sums(TILE.rows, TILE.columns), tl.maximum(tl.cdiv(end - first, TILE.step), 1)
        tl.assume(steps > 0)
        # Sources are read a step ahead. Otherwise Triton spends half of the pipeline's stages on them.
        sources = sources_of(sources_ptr, first, end, TILE.step)
        for step in pipelined_range(0, steps, 1, flatten=False):
            row = first + step * TILE.step
            own = row + tl.arange(0, TILE.step)
            a = load_run(left, lefts, sources if GATHERED == "left" else own, row, end, band * TILE.rows, TILE.rows)
            column = stripe * TILE.columns
            b = load_run(right, rights, sources if GATHERED == "right" else own, row, end, column, TILE.columns)
            sources = sources_of(sources_ptr, row + TILE.step, end, TILE.step)
            total = add_product(total, a.T, b, TILE.in_tf32)
        top = matrix * lefts.length
        store_run(result, dst, top + band * TILE.rows, top + lefts.length, stripe * TILE.columns, total)


@triton.jit
def add_pieces_kernel(
    sums_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    result_ptr: tl.tensor,
    numel: tl.tensor,
    shortest: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes `BLOCK` elements of each long run's matrix."""
    await_previous_launch()
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    piece, pieces = tl.zeros((), tl.int32), tl.load(pieces_ptr)
    while piece < pieces:
        expert, _, _ = band_at(pieces_ptr, piece)
        first, end = run_of(offsets_ptr, expert)
        total, last = tl.zeros((4, BLOCK), tl.float32), piece + pieces_in(end - first, shortest)
        while piece < last:
            own = piece + tl.arange(0, 4)[:, None]
            total += tl.load(sums_ptr + own.to(tl.int64) * numel + place, (own < last) & (place < numel), other=0.0)
            piece = tl.minimum(piece + 4, last)
        sums = convert(tl.sum(total, 0), result_ptr.dtype.element_ty)
        tl.store(result_ptr + expert.to(tl.int64) * numel + place, sums, place < numel)
