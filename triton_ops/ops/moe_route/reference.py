"""The router as the torch lines that it replaces, for arguments that have been checked."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from triton_ops.ops.topk.reference import topk

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
    "none": torch.clone,
}


def scores_of(logits: Tensor, score: str) -> Tensor:
    """In float32, or in float64 for such logits."""
    return SCORES[score](logits.to(torch.promote_types(logits.dtype, torch.float32)).contiguous())


def choose(
    logits: Tensor,
    scores: Tensor,
    bias: Tensor | None,
    score: str,
    k: int,
    groups: int,
    top_groups: int,
    group_top: int,
) -> Tensor:
    """The experts, given the `scores` of the `logits`."""
    logits, scores = logits.detach(), scores.detach()
    choice = logits.to(scores.dtype) if bias is None else scores + bias.detach().to(scores.dtype)
    eligible = torch.arange(choice.shape[-1], device=choice.device).expand(choice.shape)
    if groups > 1:
        best, members = topk(choice.unflatten(-1, (groups, -1)), group_top, -1, largest=True, sorted=True)
        if bias is None:
            of_best = scores.unflatten(-1, (groups, -1)).gather(-1, members)
            kept = _top_groups_by_logit(best, of_best, top_groups, is_bounded=score in ("softmax", "sigmoid"))
        else:
            _, kept = topk(_sum_in_order(best), top_groups, -1, largest=True, sorted=False)
        eligible = eligible.unflatten(-1, (groups, -1)).take_along_dim(kept[..., None], -2).flatten(-2)
    return eligible.gather(-1, topk(choice.gather(-1, eligible), k, -1, largest=True, sorted=True)[1])


def weigh(scores: Tensor, experts: Tensor, scale: float, normalize: bool) -> Tensor:
    weights = _chosen(scores, experts)
    return ((weights / _weight_sum(weights) if normalize else weights) * scale).where(experts >= 0, 0)


def masked(tensor: Tensor, mask: Tensor | None, fill: int = 0) -> Tensor:
    return tensor if mask is None else tensor.where(mask[..., None] != 0, fill).contiguous()


def _chosen(scores: Tensor, experts: Tensor) -> Tensor:
    """With 0 for padding, and NaN for an expert past the end."""
    chosen = scores.gather(-1, experts.clamp(0, scores.shape[-1] - 1)).where(experts >= 0, 0)
    return chosen.where(experts < scores.shape[-1], torch.nan)


def _top_groups_by_logit(logits: Tensor, scores: Tensor, top_groups: int, is_bounded: bool) -> Tensor:
    """Of each group's best logits and their scores. Sums that round alike go by a logit."""
    (groups, group_top), totals = logits.shape[-2:], _sum_in_order(scores)
    decisive = logits[..., -1].where(is_bounded & (totals > group_top - 0.5), logits[..., 0])
    _, order = topk(decisive, groups, -1, largest=True, sorted=True)
    if group_top > 1:
        order = order.gather(-1, topk(totals.gather(-1, order), groups, -1, largest=True, sorted=True)[1])
    return order[..., :top_groups].sort().values


def _sum_in_order(terms: Tensor) -> Tensor:
    """First to last, which fixes the rounding."""
    return functools.reduce(torch.add, terms.unbind(-1))


def _weight_sum(weights: Tensor) -> Tensor:
    return weights.sum(-1, keepdim=True) + 1e-20


def route_backward(
    weights_grad: Tensor | None,
    scores_grad: Tensor | None,
    logits: Tensor,
    experts: Tensor,
    scale: float,
    mask: Tensor | None,
    score: str,
    normalize: bool,
) -> Tensor:
    has_mistake = (experts >= logits.shape[-1]).any(-1, keepdim=True)
    scores, is_real, experts = scores_of(logits, score).float(), experts >= 0, experts.clamp(max=logits.shape[-1] - 1)
    grad = torch.zeros_like(scores) if scores_grad is None else scores_grad
    if weights_grad is not None:
        own_grad, own = (weights_grad * scale).where(is_real, 0), _chosen(scores, experts)
        if normalize:
            own_grad = (own_grad - (own_grad * own / _weight_sum(own)).sum(-1, keepdim=True)) / _weight_sum(own)
        grad = grad.scatter_add(-1, experts.clamp(min=0), own_grad.where(is_real, 0))
    if score != "softmax" and scores_grad is None:  # an expert that was not chosen gets 0, even if its logit is NaN
        scores = scores.where(torch.zeros_like(scores).scatter_add_(-1, experts.clamp(min=0), is_real.float()) > 0, 0)
    return (
        masked(_through_score(grad, scores, score).masked_fill(has_mistake, torch.nan), mask)
        .to(logits.dtype)
        .contiguous()
    )


def _through_score(grad: Tensor, scores: Tensor, score: str) -> Tensor:
    if score == "softmax":
        return (grad - (grad * scores).sum(-1, keepdim=True)) * scores
    if score == "sqrt_softplus":
        return grad * ((-scores * scores).expm1() / (-2 * scores)).where(scores != 0, 0)
    return grad * (1 - scores) * scores if score == "sigmoid" else grad.clone()
