"""`moe_route`: scores, groups, selection and weights for a tile of tokens, all in registers.

Each group of experts is padded to a power of two of columns, so that groups are an axis of the tile. Columns ascend
with the experts, and so settle ties alike. Tiles have the shape that `device/rounds.py` describes.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from triton_ops.core.integers import ceil_pow2
from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert, float32_from_bits
from triton_ops.device.keys import float_of_key, largest, to_key
from triton_ops.device.layout import log2
from triton_ops.device.loads import load_padded
from triton_ops.device.rounds import best_columns, missed_any, rank, tile_coordinates
from triton_ops.device.rows import Winners, at, start_of, store_winners, widened
from triton_ops.device.runs import load_indices, nan_from
from triton_ops.ops.moe.kernels import route_scores
from triton_ops.ops.moe.kernels.route_float64 import best_columns_in_float64
from triton_ops.ops.moe.kernels.route_scores import for_each_position, is_kept

# Added to the keys of the experts that may be chosen. Even -inf then beats the others, in the bits that a guess keeps.
_ELIGIBLE = tl.constexpr(1 << 16)
_MOST_K_TO_GUESS = tl.constexpr(32)


@dataclass(frozen=True, repr=False)
class Experts:
    groups: int
    per_group: int

    @property
    def count(self) -> int:
        return self.groups * self.per_group

    @property
    def padded_per_group(self) -> int:
        return ceil_pow2(self.per_group)

    @property
    def padded_count(self) -> int:
        return ceil_pow2(self.groups) * self.padded_per_group

    def __repr__(self) -> str:
        return f"{self.groups}x{self.per_group}"  # goes into the names of functions


@triton.jit
def _expert_in(start: tl.tensor, lane: tl.tensor, EXPERTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the expert in column `start + lane`, and whether it exists. Adding `lane` last keeps loads wide."""
    group, member = start // EXPERTS.padded_per_group, start % EXPERTS.padded_per_group + lane
    return group * EXPERTS.per_group + member, (group < EXPERTS.groups) & (member < EXPERTS.per_group)


@triton.jit
def _choice_keys(
    logits: tl.tensor, scores: tl.tensor, bias_ptr: tl.tensor, biases: Rows, expert: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """With no bias the logits have the scores' order, and keep it where the scores round alike."""
    if bias_ptr is None:
        return to_key(convert(logits, tl.float32), largest())
    else:
        return to_key(scores + convert(tl.load(at(bias_ptr, biases, expert), exists), tl.float32), largest())


@triton.jit
def _choice_score(
    packed: tl.tensor, peak: tl.tensor, inverse_sum: tl.tensor, BY_LOGIT: tl.constexpr, SCORE: tl.constexpr
) -> tl.tensor:
    value = float_of_key((packed >> 32).to(tl.uint32), tl.float32)
    return route_scores.score(value, peak[None], inverse_sum[None], SCORE) if BY_LOGIT else value


@triton.jit
def _group_ranks(
    keys: tl.tensor,
    group_top: tl.tensor,
    peak: tl.tensor,
    inverse_sum: tl.tensor,
    BY_LOGIT: tl.constexpr,
    SCORE: tl.constexpr,
) -> tl.tensor:
    """Returns a key for each group's sum. `keys` is (groups, per thread, rows, span).

    A member is packed as  | key, 32 bits | member, 32 bits |  and a rank by logit as  | sum's key | decisive logit's
    key |
    """
    PER_THREAD: tl.constexpr = keys.shape[1]
    SPAN: tl.constexpr = keys.shape[3]
    member = tl.arange(0, PER_THREAD)[None, :, None, None] * SPAN + tl.arange(0, SPAN)[None, None, None, :]
    packed = (keys.to(tl.uint64) << 32) | member.to(tl.uint64)
    first = tl.max(tl.max(packed, 1, keep_dims=True), 3, keep_dims=True)
    last, total, taken = first, _choice_score(first, peak, inverse_sum, BY_LOGIT, SCORE), 1
    while taken < group_top:  # by rounds, as in `best_columns`
        last += tl.max(tl.max(packed - last, 1, keep_dims=True), 3, keep_dims=True)
        total, taken = total + _choice_score(last, peak, inverse_sum, BY_LOGIT, SCORE), taken + 1
    ranks = to_key(total, largest())
    if BY_LOGIT:
        # Equal sums go by the logit that rounding hid the most of: near a bound of 1 the lowest, else the highest.
        IS_BOUNDED: tl.constexpr = SCORE == "softmax" or SCORE == "sigmoid"
        decisive = (tl.where(total > group_top - 0.5, last, first) if IS_BOUNDED else first) >> 32
        ranks = (tl.where(group_top > 1, ranks, 0).to(tl.uint64) << 32) | decisive
    return ranks


@triton.jit
def _in_top_groups(ranks: tl.tensor, top_groups: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """Each round takes the first of the best groups that are left."""
    group = tl.arange(0, ranks.shape[0])[:, None, None, None]
    left, taken = tl.where(group < EXPERTS.groups, ranks + 1, 0), 0
    while taken < top_groups:
        is_best = left == tl.max(left, 0, keep_dims=True)
        left = tl.where(group == tl.min(tl.where(is_best, group, EXPERTS.groups), 0, keep_dims=True), 0, left)
        taken += 1
    return left == 0


@triton.jit
def _guessed_wrong(keys: tl.tensor, chosen: tl.tensor, k: tl.tensor, POSITIONS: tl.constexpr) -> tl.tensor:
    """Whether the winners, whose whole keys are `chosen`, are the wrong ones or in the wrong order."""
    position = tl.arange(0, chosen.numel) % POSITIONS
    misplaced = tl.max(((rank(chosen, k, POSITIONS) != position) & (position < k)).to(tl.int32)) > 0
    return misplaced | missed_any(keys, tl.reshape(chosen, (keys.shape[1], POSITIONS)), k)


@triton.jit
def route_kernel(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    replayed_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    scale: tl.tensor,
    src: Rows,
    biases: Rows,
    masks: Rows,
    replayed: Rows,
    dst: Rows,
    all_scores: Rows,
    top_groups: tl.tensor,
    group_top: tl.tensor,
    EXPERTS: tl.constexpr,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    """logits (tokens, experts), bias (experts,), mask (tokens,) -> weights, experts (tokens, k), scores (tokens,
    experts).

    Like `tile_kernel` it guesses from the keys' high bits, checks the guess, and if need be selects again. With
    replayed (tokens, k) it only weighs.
    """
    BLOCK: tl.constexpr = EXPERTS.padded_count
    k, first_row = dst.length, widened(tl.program_id(0), src.total) * ROWS
    row, start, lane = tile_coordinates(ROWS, BLOCK, SPAN)
    expert, exists = _expert_in(start, lane, EXPERTS)
    x = load_padded(start_of(logits_ptr, src, first_row + row), src, expert, exists, largest())
    x = tl.reshape(x, (BLOCK // SPAN, ROWS, SPAN))
    peak, inverse_sum = route_scores.softmax_terms(x)
    scores = tl.ravel(route_scores.score(x, peak, inverse_sum, SCORE))
    if scores_ptr is not None:
        shown = scores if mask_ptr is None else tl.where(is_kept(mask_ptr, masks, first_row + row), scores, 0)
        scores_row = start_of(scores_ptr, all_scores, first_row + row)
        tl.store(scores_row + expert, shown, exists & (first_row + row < src.total))

    keys = tl.where(exists, _choice_keys(tl.ravel(x), scores, bias_ptr, biases, expert, exists), 0)
    keys, eligible = tl.reshape(keys, x.shape), tl.reshape(exists, x.shape)
    if EXPERTS.groups > 1:
        grouped = tl.reshape(keys, (BLOCK // EXPERTS.padded_per_group, EXPERTS.padded_per_group // SPAN, ROWS, SPAN))
        ranks = _group_ranks(grouped, group_top, peak, inverse_sum, bias_ptr is None, SCORE)
        eligible &= tl.reshape(tl.broadcast_to(_in_top_groups(ranks, top_groups, EXPERTS), grouped.shape), x.shape)
    keys = tl.where(eligible, keys + _ELIGIBLE, 0)

    row, position = first_row + tl.arange(0, ROWS * POSITIONS) // POSITIONS, tl.arange(0, ROWS * POSITIONS) % POSITIONS
    row_start, is_real = start_of(logits_ptr, src, row), position < k
    tile_peak, tile_inverse_sum = peak, inverse_sum
    peak, inverse_sum = (
        for_each_position(peak, POSITIONS),
        for_each_position(inverse_sum, POSITIONS),
    )
    winners, weights, exactly = tl.zeros(position.shape, tl.int32), tl.zeros(position.shape, tl.float32), True
    if replayed_ptr is not None:  # the compiler drops the keys, here and in float64
        given, is_expert = load_indices(replayed_ptr, replayed, row, position, is_real, src.length)
        weights = route_scores.score(
            tl.load(at(row_start, src, tl.where(is_expert, given, 0))), peak, inverse_sum, SCORE
        )
        weights, is_real = nan_from(src.length, given, weights), is_expert | (given > src.length)
        winners, exactly = tl.minimum(given, src.length + 1).to(tl.int32), False
    elif x.dtype == tl.float64:
        choice = x
        if bias_ptr is not None:
            bias = tl.reshape(convert(tl.load(at(bias_ptr, biases, expert), exists), tl.float64), x.shape)
            choice = route_scores.unrounded_score(x, tile_peak, tile_inverse_sum, SCORE) + bias
        columns = best_columns_in_float64(
            choice,
            tl.reshape(exists, x.shape),
            k,
            top_groups,
            group_top,
            tile_peak,
            tile_inverse_sum,
            EXPERTS,
            bias_ptr is None,
            SCORE,
            POSITIONS,
        )
        winners = _expert_in(columns, 0, EXPERTS)[0]
        weights, exactly = route_scores.score(tl.load(at(row_start, src, winners)), peak, inverse_sum, SCORE), False
    elif POSITIONS <= _MOST_K_TO_GUESS:
        winners = _expert_in(best_columns(keys >> log2(BLOCK), k, POSITIONS), 0, EXPERTS)[0]
        logits = tl.load(at(row_start, src, winners))
        weights = route_scores.score(logits, peak, inverse_sum, SCORE)
        chosen = _choice_keys(logits, weights, bias_ptr, biases, winners, None) + _ELIGIBLE
        exactly = _guessed_wrong(keys, chosen, k, POSITIONS)
    if exactly:
        winners = _expert_in(best_columns(keys.to(tl.uint64), k, POSITIONS), 0, EXPERTS)[0]
        weights = route_scores.score(tl.load(at(row_start, src, winners)), peak, inverse_sum, SCORE)

    if mask_ptr is not None:
        is_real &= is_kept(mask_ptr, masks, row)
    if NORMALIZE:
        weights = tl.div_rn(weights, route_scores.weight_sum(weights, is_real, POSITIONS))
    weights *= float32_from_bits(scale)
    if mask_ptr is not None or replayed_ptr is not None:
        weights, winners = tl.where(is_real, weights, 0), tl.where(is_real, winners, -1)
    store_winners(
        Winners(weights_ptr, experts_ptr, row), dst, position, weights, winners, (row < src.total) & (position < k)
    )
    if counts_ptr is not None:
        if tl.program_id(0) == 0:  # for `counts_kernel` to add to
            tl.store(counts_ptr + tl.arange(0, BLOCK), 0, tl.arange(0, BLOCK) < EXPERTS.count)


@triton.jit
def counts_kernel(
    experts_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    total: tl.tensor,
    experts: tl.tensor,
    BUCKETS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """experts (total,) -> counts (experts,).

    It is a launch of its own, because an atomic for each winner would queue up on the addresses of a few experts.
    """
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(experts_ptr + position, position < total, other=-1).to(tl.int32)
    is_expert = expert.to(tl.uint32) < experts.to(tl.uint32)
    if BUCKETS > BLOCK:
        tl.atomic_add(counts_ptr + expert, 1, is_expert, sem="relaxed")
    else:
        counts, bucket = tl.histogram(tl.where(is_expert, expert, 0), BUCKETS, is_expert), tl.arange(0, BUCKETS)
        tl.atomic_add(counts_ptr + bucket, counts.to(tl.int64), bucket < experts, sem="relaxed")
