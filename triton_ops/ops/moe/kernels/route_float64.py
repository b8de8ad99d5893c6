"""The router's choice among float64 logits, by the rules of `route.py`.

There a key shares one integer with its column. A 64-bit key leaves no bits for that, so each round here takes two
reductions: one for the best key, and one for the first column that has it. A key of 0 is out of the running.
"""

import triton
import triton.language as tl

from triton_ops.device.keys import float_of_key, largest, to_key
from triton_ops.device.layout import spread
from triton_ops.device.rounds import columns_of
from triton_ops.ops.moe.kernels.route_scores import unrounded_score


@triton.jit
def _take_best(keys: tl.tensor, columns: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The best key along `AXIS` and the last axis, its column, and the keys without it."""
    LAST: tl.constexpr = len(keys.shape) - 1
    best = tl.max(tl.max(keys, AXIS, keep_dims=True), LAST, keep_dims=True)
    column = tl.min(tl.min(tl.where(keys == best, columns, 2**30), AXIS, keep_dims=True), LAST, keep_dims=True)
    return best, column, tl.where(columns == column, 0, keys)


@triton.jit
def _choice_score(
    key: tl.tensor, peak: tl.tensor, inverse_sum: tl.tensor, BY_LOGIT: tl.constexpr, SCORE: tl.constexpr
) -> tl.tensor:
    value = float_of_key(key - 1, tl.float64)
    return unrounded_score(value, peak[None], inverse_sum[None], SCORE) if BY_LOGIT else value


@triton.jit
def _in_top_groups(
    keys: tl.tensor,
    top_groups: tl.tensor,
    group_top: tl.tensor,
    peak: tl.tensor,
    inverse_sum: tl.tensor,
    GROUPS: tl.constexpr,
    BY_LOGIT: tl.constexpr,
    SCORE: tl.constexpr,
) -> tl.tensor:
    """`keys` is (groups, depth, rows, span), and the result (groups, 1, rows, 1)."""
    SPAN: tl.constexpr = keys.shape[3]
    member = tl.arange(0, keys.shape[1])[None, :, None, None] * SPAN + tl.arange(0, SPAN)[None, None, None, :]
    first, _member, keys = _take_best(keys, member, 1)
    last, total, taken = first, _choice_score(first, peak, inverse_sum, BY_LOGIT, SCORE), 1
    while taken < group_top:
        last, _member, keys = _take_best(keys, member, 1)
        total, taken = total + _choice_score(last, peak, inverse_sum, BY_LOGIT, SCORE), taken + 1
    ranks, tie_breaks = to_key(total, largest()), tl.zeros_like(first) + 1
    if BY_LOGIT:
        IS_BOUNDED: tl.constexpr = SCORE == "softmax" or SCORE == "sigmoid"
        ranks = tl.where(group_top > 1, ranks, 0)
        tie_breaks = tl.where(total > group_top - 0.5, last, first) if IS_BOUNDED else first
    group = tl.arange(0, keys.shape[0])[:, None, None, None]
    left, taken = tl.where(group < GROUPS, ranks + 1, 0), 0
    while taken < top_groups:
        best = _take_best(tl.where(left == tl.max(left, 0, keep_dims=True), tie_breaks, 0), group, 0)[1]
        left, taken = tl.where(group == best, 0, left), taken + 1
    return left == 0


@triton.jit
def best_columns_in_float64(
    choice: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    top_groups: tl.tensor,
    group_top: tl.tensor,
    peak: tl.tensor,
    inverse_sum: tl.tensor,
    EXPERTS: tl.constexpr,
    BY_LOGIT: tl.constexpr,
    SCORE: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> tl.tensor:
    """Each token's k best columns by `choice`, a tile of logits or biased scores, laid out as by `best_columns`."""
    ROWS: tl.constexpr = choice.shape[1]
    SPAN: tl.constexpr = choice.shape[2]
    keys = tl.where(exists, to_key(choice, largest()) + 1, 0)
    if EXPERTS.groups > 1:
        PER_GROUP: tl.constexpr = EXPERTS.padded_per_group
        GROUPS: tl.constexpr = EXPERTS.groups
        grouped = tl.reshape(keys, (choice.shape[0] * SPAN // PER_GROUP, PER_GROUP // SPAN, ROWS, SPAN))
        is_eligible = _in_top_groups(grouped, top_groups, group_top, peak, inverse_sum, GROUPS, BY_LOGIT, SCORE)
        keys = tl.reshape(tl.where(is_eligible, grouped, 0), choice.shape)
    winners, position = tl.zeros((ROWS, POSITIONS), tl.int32), 0
    while position < k:
        _, column, keys = _take_best(keys, columns_of(keys), 0)
        winners = tl.where(tl.arange(0, POSITIONS)[None, :] == position, tl.reshape(column, (ROWS, 1)), winners)
        position += 1
    return spread(winners)
