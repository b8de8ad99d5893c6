"""A router's scores and weights, for its forward and its backward kernel. Shapes are those of `device/rounds.py`.

Sums are taken in one fixed order. A token's result therefore depends neither on the config nor on the other tokens.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device import portable
from triton_ops.device.conversion import at_least_float32
from triton_ops.device.layout import log2, spread
from triton_ops.device.rows import start_of
from triton_ops.device.unary import negative, reciprocal, sigmoid, softplus, square_root


@triton.jit
def row_sum(x: tl.tensor) -> tl.tensor:
    """Adds the second half of each row to the first until one element is left. `tl.sum` would go by the layout."""
    for _ in tl.static_range(log2(x.shape[0])):
        x = tl.sum(tl.reshape(x, (2, x.shape[0] // 2, x.shape[1], x.shape[2])), 0)
    for _ in tl.static_range(log2(x.shape[2])):
        x = tl.sum(tl.reshape(x, (1, x.shape[1], 2, x.shape[2] // 2)), 2)
    return x


@triton.jit
def winners_sum(x: tl.tensor, POSITIONS: tl.constexpr) -> tl.tensor:
    return row_sum(tl.reshape(x, (1, x.numel // POSITIONS, POSITIONS)))


@triton.jit
def for_each_position(per_row: tl.tensor, POSITIONS: tl.constexpr) -> tl.tensor:
    """A value for each row of a tile, laid out like its winners."""
    return spread(tl.broadcast_to(tl.reshape(per_row, (per_row.numel, 1)), (per_row.numel, POSITIONS)))


@triton.jit
def score(x: tl.tensor, peak: tl.tensor, inverse_sum: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """Returns float32 scores, with the same bits for a logit in the tile and for one read again as a winner."""
    return unrounded_score(x, peak, inverse_sum, SCORE).to(tl.float32)


@triton.jit
def unrounded_score(x: tl.tensor, peak: tl.tensor, inverse_sum: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """Returns the scores in float32, or in float64 for such logits."""
    x = at_least_float32(x)
    if SCORE == "softmax":
        return portable.exp(x - peak) * inverse_sum
    elif SCORE == "sigmoid":
        return sigmoid(x)
    elif SCORE == "sqrt_softplus":
        return square_root(softplus(x, tl.full((), 1, x.dtype), 20))
    else:
        return x


@triton.jit
def through_score(grad: tl.tensor, scores: tl.tensor, mean: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """Turns the scores' gradient into the logits'. `mean` is the sum of a row's gradients times its scores."""
    if SCORE == "softmax":
        return (grad - mean) * scores
    elif SCORE == "sigmoid":
        return grad * (1 - scores) * scores
    elif SCORE == "sqrt_softplus":  # the root's slope alone would overflow where the softplus is tiny
        return grad * tl.where(scores == 0, 0, tl.div_rn(portable.expm1(negative(scores * scores)), -2 * scores))
    else:
        return grad


@triton.jit
def is_kept(mask_ptr: tl.tensor, masks: Rows, token: tl.tensor) -> tl.tensor:
    return tl.load(start_of(mask_ptr, masks, token)) != 0


@triton.jit
def softmax_terms(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What `score` needs for each row. For other scores they go unused, and the compiler drops them."""
    x = at_least_float32(x)
    peak = tl.max(tl.max(x, 0, keep_dims=True), 2, keep_dims=True)
    return peak, reciprocal(row_sum(portable.exp(x - peak)))


@triton.jit
def weight_sum(scores: tl.tensor, is_real: tl.tensor, POSITIONS: tl.constexpr) -> tl.tensor:
    """What normalises each winner. As in DeepSeek-V3, a tiny term keeps scores that all underflow from giving NaN."""
    return for_each_position(winners_sum(tl.where(is_real, scores, 0), POSITIONS), POSITIONS) + 1e-20
