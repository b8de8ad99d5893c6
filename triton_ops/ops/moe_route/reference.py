"""The router as the torch lines that it replaces, for arguments that have been checked."""

import functools

import torch
from torch import Tensor

from triton_ops.ops.topk.reference import topk


def scores_of(logits: Tensor, score: str) -> Tensor:
    logits = logits.float().contiguous()
    return logits.softmax(-1) if score == "softmax" else logits.sigmoid()


def route_scores(
    logits: Tensor,
    scores: Tensor,
    bias: Tensor | None,
    scale: float,
    k: int,
    groups: int,
    top_groups: int,
    group_top: int,
    normalize: bool,
) -> tuple[Tensor, Tensor]:
    """The weights and the experts, given the `scores` of the `logits`."""
    choice = logits.detach().float() if bias is None else scores.detach() + bias.detach().float()
    eligible = torch.arange(choice.shape[-1], device=choice.device).expand(choice.shape)
    if groups > 1:
        best, members = topk(choice.unflatten(-1, (groups, -1)), group_top, -1, largest=True, sorted=True)
        if bias is None:
            kept = _top_groups_by_logit(
                best, scores.detach().unflatten(-1, (groups, -1)).gather(-1, members), top_groups
            )
        else:
            _, kept = topk(_sum_in_order(best), top_groups, -1, largest=True, sorted=False)
        eligible = eligible.unflatten(-1, (groups, -1)).take_along_dim(kept[..., None], -2).flatten(-2)
    experts = eligible.gather(-1, topk(choice.gather(-1, eligible), k, -1, largest=True, sorted=True)[1])
    weights = scores.gather(-1, experts)
    return (weights / _weight_sum(weights) if normalize else weights) * scale, experts


def _top_groups_by_logit(logits: Tensor, scores: Tensor, top_groups: int) -> Tensor:
    """Of each group's best logits and their scores. Sums that round alike go by a logit."""
    (groups, group_top), totals = logits.shape[-2:], _sum_in_order(scores)
    decisive = logits[..., -1].where(totals > group_top - 0.5, logits[..., 0])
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
    score: str,
    normalize: bool,
) -> Tensor:
    scores = scores_of(logits, score)
    grad = torch.zeros_like(scores) if scores_grad is None else scores_grad
    if weights_grad is not None:
        own_grad, own = weights_grad * scale, scores.gather(-1, experts)
        if normalize:
            own_grad = (own_grad - (own_grad * own / _weight_sum(own)).sum(-1, keepdim=True)) / _weight_sum(own)
        grad = grad.scatter_add(-1, experts, own_grad)
    if score == "sigmoid" and scores_grad is None:  # an expert that was not chosen gets 0, even if its logit is NaN
        scores = torch.zeros_like(scores).scatter_(-1, experts, scores.gather(-1, experts))
    grad = grad - (grad * scores).sum(-1, keepdim=True) if score == "softmax" else grad * (1 - scores)
    return (grad * scores).to(logits.dtype).contiguous()
