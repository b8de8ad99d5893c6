"""Nested: pruning in separate launches, for when the maxima or the chosen chunks outgrow one program's registers.

Each of the two selections is then a top-k of its own. These kernels join them.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.loads import load_padded
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import aligned_start, at, readable_length, row_and_part, row_offset


@triton.jit
def _candidate_column(
    position: tl.tensor,
    mask: tl.tensor,
    row_start: tl.tensor,
    chunks_ptr: tl.tensor,
    src: Rows,
    k: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The column of each candidate, and whether a chunk holds it. Padding comes only last, where it loses every tie."""
    _, skew = aligned_start(row_start, src)
    item = position + tl.where(tl.load(chunks_ptr) == 0, skew, 0)
    mask &= item // CHUNK < k
    chunk = tl.load(chunks_ptr + item // CHUNK, mask, other=0).to(item.dtype)
    return chunk * CHUNK + item % CHUNK - skew, mask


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
    """input (rows, n), chunks (rows, k) -> candidates (rows, k * CHUNK), the chosen chunks laid end to end."""
    pdl_wait()
    row, part = row_and_part(tl.cdiv(candidates, BLOCK))
    row, position = row.to(tl.int64), part.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row_start = input_ptr + row_offset(src, row)
    column, exists = _candidate_column(position, position < candidates, row_start, chunks_ptr + row * k, src, k, CHUNK)
    exists &= column < readable_length(src, lengths_ptr, lengths, row)
    tl.store(
        candidates_ptr + row * candidates + position,
        load_padded(row_start, src, column, exists, ORDER),
        position < candidates,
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
    """Turns indices (rows, k) among the candidates into columns of the row, in place, given chunks (rows, k)."""
    pdl_wait()
    k = dst.length
    row, part = row_and_part(tl.cdiv(k, BLOCK))
    row, position = row.to(tl.int64), part.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    index_ptr = at(indices_ptr + row_offset(dst, row), dst, position)
    winner = tl.load(index_ptr, position < k, other=0)
    column, _ = _candidate_column(
        winner, position < k, input_ptr + row_offset(src, row), chunks_ptr + row * k, src, k, CHUNK
    )
    tl.store(index_ptr, column, position < k)
