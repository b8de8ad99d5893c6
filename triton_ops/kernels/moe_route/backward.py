"""The gradient of `moe_route`. The scores are computed again from the logits, which is cheaper than storing them."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.elementwise.conversion import convert, float32_from_bits
from triton_ops.kernels.moe_route.scoring import for_each_place, row_sum, score, softmax_terms, weight_sum, winners_sum
from triton_ops.kernels.rows import at, row_length, start_of, widened
from triton_ops.kernels.topk.loading import load_padded
from triton_ops.kernels.topk.order import largest
from triton_ops.kernels.topk.rounds import tile_coordinates


@triton.jit
def _load_gradient(grad_ptr: tl.tensor, grads: Rows, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if grad_ptr is None:
        return tl.zeros(column.shape, tl.float32)
    else:
        return tl.load(at(start_of(grad_ptr, grads, row), grads, column), mask, other=0)


@triton.jit
def _through_score(grad: tl.tensor, scores: tl.tensor, mean: tl.tensor, SOFTMAX: tl.constexpr) -> tl.tensor:
    """From the scores' gradient to the logits'. `mean` is the sum of a row's gradients times its scores."""
    return (grad - mean) * scores if SOFTMAX else grad * (1 - scores) * scores


@triton.jit
def route_backward_kernel(
    weights_grad_ptr: tl.tensor,
    scores_grad_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    result_ptr: tl.tensor,
    scale: tl.tensor,
    weights_grads: Rows,
    scores_grads: Rows,
    src: Rows,
    chosen: Rows,
    dst: Rows,
    SOFTMAX: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    """Writes the whole tile as if no expert were chosen, and then the chosen ones again. A gradient may be None."""
    DTYPE: tl.constexpr = result_ptr.dtype.element_ty
    k, first_row = chosen.length, widened(tl.program_id(0), src.total) * ROWS
    row, start, lane = tile_coordinates(ROWS, BLOCK, SPAN)
    row, column, inside = first_row + row, start + lane, start + lane < row_length(src)
    x = load_padded(start_of(logits_ptr, src, row), src, column, inside, largest())
    x = tl.reshape(x, (BLOCK // SPAN, ROWS, SPAN))
    grad = tl.reshape(_load_gradient(scores_grad_ptr, scores_grads, row, column, inside), x.shape)
    peak, inverse_sum = softmax_terms(x)
    scores = score(x, peak, inverse_sum, SOFTMAX)

    token, place = first_row + tl.arange(0, ROWS * PLACES) // PLACES, tl.arange(0, ROWS * PLACES) % PLACES
    expert = tl.load(at(start_of(experts_ptr, chosen, token), chosen, place), place < k, other=0)
    own = tl.load(at(start_of(logits_ptr, src, token), src, expert))
    own = score(own, for_each_place(peak, PLACES), for_each_place(inverse_sum, PLACES), SOFTMAX)
    own_grad = _load_gradient(weights_grad_ptr, weights_grads, token, place, place < k) * float32_from_bits(scale)
    if NORMALIZE:
        total = weight_sum(own, k, PLACES)
        shared = for_each_place(winners_sum(own_grad * tl.div_rn(own, total), PLACES), PLACES)
        own_grad = tl.where(place < k, tl.div_rn(own_grad - shared, total), 0)

    mean = winners_sum(own_grad * own, PLACES)
    if scores_grad_ptr is not None:
        mean += row_sum(grad * scores)
    if SOFTMAX or scores_grad_ptr is not None:  # otherwise they are zeros, and the tile need not be read
        grad = _through_score(grad, scores, mean, SOFTMAX)
    stored = (column < row_length(dst)) & (row < src.total)
    tl.store(start_of(result_ptr, dst, row) + column, convert(tl.ravel(grad), DTYPE), stored)

    own_grad += _load_gradient(scores_grad_ptr, scores_grads, token, expert, place < k)
    own_grad = convert(_through_score(own_grad, own, for_each_place(mean, PLACES), SOFTMAX), DTYPE)
    tl.debug_barrier()  # another thread wrote these places first
    tl.store(start_of(result_ptr, dst, token) + expert, own_grad, (place < k) & (token < src.total))
