"""The public training ops. They check what needs no shapes here, and the rest once for each plan."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.ops.checks import as_int, as_number, check_beside, check_bool, check_choice, check_tensor
from triton_ops.ops.fused import library
from triton_ops.ops.fused.in_top_k import TIES
from triton_ops.ops.fused.route import SCORES
from triton_ops.ops.topk.checks import RANKINGS

_FLOAT32_MAX = torch.finfo(torch.float32).max


class Routing(NamedTuple):
    weights: Tensor  # float32, (..., k)
    experts: Tensor  # int64, (..., k), best first
    scores: Tensor | None  # float32, (..., experts), without the bias
    counts: Tensor | None  # int64, (experts,): the tokens that each expert was given


def in_top_k(predictions: Tensor, targets: Tensor, k: int, *, ties: str = "index", finite_only: bool = False) -> Tensor:
    """Whether each target is among its row's `k` best classes, as a bool tensor with the shape of `targets`.

    Args:
        predictions: Floats or integers of shape (..., classes).
        targets: Integers of shape (...). One that is out of range, such as -100, gives False.
        k: From 0 up; it may exceed the number of classes.
        ties: Which classes that tie with the target count against it: those before it ("index", as in `topk`),
            none ("include") or all ("exclude").
        finite_only: Gives False for a row that holds a NaN or an infinity.
    """
    check_tensor("in_top_k", "predictions", predictions)
    check_beside("in_top_k", "targets", targets, "predictions", predictions)
    check_choice("in_top_k", "ties", ties, TIES)
    check_bool("in_top_k", "finite_only", finite_only)
    return library.in_top_k(predictions.detach(), targets, as_int("in_top_k", "k", k), ties, finite_only)


def topk_mask(
    input: Tensor, k: int, dim: int = -1, *, fill: float = 0.0, by: str = "value", keep_ties: bool = False
) -> Tensor:
    """`input` with all but its `k` largest elements along `dim` replaced by `fill`. The gradient goes to those kept.

    Args:
        input: A dense float or integer tensor of any rank and strides.
        k: How many elements to keep, from 0 to the size of `dim`. They are those that `topk` takes.
        dim: The dimension to select along.
        fill: A Python number that fits the dtype.
        by: "value", or "abs" to rank by magnitude.
        keep_ties: Also keeps whatever ties with the k-th element.
    """
    check_tensor("topk_mask", "input", input)
    check_choice("topk_mask", "by", by, RANKINGS)
    check_bool("topk_mask", "keep_ties", keep_ties)
    k, dim, fill = as_int("topk_mask", "k", k), as_int("topk_mask", "dim", dim), as_number("topk_mask", "fill", fill)
    if input.ndim == 0:
        return topk_mask(input[None], k, dim, fill=fill, by=by, keep_ties=keep_ties)[0]
    return library.topk_mask(input, fill, k, dim, by, bool(keep_ties and k > 0))[0]


def topk_log_softmax(logits: Tensor, k: int, *, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    """The float32 log-probabilities of each row's `k` largest logits, best first, and their int64 indices.

    Args:
        logits: Floats of shape (..., classes). The softmax is over all classes.
        k: From 0 to the number of classes.
        temperature: A positive Python number, by which the logits are divided.
    """
    check_tensor("topk_log_softmax", "logits", logits)
    k, temperature = as_int("topk_log_softmax", "k", k), _as_temperature("topk_log_softmax", temperature)
    log_probs, indices, _ = library.topk_log_softmax(logits, temperature, k)
    return log_probs, indices


def gather_log_softmax(logits: Tensor, indices: Tensor, *, temperature: float = 1.0) -> Tensor:
    """The float32 log-probabilities at `indices`, with their shape.

    Args:
        logits: Floats of shape (..., classes). The softmax is over all classes.
        indices: Integers of shape (..., any). They may repeat. One that is out of range gives -inf, and no gradient.
        temperature: A positive Python number, by which the logits are divided.
    """
    check_tensor("gather_log_softmax", "logits", logits)
    check_beside("gather_log_softmax", "indices", indices, "logits", logits)
    return library.gather_log_softmax(logits, indices, _as_temperature("gather_log_softmax", temperature))[0]


def _as_temperature(function: str, value: Any) -> Any:
    temperature = as_number(function, "temperature", value)
    if not 1e-30 <= temperature <= 1e30:  # so that its inverse is a float32
        raise ValueError(f"{function}: temperature must be positive, from 1e-30 to 1e30, not {temperature}")
    return temperature


def moe_route(
    logits: Tensor,
    k: int,
    *,
    score: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_top: int = 2,
    normalize: bool = True,
    scale: float = 1.0,
    return_scores: bool = False,
    return_counts: bool = False,
) -> Routing:
    """Chooses `k` experts for each token, and weighs them. All arithmetic is in float32.

    Gradients flow from the weights and the scores to the logits, and never to `bias`.

    Args:
        logits: Floats of shape (..., experts), with up to 1024 experts.
        k: How many experts a token gets. With no bias they are those of the highest logits. Ties go to the lowest.
        score: "softmax" or "sigmoid" of the logits.
        bias: Floats of shape (experts,), added to the scores for choosing but not for weighing.
        groups: Divides the experts into so many equal runs.
        top_groups: How many of the best groups a token may choose from. Set it whenever you set `groups`.
        group_top: A group ranks by the sum of so many of its best biased scores.
        normalize: Divides a token's weights by their sum.
        scale: A Python number that multiplies the weights.
        return_scores: Also returns all scores, as a balancing loss needs.
        return_counts: Also returns how many tokens each expert was given.
    """
    check_tensor("moe_route", "logits", logits)
    check_choice("moe_route", "score", score, SCORES)
    if bias is not None:
        check_beside("moe_route", "bias", bias, "logits", logits)
        bias = bias.detach()
    switches = {"normalize": normalize, "return_scores": return_scores, "return_counts": return_counts}
    for name, value in switches.items():
        check_bool("moe_route", name, value)
    sizes = {"k": k, "groups": groups, "top_groups": top_groups, "group_top": group_top}
    k, *grouping = (as_int("moe_route", name, value) for name, value in sizes.items())
    if not abs(scale := as_number("moe_route", "scale", scale)) <= _FLOAT32_MAX:
        raise ValueError(f"moe_route: scale must be finite in float32, not {scale}")
    weights, experts, scores, counts = library.moe_route(logits, bias, scale, k, score, *grouping, *switches.values())
    return Routing(weights, experts, scores if return_scores else None, counts if return_counts else None)
