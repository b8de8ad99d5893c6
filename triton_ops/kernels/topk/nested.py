"""Nested: pruning in separate launches, for when the maxima or the chosen chunks outgrow one program's registers.

Each of the two selections is then a top-k of its own. These kernels join them.
"""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.rows import aligned_start, at, readable_length, row_and_part, row_offset
from triton_ops.kernels.topk.loading import load_padded


@triton.jit
def _candidate_column(
    place: tl.tensor,
    mask: tl.tensor,
    row_start: tl.tensor,
    chunks_ptr: tl.tensor,
    src: Rows,
    k: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The column of each candidate, and whether a chunk holds it. Padding comes only last, where it loses every tie."""
    _, skew = aligned_start(row_start, src)
    slot = place + tl.where(tl.load(chunks_ptr) == 0, skew, 0)
    mask &= slot // CHUNK < k
    chunk = tl.load(chunks_ptr + slot // CHUNK, mask, other=0).to(slot.dtype)
    return chunk * CHUNK + slot % CHUNK - skew, mask


@triton.jit
def gather_kernel(
    input_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    k: tl.tensor,
    candidates: tl.tensor,
    ORDER: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lays a row's k chosen chunks end to end."""
    await_previous_launch()
    row, part = row_and_part(tl.cdiv(candidates, BLOCK))
    row, place = row.to(tl.int64), part.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row_start = input_ptr + row_offset(src, row)
    column, exists = _candidate_column(place, place < candidates, row_start, chunks_ptr + row * k, src, k, CHUNK)
    exists &= column < readable_length(src, lengths_ptr, lengths, row)
    tl.store(
        candidates_ptr + row * candidates + place,
        load_padded(row_start, src, column, exists, ORDER),
        place < candidates,
    )


@triton.jit
def renumber_kernel(
    input_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    src: Rows,
    dst: Rows,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Turns the result's indices among the candidates into columns of the row, in place."""
    await_previous_launch()
    k = dst.length
    row, part = row_and_part(tl.cdiv(k, BLOCK))
    row, place = row.to(tl.int64), part.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    index_ptr = at(indices_ptr + row_offset(dst, row), dst, place)
    winner = tl.load(index_ptr, place < k, other=0)
    column, _ = _candidate_column(
        winner, place < k, input_ptr + row_offset(src, row), chunks_ptr + row * k, src, k, CHUNK
    )
    tl.store(index_ptr, column, place < k)
