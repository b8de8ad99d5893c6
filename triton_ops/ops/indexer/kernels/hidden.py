"""Under a key mask, top-k may have to take hidden keys. They are dropped afterwards."""

import triton
import triton.language as tl

from triton_ops.device.pdl import pdl_wait
from triton_ops.ops.indexer.kernels.scores import from_ordered


@triton.jit
def drop_hidden_kernel(
    ordered_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    taken: tl.tensor,
    k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """ordered, columns (rows, taken) -> scores, indices (rows, k): the visible winners in their order, then padding."""
    pdl_wait()
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    scores_ptr, indices_ptr = scores_ptr + row * k, indices_ptr + row * k
    done, written = 0, 0
    while done < taken:
        ordered = tl.load(ordered_ptr + row * taken + done + lane, done + lane < taken, other=0)
        is_visible = ordered != 0
        position = written + tl.cumsum(is_visible.to(tl.int32)) - 1
        tl.store(scores_ptr + position, from_ordered(ordered), is_visible)
        tl.store(indices_ptr + position, tl.load(columns_ptr + row * taken + done + lane, is_visible), is_visible)
        done, written = done + BLOCK, written + tl.sum(is_visible.to(tl.int32))
    while written < k:
        tl.store(scores_ptr + written + lane, -float("inf"), written + lane < k)
        tl.store(indices_ptr + written + lane, -1, written + lane < k)
        written += BLOCK
