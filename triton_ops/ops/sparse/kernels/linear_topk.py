"""`linear_topk`: the best score of each chunk of the table's rows, and then all the scores of the k best chunks.

A row's k best scores lie in its k best chunks, where ties between chunks go to the lowest. So the first matmul stores
only each chunk's best, a top-k picks the chunks, the second matmul computes those again, and a top-k finishes. Nothing
is guessed. Rounding keeps the order of two numbers, so the best of a chunk may be taken before it is rounded.

Both matmuls must give a score the same bits. `device/matmul.py` says why they do.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.matmul import BLOCK_K, scores_from
from triton_ops.device.portable import dot_accumulate
from triton_ops.device.rows import load_rows, tile_positions
from triton_ops.device.runs import later_piece, run_of


@triton.jit
def rescore_kernel(
    input_ptr: tl.tensor,
    table_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    src: Rows,
    table: Rows,
    biases: Rows,
    slots: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ORDER: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    K_STEPS: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """input (rows, d), table (table rows, d), the runs of the chosen chunks -> candidates (rows, k, CHUNK).

    A program multiplies one of the `n` chunks with a piece of the run of rows that chose it. See `device/runs.py`. A
    row's k chunks are laid end to end in ascending order, so ties among its candidates still go to the lowest index.
    """
    DTYPE: tl.constexpr = input_ptr.dtype.element_ty
    chunk = tl.program_id(0).to(tl.int64)
    if chunk < n:
        first, count = run_of(starts_ptr, chunk, n)
    else:
        chunk, first, _, count = later_piece(keys_ptr, starts_ptr, chunk - n, slots, n, ROWS)
    if count > 0:
        position = tl.arange(0, ROWS)[:, None]
        slot = tl.load(order_ptr + first + position, position < count, other=0).to(slots.dtype)
        index = chunk * CHUNK + tl.arange(0, CHUNK)[:, None]
        total = tl.zeros((ROWS, CHUNK), tl.float32)
        for step in range(K_STEPS):
            columns = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            weight = load_rows(table_ptr, table, index, columns, index < table.total)
            total = dot_accumulate(total, load_rows(input_ptr, src, slot // k, columns, position < count), weight.T)
        scores = scores_from(total, bias_ptr, biases, chunk * CHUNK, DTYPE, ORDER, IS_RAGGED)
        scores = convert(scores, candidates_ptr.dtype.element_ty)
        tl.store(candidates_ptr + slot.to(tl.int64) * CHUNK + tl.arange(0, CHUNK)[None, :], scores, position < count)


@triton.jit
def _load_winners(
    indices_ptr: tl.tensor, dst: Rows, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The last top-k's indices, which are about to be replaced, with their rows, their pointers and their mask."""
    row, position = tile_positions(dst, ROWS, WIDTH)
    row, mask = row.to(tl.int64), (row < dst.total) & (position < dst.length)
    index_ptr = indices_ptr + row * dst.length + position
    winner = tl.load(index_ptr, mask, other=0)
    tl.debug_barrier()  # several threads may hold one element
    return winner, row, index_ptr, mask


@triton.jit
def join_chunks_kernel(
    indices_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    dst: Rows,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Turns indices (rows, k) among the scores of the chunks (rows, k) into rows of the table, in place."""
    winner, row, index_ptr, mask = _load_winners(indices_ptr, dst, ROWS, WIDTH)
    tl.store(index_ptr, tl.load(chunks_ptr + row * dst.length + winner // CHUNK, mask) * CHUNK + winner % CHUNK, mask)


@triton.jit
def join_slices_kernel(
    indices_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    dst: Rows,
    winners: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Turns indices (rows, k) into rows of the table, in place, given the slices' columns (rows, winners).

    Each slice of `width` scores gave k of those winners.
    """
    winner, row, index_ptr, mask = _load_winners(indices_ptr, dst, ROWS, WIDTH)
    tl.store(index_ptr, winner // dst.length * width + tl.load(columns_ptr + row * winners + winner, mask), mask)
