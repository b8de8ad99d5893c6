"""The training ops for the config store: their calls as text, their keys, and which configs are legal."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from triton_ops.configs import notation
from triton_ops.configs.notation import Flags, TensorSpec, contiguous
from triton_ops.configs.space import Call, Key, Space, malformation
from triton_ops.ops.fused.call import FusedCall
from triton_ops.ops.fused.in_top_k import TIES, InTopKCall
from triton_ops.ops.fused.log_softmax import GatherLogSoftmaxCall, TopkLogSoftmaxCall
from triton_ops.ops.fused.mask import TopkMaskCall
from triton_ops.ops.fused.route import SCORES, RouteCall, Tokens, usual_group_top
from triton_ops.ops.fused.streaming import Pass, Stream
from triton_ops.ops.topk.configs import Tile
from triton_ops.ops.topk.tuning import TOPK, overload, selections
from triton_ops.runtime.integers import ceil_pow2

_MOST_PER_BLOCK = 16384  # `rivals_kernel` counts a block in 31 bits, with a flag above the lower 16
_ROUTE_SWITCHES = ("unnormalized", "return-scores", "return-counts")


def _in_top_k_calls(flags: Flags) -> Iterable[FusedCall]:
    finite_only = notation.parse_switch(flags, "finite-only")
    for (logits, k), ties in itertools.product(_logits_and_ks(flags), notation.parse_choices(flags, "ties", TIES)):
        yield InTopKCall(logits, contiguous(logits.shape[:-1], torch.int64), k, ties, finite_only)


def _gather_calls(flags: Flags) -> Iterable[FusedCall]:
    for logits, k in _logits_and_ks(flags):
        yield GatherLogSoftmaxCall(logits, contiguous((*logits.shape[:-1], k), torch.int64))


def _topk_log_softmax_calls(flags: Flags) -> Iterable[FusedCall]:
    return itertools.starmap(TopkLogSoftmaxCall, _logits_and_ks(flags))


def _mask_calls(flags: Flags) -> Iterable[FusedCall]:
    keep_ties = notation.parse_switch(flags, "keep-ties")
    for each in selections(TopkMaskCall.op, flags):
        yield TopkMaskCall(each.input, each.k, each.dim, each.by, keep_ties)


def _route_calls(flags: Flags) -> Iterable[FusedCall]:
    has_bias, scores = notation.parse_switch(flags, "bias"), notation.parse_choices(flags, "score", SCORES)
    unnormalized, *returned = (notation.parse_switch(flags, name) for name in _ROUTE_SWITCHES)
    groupings = itertools.product(notation.parse_ints(flags, "groups", 1), notation.parse_ints(flags, "top-groups", 1))
    for (logits, k), score, (groups, top_groups) in itertools.product(_logits_and_ks(flags), scores, groupings):
        bias = contiguous(logits.shape[-1:], torch.float32) if has_bias else None
        for group_top in notation.parse_ints(flags, "group-top", usual_group_top(logits, groups)):
            yield RouteCall(logits, bias, k, score, groups, top_groups, group_top, not unnormalized, *returned)


def _logits_and_ks(flags: Flags) -> Iterable[tuple[TensorSpec, int]]:
    ks = notation.parse_ints(flags, "k")
    if min(ks) < 1:
        raise ValueError(f"--k {min(ks)} leaves nothing to choose")
    return itertools.product(notation.parse_tensors(flags), ks)


def _pass_key(whole: Pass) -> Key:
    family = (whole.dtype.itemsize, whole.dtype.is_floating_point, whole.rows.kind, whole.rows.lie_across)
    return Key(family, (whole.rows.total, whole.rows.length), whole.dtype)


def _pass_outline(shape: tuple[int, ...], k: int, words: str) -> Key:
    return Key(words, (math.prod(shape[:-1]), shape[-1]))


def _stream_objection(config: Stream, whole: Pass) -> str | None:
    if config.block > _MOST_PER_BLOCK:
        return f"block is above {_MOST_PER_BLOCK}"
    if config.block < min(ceil_pow2(whole.rows.length), 16):
        return "block must be at least 16, or hold a whole row"
    return malformation(config) or overload(config.rows * config.block, config.warps, whole.dtype)


def _stream_suits(config: Stream, whole: Pass) -> bool:
    """Not where most of a block would be empty."""
    return config.block <= ceil_pow2(whole.rows.length) and config.rows <= ceil_pow2(whole.rows.total)


def _tokens_key(tokens: Tokens) -> Key:
    experts = tokens.experts
    family = (tokens.dtype.itemsize, tokens.src.kind, experts.slots, experts.slots_per_group)
    return Key(family, (tokens.src.total, tokens.k), (tokens.dtype, experts))


def _tokens_outline(shape: tuple[int, ...], k: int, words: str) -> Key:
    return Key((words, shape[-1]), (math.prod(shape[:-1]), k))


def _tile_objection(config: Tile, tokens: Tokens) -> str | None:
    if config.span > tokens.experts.slots_per_group:
        return f"span is above {tokens.experts.slots_per_group}, the experts in a group rounded up to a power of two"
    # The tile holds logits, scores and keys of up to 64 bits.
    return malformation(config) or overload(config.rows * tokens.experts.slots, config.warps, torch.float64)


class _Rules(NamedTuple):
    """The part of a `Space` that is about configs, for a problem's core."""

    algorithms: tuple[type, ...]
    weights: tuple[float, ...]
    key_of: Callable[[Any], Key]
    outline: Callable[[tuple[int, ...], int, str], Key | None]
    objection: Callable[[Any, Any], str | None]
    may_borrow: Callable[[Any, Any], bool] = lambda config, core: True
    revision: int = 1


def _space(
    op: str, calls: Callable[[Flags], Iterable[Any]], rules: _Rules | Space, *optional_flags: str
) -> tuple[str, Space]:
    def calls_of(name: str, flags: Flags) -> list[Call]:
        if name != op:
            raise ValueError(f"{notation.quoted(name)} is not {op}")
        notation.check_flags(op, flags, ("shape", "k"), ("dtype", *optional_flags))
        found = list(calls(flags))
        try:
            for call in found:
                call.results()
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        return found

    return op, Space(
        rules.revision,
        rules.algorithms,
        rules.weights,
        calls_of,
        key_of=lambda problem: rules.key_of(problem.core),
        objection=lambda config, problem: rules.objection(config, problem.core),
        plan=lambda problem, config: problem.call.plan(problem.core, config),
        outline=rules.outline,
        may_borrow=lambda config, problem: rules.may_borrow(config, problem.core),
        lender=("topk", TOPK) if rules is TOPK else None,
    )


_STREAMING = _Rules((Stream,), (0.5, 0.5), _pass_key, _pass_outline, _stream_objection, _stream_suits)
_ROUTING = _Rules((Tile,), (0.5, 0.5), _tokens_key, _tokens_outline, _tile_objection)

FUSED = dict(
    [
        _space(InTopKCall.op, _in_top_k_calls, _STREAMING, "ties", "finite-only"),
        _space(GatherLogSoftmaxCall.op, _gather_calls, _STREAMING),
        _space(TopkLogSoftmaxCall.op, _topk_log_softmax_calls, TOPK),
        _space(TopkMaskCall.op, _mask_calls, TOPK, "dim", "by", "keep-ties"),
        _space(
            RouteCall.op, _route_calls, _ROUTING, "score", "bias", "groups", "top-groups", "group-top", *_ROUTE_SWITCHES
        ),
    ]
)
