"""The gradient of `moe_route`. The scores are computed again from the logits, which is cheaper than storing them."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert, float32_from_bits
from triton_ops.device.keys import largest
from triton_ops.device.loads import load_padded
from triton_ops.device.rounds import tile_coordinates
from triton_ops.device.rows import at, row_length, start_of, widened
from triton_ops.device.runs import nan_from
from triton_ops.ops.moe.kernels import route_scores
from triton_ops.ops.moe.kernels.route_scores import for_each_position, is_kept, through_score, winners_sum


@triton.jit
def _load_gradient(grad_ptr: tl.tensor, grads: Rows, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if grad_ptr is None:
        return tl.zeros(column.shape, tl.float32)
    else:
        return tl.load(at(start_of(grad_ptr, grads, row), grads, column), mask, other=0)


@triton.jit
def _added_by_expert(grad: tl.tensor, expert: tl.tensor, k: tl.tensor, POSITIONS: tl.constexpr) -> tl.tensor:
    """Each position gets the sum over its token's positions that have the same expert."""
    total, done = tl.zeros_like(grad), 0
    while done < k:
        is_next = tl.arange(0, grad.numel) % POSITIONS == done
        its_expert = for_each_position(winners_sum(tl.where(is_next, expert, 0), POSITIONS), POSITIONS)
        its_grad = for_each_position(winners_sum(tl.where(is_next, grad, 0), POSITIONS), POSITIONS)
        total += tl.where(its_expert == expert, its_grad, 0)
        done += 1
    return total


@triton.jit
def route_backward_kernel(
    weights_grad_ptr: tl.tensor,
    scores_grad_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    result_ptr: tl.tensor,
    scale: tl.tensor,
    weights_grads: Rows,
    scores_grads: Rows,
    src: Rows,
    chosen: Rows,
    masks: Rows,
    dst: Rows,
    SCORE: tl.constexpr,
    MAY_REPEAT: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    """weights_grad, experts (tokens, k), scores_grad, logits (tokens, experts) -> result (tokens, experts).

    It writes the whole tile as if no expert were chosen, and then the chosen ones again. A gradient may be None.
    """
    DTYPE: tl.constexpr = result_ptr.dtype.element_ty
    k, first_row = chosen.length, widened(tl.program_id(0), src.total) * ROWS
    row, start, lane = tile_coordinates(ROWS, BLOCK, SPAN)
    row, column, inside = first_row + row, start + lane, start + lane < row_length(src)
    x = load_padded(start_of(logits_ptr, src, row), src, column, inside, largest())
    x = tl.reshape(x, (BLOCK // SPAN, ROWS, SPAN))
    grad = tl.reshape(_load_gradient(scores_grad_ptr, scores_grads, row, column, inside), x.shape)
    peak, inverse_sum = route_scores.softmax_terms(x)
    scores = route_scores.score(x, peak, inverse_sum, SCORE)

    token = first_row + tl.arange(0, ROWS * POSITIONS) // POSITIONS
    position = tl.arange(0, ROWS * POSITIONS) % POSITIONS
    expert = tl.load(at(start_of(experts_ptr, chosen, token), chosen, position), position < k, other=-1).to(tl.int32)
    if MAY_REPEAT:  # only a replay can name an expert past the end, which makes its token's gradient NaN
        fault = winners_sum(nan_from(src.length, expert, tl.zeros(expert.shape, tl.float32)), POSITIONS)
        expert = tl.where(expert < src.length, expert, -1)
    is_real = expert >= 0
    own = tl.load(at(start_of(logits_ptr, src, token), src, tl.maximum(expert, 0)))
    own = tl.where(
        is_real,
        route_scores.score(
            own,
            for_each_position(peak, POSITIONS),
            for_each_position(inverse_sum, POSITIONS),
            SCORE,
        ),
        0,
    )
    own_grad = _load_gradient(weights_grad_ptr, weights_grads, token, position, is_real) * float32_from_bits(scale)
    if NORMALIZE:
        total = route_scores.weight_sum(own, is_real, POSITIONS)
        shared = for_each_position(winners_sum(own_grad * tl.div_rn(own, total), POSITIONS), POSITIONS)
        own_grad = tl.where(is_real, tl.div_rn(own_grad - shared, total), 0)

    mean = winners_sum(own_grad * own, POSITIONS)
    if scores_grad_ptr is not None:
        mean += route_scores.row_sum(grad * scores)
    if SCORE == "softmax" or scores_grad_ptr is not None:  # otherwise they are zeros, and the tile need not be read
        grad = through_score(grad, scores, mean, SCORE)
    grad = tl.ravel(tl.where(fault == 0, grad, fault) if MAY_REPEAT else grad)
    if mask_ptr is not None:
        grad = tl.where(is_kept(mask_ptr, masks, row), grad, 0)
    stored = (column < row_length(dst)) & (row < src.total)
    tl.store(start_of(result_ptr, dst, row) + column, convert(grad, DTYPE), stored)

    if MAY_REPEAT:
        own_grad = _added_by_expert(own_grad, expert, k, POSITIONS) + for_each_position(fault, POSITIONS)
    own_grad += _load_gradient(scores_grad_ptr, scores_grads, token, expert, is_real)
    own_grad = convert(through_score(own_grad, own, for_each_position(mean, POSITIONS), SCORE), DTYPE)
    tl.debug_barrier()  # another thread wrote these positions first
    tl.store(start_of(result_ptr, dst, token) + expert, own_grad, is_real & (token < src.total))
