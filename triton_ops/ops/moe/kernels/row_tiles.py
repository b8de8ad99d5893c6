"""Cuts the runs into row tiles that have one expert each, which schedules a grouped GEMM with no help from the host.

A list holds their number, and then the expert, the first row and the end of each.
"""

import triton
import triton.language as tl

from triton_ops.device.pdl import pdl_wait

FIELDS = tl.constexpr(3)


@triton.jit
def run_of(offsets_ptr: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first row and the end of an expert's run."""
    return tl.load(offsets_ptr + expert - 1, expert > 0, other=0), tl.load(offsets_ptr + expert)


@triton.jit
def row_tile_at(row_tiles_ptr: tl.tensor, row_tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    entry_ptr = row_tiles_ptr + 1 + FIELDS * row_tile.to(tl.int64)
    return tl.load(entry_ptr), tl.load(entry_ptr + 1), tl.load(entry_ptr + 2)


@triton.jit
def pieces_in(length: tl.tensor, shortest: tl.tensor) -> tl.tensor:
    """A run that holds `shortest` rows twice or more is cut into as many equal *pieces*. Any other has none."""
    return tl.where(length >= 2 * shortest, length // shortest, 0)


@triton.jit
def _row_tiles_in(length: tl.tensor, height: tl.tensor, ARE_PIECES: tl.constexpr) -> tl.tensor:
    return pieces_in(length, height) if ARE_PIECES else tl.cdiv(length, height)


@triton.jit
def row_tiles_kernel(
    offsets_ptr: tl.tensor, row_tiles_ptr: tl.tensor, height: tl.tensor, ARE_PIECES: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """offsets (experts,) -> row_tiles (1 + 3 * most,).

    A program counts the row tiles of the experts before its own, and lists its own after those.
    """
    pdl_wait()
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    before, done = 0, 0
    while done < expert:
        starts, ends = run_of(offsets_ptr, tl.minimum(done + lane, expert))
        before += tl.sum(tl.where(done + lane < expert, _row_tiles_in(ends - starts, height, ARE_PIECES), 0))
        done += BLOCK
    start, end = run_of(offsets_ptr, expert)
    count, done = _row_tiles_in(end - start, height, ARE_PIECES), 0
    length = tl.cdiv(end - start, tl.maximum(count, 1)) if ARE_PIECES else height
    while done < count:
        entry_ptr, exists = row_tiles_ptr + 1 + FIELDS * (before + done + lane).to(tl.int64), done + lane < count
        first = tl.minimum(start + (done + lane) * length, end)
        tl.store(entry_ptr, expert, exists)
        tl.store(entry_ptr + 1, first, exists)
        tl.store(entry_ptr + 2, tl.minimum(first + length, end), exists)
        done += BLOCK
    tl.store(row_tiles_ptr, before + count, expert == tl.num_programs(0) - 1)
