"""For each expert, the sum over its run of the outer products of two matrices' rows.

One program adds up a whole run for a tile of the result, so a long run would leave most of the GPU idle. Such a run is
left to a second launch, in pieces, whose float32 sums `add_pieces_kernel` then adds in their order.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.matmul import swizzled_tile
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.portable import dot_accumulate, pipelined_range
from triton_ops.ops.moe.kernels.row_tiles import pieces_in, row_tile_at, run_of
from triton_ops.ops.moe.kernels.tile_access import load_run, sources_of, store_run, zero_sums


@triton.jit
def _rows_of(
    offsets_ptr: tl.tensor, pieces_ptr: tl.tensor, matrix: tl.tensor, shortest: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the rows behind one matrix of the result: a piece, or a run that has no pieces."""
    if pieces_ptr is None:
        first, end = run_of(offsets_ptr, matrix)
        return first, tl.where(pieces_in(end - first, shortest) > 0, first, end)
    else:
        _, first, end = row_tile_at(pieces_ptr, matrix)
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
    """left (slots, M), right (slots, N) -> result (experts or pieces, M, N), each `left.T @ right` over its rows.

    One side may be `GATHERED` from the tokens by sources (slots,).
    """
    pdl_wait(launch_dependents=False)
    row_tiles, column_tiles = tl.cdiv(lefts.length, TILE.rows), tl.cdiv(rights.length, TILE.columns)
    tiles = (experts if pieces_ptr is None else tl.load(pieces_ptr)) * row_tiles * column_tiles
    for tile in pipelined_range(tl.program_id(0), tiles, tl.num_programs(0), flatten=TILE.is_persistent):
        matrix = tile // (row_tiles * column_tiles)
        row_tile, column_tile = swizzled_tile(tile % (row_tiles * column_tiles), row_tiles, column_tiles)
        first, end = _rows_of(offsets_ptr, pieces_ptr, matrix, shortest)
        total, steps = zero_sums(TILE.rows, TILE.columns), tl.maximum(tl.cdiv(end - first, TILE.block_k), 1)
        tl.assume(steps > 0)
        # Sources are read a step ahead. Otherwise Triton spends half of the pipeline's stages on them.
        sources = sources_of(sources_ptr, first, end, TILE.block_k)
        for step in pipelined_range(0, steps, 1, flatten=False):
            row = first + step * TILE.block_k
            own = row + tl.arange(0, TILE.block_k)
            a = load_run(left, lefts, sources if GATHERED == "left" else own, row, end, row_tile * TILE.rows, TILE.rows)
            column = column_tile * TILE.columns
            b = load_run(right, rights, sources if GATHERED == "right" else own, row, end, column, TILE.columns)
            sources = sources_of(sources_ptr, row + TILE.block_k, end, TILE.block_k)
            total = dot_accumulate(total, a.T, b, TILE.in_tf32)
        top = matrix * lefts.length
        store_run(result, dst, top + row_tile * TILE.rows, top + lefts.length, column_tile * TILE.columns, total)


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
    """sums (pieces, numel) -> the matrices of the long runs in result (experts, numel), `BLOCK` elements a program."""
    pdl_wait()
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    piece, pieces = tl.zeros((), tl.int32), tl.load(pieces_ptr)
    while piece < pieces:
        expert, _, _ = row_tile_at(pieces_ptr, piece)
        first, end = run_of(offsets_ptr, expert)
        total, last = tl.zeros((4, BLOCK), tl.float32), piece + pieces_in(end - first, shortest)
        while piece < last:
            own = piece + tl.arange(0, 4)[:, None]
            total += tl.load(
                sums_ptr + own.to(tl.int64) * numel + position, (own < last) & (position < numel), other=0.0
            )
            piece = tl.minimum(piece + 4, last)
        sums = convert(tl.sum(total, 0), result_ptr.dtype.element_ty)
        tl.store(result_ptr + expert.to(tl.int64) * numel + position, sums, position < numel)
