"""The logits at a few indices, for the ops that never hold them all. `device/matmul.py` gives those their partials."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.matmul import BLOCK_K
from triton_ops.device.portable import dot_accumulate
from triton_ops.device.rows import load_factors, load_rows, start_of, tile_positions
from triton_ops.device.runs import load_indices


@triton.jit
def chosen_scores_kernel(
    input_ptr: tl.tensor,
    table_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    src: Rows,
    table: Rows,
    biases: Rows,
    chosen: Rows,
    K_STEPS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """input (rows, d), table (n, d), bias (n,), indices (rows, k) -> scores (rows, k), with 0 for padding.

    They are the diagonal of a small matmul. A plain sum could round to another 16-bit float than the one in the
    softmax's total, and give a probability above 1.
    """
    DTYPE: tl.constexpr = input_ptr.dtype.element_ty
    lane = tl.arange(0, SLOTS)
    slot = tl.program_id(0).to(tl.int64) * SLOTS + lane
    row = slot // chosen.length
    index, is_class = load_indices(indices_ptr, chosen, row, slot % chosen.length, row < chosen.total, table.total)
    total = tl.zeros((SLOTS, SLOTS), tl.float32)
    for step in range(K_STEPS):
        columns = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        weight = load_rows(table_ptr, table, index[:, None], columns, is_class[:, None])
        total = dot_accumulate(total, load_rows(input_ptr, src, row[:, None], columns, is_class[:, None]), weight.T)
    scores = tl.sum(tl.where(lane[:, None] == lane[None, :], total, 0), 1)
    if bias_ptr is not None:
        scores += load_factors(bias_ptr, biases, tl.zeros_like(row), index, is_class, DTYPE)
    tl.store(scores_ptr + slot, convert(scores, scores_ptr.dtype.element_ty), row < chosen.total)


@triton.jit
def at_indices_kernel(
    slice_ptr: tl.tensor,
    list_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    part: Rows,
    chosen: Rows,
    first: tl.tensor,
    SCATTERS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """slice (rows, width) of the classes from `first` on, indices (rows, k) -> list (rows, k), or `SCATTERS` back.

    The first slice also clears the positions that are not its own, so that padding gets 0. With `positions`, the
    slice's rows are in their order.
    """
    row, position = tile_positions(chosen, ROWS, WIDTH)
    exists = (row < chosen.total) & (position < chosen.length)
    index, is_before_end = load_indices(indices_ptr, chosen, row, position, exists, first.to(tl.int64) + part.length)
    is_inside, position_ptr = is_before_end & (index >= first), list_ptr + row.to(tl.int64) * chosen.length + position
    if positions_ptr is not None:
        row = tl.load(positions_ptr + row, row < chosen.total, other=0)
    class_ptr = start_of(slice_ptr, part, row) + (index - first)
    if SCATTERS:
        tl.store(class_ptr, tl.load(position_ptr, is_inside), is_inside)
    else:
        is_cleared = exists & (tl.zeros_like(position) + first == 0)
        tl.store(position_ptr, tl.load(class_ptr, is_inside, other=0.0), is_inside | is_cleared)
