"""The router and the experts in plain torch. The matmuls round their factors to `dtype`, and give unrounded sums."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from triton_ops.core.compat import clamp_passes_at_limit
from triton_ops.ops.sparse.reference import sparse_matmul
from triton_ops.ops.topk.reference import topk

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
    "none": torch.clone,
}


def scores_of(logits: Tensor, score: str) -> Tensor:
    """Computes the scores in float32, or in float64 for such logits."""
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
    """Gathers the chosen scores, with 0 for padding and NaN for an expert past the end."""
    chosen = scores.gather(-1, experts.clamp(0, scores.shape[-1] - 1)).where(experts >= 0, 0)
    return chosen.where(experts < scores.shape[-1], torch.nan)


def _top_groups_by_logit(logits: Tensor, scores: Tensor, top_groups: int, is_bounded: bool) -> Tensor:
    """Chooses groups by their best logits' scores. Sums that round alike go by a logit."""
    (groups, group_top), totals = logits.shape[-2:], _sum_in_order(scores)
    decisive = logits[..., -1].where(is_bounded & (totals > group_top - 0.5), logits[..., 0])
    _, order = topk(decisive, groups, -1, largest=True, sorted=True)
    if group_top > 1:
        order = order.gather(-1, topk(totals.gather(-1, order), groups, -1, largest=True, sorted=True)[1])
    return order[..., :top_groups].sort().values


def _sum_in_order(terms: Tensor) -> Tensor:
    """Adds from first to last, which fixes the rounding."""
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


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
_BACKWARDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "relu": functools.partial(torch.ops.aten.threshold_backward, threshold=0),
}


def ordering(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets, the slots, and the entry of `experts` behind each row."""
    flat = experts.flatten().long()
    is_real = (flat >= 0) & (flat < count)
    keys, order = flat.where(is_real, count).sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(1, count + 1, device=flat.device), out_int32=True)
    slots = order.argsort().where(is_real, -1).masked_fill(flat > count, len(flat))
    return offsets, slots.view(experts.shape).clone(), order


def scales_gated_rows(dtype: torch.dtype) -> bool:
    """Whether the router's weights apply before the down projection. float16 has too little range for that."""
    return dtype != torch.float16


def dispatched(input: Tensor, sources: Tensor, offsets: Tensor) -> Tensor:
    is_real = torch.arange(len(sources), device=input.device) < offsets[-1]
    return input.reshape(input.shape[:-1].numel(), input.shape[-1])[sources].where(is_real[:, None], 0)


def combine(outputs: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    weights = outputs.new_ones(slots.shape) if weights is None else weights
    return sparse_matmul(weights, slots, outputs, torch.float32).to(outputs.dtype)


def _runs(tensor: Tensor, offsets: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yields each expert's run of rows, and then the padding."""
    ends = [0, *offsets.tolist(), len(tensor)]
    return (each.to(dtype).float() for each in tensor.split([end - start for start, end in pairwise(ends)]))


def linear(input: Tensor, weight: Tensor, offsets: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    *runs, padding = _runs(input, offsets, dtype)
    with torch.autocast(input.device.type, enabled=False):
        parts = [x @ matrix.to(dtype).float().T for x, matrix in zip(runs, weight, strict=True)]
    if bias is not None:
        parts = [x + row for x, row in zip(parts, bias.to(dtype).float(), strict=True)]
    return torch.cat([*parts, padding.new_zeros(len(padding), weight.shape[1])])


def weight_gradient(left: Tensor, right: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    *pairs, _ = zip(_runs(left, offsets, dtype), _runs(right, offsets, dtype), strict=True)
    with torch.autocast(left.device.type, enabled=False):
        return torch.stack([a.T @ b for a, b in pairs])


class Gate(NamedTuple):
    """Makes the gated rows of the two halves of the hidden rows."""

    activation: str
    limit: float | None = None
    alpha: float | None = None
    up_offset: float | None = None
    interleaved: bool = False

    def halves(self, rows: Tensor) -> Sequence[Tensor]:
        """Splits rows that are in the order of the weight's."""
        return (rows[..., ::2], rows[..., 1::2]) if self.interleaved else rows.chunk(2, -1)

    def factors(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """Their product is the gated rows."""
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        value = ACTIVATIONS[self.activation](gate) if self.alpha is None else gate * (gate * self.alpha).sigmoid()
        return value, up if self.up_offset is None else up + self.up_offset

    def backward(self, of_gated: Tensor, hidden: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gated rows without their scales, and the gradients of the hidden rows and of the scales."""
        (gate, up), scaled = hidden.chunk(2, -1), of_gated * scales[:, None]
        value, factor = self.factors(gate, up)
        of_gate = _BACKWARDS[self.activation](scaled * factor, gate if self.alpha is None else gate * self.alpha)
        grads = [of_gate, scaled * value]
        if self.limit is not None:
            is_inside = torch.le if clamp_passes_at_limit() else torch.lt
            grads = [grad.where(is_inside(x, self.limit), 0) for grad, x in zip(grads, (gate, up.abs()), strict=True)]
        of_hidden = torch.stack(grads, -1).flatten(-2) if self.interleaved else torch.cat(grads, -1)
        return value * factor, of_hidden, (of_gated * value * factor).sum(-1)


def block(*operands: Any, gate: Gate, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """All the results of `MoeExperts`."""
    input, experts, weights, gate_up, down, gate_up_bias, down_bias = operands
    offsets, slots, order = ordering(experts, len(down))
    sources, scales = (order // experts.shape[-1]).int(), weights.flatten()[order].float()
    projected = linear(dispatched(input.float(), sources, offsets), gate_up, offsets, dtype, gate_up_bias)
    hidden, is_scaled = torch.cat(list(gate.halves(projected.to(dtype))), -1), scales_gated_rows(dtype)
    gated, column = torch.mul(*gate.factors(*hidden.float().chunk(2, -1))), scales[:, None] if is_scaled else 1
    outputs = linear(gated * column, down, offsets, dtype)
    if down_bias is not None:
        outputs = outputs + linear(gated[:, :0], down[..., :0], offsets, dtype, down_bias) * column
    return combine(outputs.to(dtype), slots, None if is_scaled else weights), hidden, offsets, slots, sources, scales


def block_backward(*operands: Any, gate: Gate, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the hidden rows, of the router's weights and of the down projection."""
    grad, down, hidden, offsets, slots, sources, scales = operands
    grad = dispatched(grad, sources, offsets)
    gated, of_hidden, of_scales = gate.backward(linear(grad, down.mT, offsets, dtype), hidden.float(), scales)
    column = scales[:, None]
    left, right = (grad, gated * column) if scales_gated_rows(dtype) else (grad.to(dtype) * column, gated)
    of_weights = functional.pad(of_scales, (0, 1), value=torch.nan)[slots].where(slots >= 0, 0)
    return of_hidden, of_weights, weight_gradient(left, right, offsets, dtype)
