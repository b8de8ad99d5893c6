"""The training ops as the torch lines that they replace, for arguments that have been checked."""

import functools

import torch
from torch import Tensor

from triton_ops.reference.topk import ranking, topk


def in_top_k(predictions: Tensor, targets: Tensor, k: int, ties: str, finite_only: bool) -> Tensor:
    targets, classes = targets.long()[..., None], torch.arange(predictions.shape[-1], device=predictions.device)
    exists = (targets >= 0) & (targets < len(classes))
    own = predictions.gather(-1, targets * exists)
    rivals = ~_reaches(own, predictions)
    if ties != "include":
        rivals |= _reaches(predictions, own) & (classes < targets if ties == "index" else classes != targets)
    result = exists[..., 0] & (rivals.sum(-1) < min(k, len(classes)))
    return result & predictions.isfinite().all(-1) if finite_only else result


def _reaches(a: Tensor, b: Tensor) -> Tensor:
    return (a >= b) | a.isnan()


def topk_mask(input: Tensor, fill: float, k: int, dim: int, by: str, keep_ties: bool) -> tuple[Tensor, Tensor]:
    """The result, and what `keep` needs: the winners' indices, or with `keep_ties` the worst winner."""
    values, kept = topk(input, k, dim, largest=True, sorted=False, by=by)
    if keep_ties:
        kept, _ = topk(values, 1, dim, largest=False, sorted=True, by=by)
    return keep(input, kept, input if keep_ties else None, dim, by, fill), kept


def keep(source: Tensor, kept: Tensor, ranked: Tensor | None, dim: int, by: str, fill: float = 0) -> Tensor:
    """`source` at the indices `kept` or, given `ranked`, wherever that is as good as the value `kept`."""
    if ranked is None:
        mask = torch.zeros(source.shape, dtype=torch.bool, device=source.device).scatter_(dim, kept, True)
    else:
        mask = _reaches(ranking(ranked, by), ranking(kept, by))
    return source.clone(memory_format=torch.contiguous_format).masked_fill_(~mask, fill)


def gather_log_softmax(logits: Tensor, indices: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The log-probabilities, and for each row its largest logit and the softmax's denominator.

    Those are -inf and 0 for a row that is all -inf, and NaN for one that holds NaN or +inf.
    """
    logits, indices = logits.float(), indices.long()
    peak = logits.detach().amax(-1, keepdim=True)
    below = (logits - peak) / temperature
    total = below.exp().sum(-1, keepdim=True)
    is_class = (indices >= 0) & (indices < logits.shape[-1])
    log_probs = (below.gather(-1, indices * is_class) - total.log()).masked_fill(~is_class, -torch.inf)
    total = total.detach().masked_fill(peak == -torch.inf, 0)
    return log_probs.contiguous(), torch.cat([peak.where(total >= 0, torch.nan), total], -1).contiguous()


def log_softmax_backward(
    grad: Tensor, logits: Tensor, indices: Tensor, normalisers: Tensor, temperature: float, is_part: bool
) -> Tensor:
    is_class = (indices.long() >= 0) & (indices.long() < logits.shape[-1])
    own_grad, (peak, total) = grad.masked_fill(~is_class, 0), normalisers.split(1, -1)
    softmax = ((logits.float() - peak) / temperature).exp() / total
    softmax_term = softmax * -(grad if is_part else own_grad).sum(-1, keepdim=True)
    gradient = softmax_term.scatter_add_(-1, indices.long() * is_class, own_grad) / temperature
    return gradient.to(logits.dtype).contiguous()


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
