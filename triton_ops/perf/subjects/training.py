"""Calls of the training ops. Their inputs are the registered op's tensors and numbers."""

import math
from typing import Any

import torch
from torch import Tensor

import triton_ops
from triton_ops import reference
from triton_ops.ops.fused.in_top_k import InTopKCall
from triton_ops.ops.fused.log_softmax import GatherLogSoftmaxCall, TopkLogSoftmaxCall
from triton_ops.ops.fused.mask import TopkMaskCall
from triton_ops.ops.fused.route import RouteCall
from triton_ops.perf import data, verify
from triton_ops.perf.subjects.base import Results, Subject
from triton_ops.perf.subjects.topk import Topk


class _TrainingOp(Subject):
    family = "fused"

    def __init__(self, call: Any) -> None:
        self.call, self._input, self._dim = call, next(iter(vars(call).values())), getattr(call, "dim", -1)
        self.elements, self.results = math.prod(self._input.shape), call.results()
        self.differentiated = (0,) if self.results[0].dtype.is_floating_point else ()

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        input = data.filled(self._input, kind, self._dim, device)
        return [input, *self._other_inputs(input)]

    def _other_inputs(self, input: Tensor) -> list[Any]:
        return [1.0]  # the temperature

    def expected(self, *inputs: Any) -> Results:
        tensors, numbers = inputs[: self.call.tensors], inputs[self.call.tensors :]
        return verify.in_parts(lambda *rows: self.call.reference(*rows, *numbers), tensors, self._dim)


class Mask(_TrainingOp):
    call: TopkMaskCall
    depends_on_data = True

    def __init__(self, call: TopkMaskCall) -> None:
        super().__init__(call)
        self._selection = Topk(call.selection)

    def _other_inputs(self, input: Tensor) -> list[Any]:
        return [0]  # the fill

    def ours(self, *inputs: Any) -> Results:
        call, (input, fill) = self.call, inputs
        return (triton_ops.topk_mask(input, call.k, call.dim, fill=fill, by=call.by, keep_ties=call.keep_ties),)

    def baseline(self, *inputs: Any) -> Results:
        call, (input, fill) = self.call, inputs
        values, indices = self._selection.baseline(input)
        if call.keep_ties:
            ranked, winners = (each.abs() if call.by == "abs" else each for each in (input, values))
            return (input.masked_fill(ranked < winners.amin(call.dim, keepdim=True), fill),)
        return (torch.full_like(input, fill).scatter_(call.dim, indices, values),)


class InTopK(_TrainingOp):
    call: InTopKCall

    def _other_inputs(self, input: Tensor) -> list[Any]:
        return [data.borderline_targets(input, self.call.k)]

    def ours(self, *inputs: Any) -> Results:
        call, (predictions, targets) = self.call, inputs
        return (triton_ops.in_top_k(predictions, targets, call.k, ties=call.ties, finite_only=call.finite_only),)

    def baseline(self, *inputs: Any) -> Results:
        call, (predictions, targets) = self.call, inputs
        if call.ties == "index":
            hits = (predictions.topk(min(call.k, predictions.shape[-1])).indices == targets[..., None]).any(-1)
        else:
            own = predictions.gather(-1, targets[..., None])
            hits = (
                (predictions > own).sum(-1) < call.k
                if call.ties == "include"
                else (predictions >= own).sum(-1) <= call.k
            )
        return (hits & predictions.isfinite().all(-1) if call.finite_only else hits,)


class _Softmax(_TrainingOp):
    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return verify.is_close(result, expected)

    is_right_gradient = is_right


class TopkLogSoftmax(_Softmax):
    call: TopkLogSoftmaxCall
    depends_on_data = True

    def ours(self, *inputs: Any) -> Results:
        return triton_ops.topk_log_softmax(inputs[0], self.call.k, temperature=inputs[1])

    def baseline(self, *inputs: Any) -> Results:
        return inputs[0].float().log_softmax(-1).topk(self.call.k)


class GatherLogSoftmax(_Softmax):
    call: GatherLogSoftmaxCall

    def _other_inputs(self, input: Tensor) -> list[Any]:
        return [data.random_indices(self.call.indices.shape, input.shape[-1], input.device), 1.0]

    def ours(self, *inputs: Any) -> Results:
        logits, indices, temperature = inputs
        return (triton_ops.gather_log_softmax(logits, indices, temperature=temperature),)

    def baseline(self, *inputs: Any) -> Results:
        return (inputs[0].float().log_softmax(-1).gather(-1, inputs[1]),)


class Route(_Softmax):
    call: RouteCall

    def _other_inputs(self, input: Tensor) -> list[Any]:
        return [self.call.bias and data.router_bias(input.shape[-1], input.device), 1.0]

    def ours(self, *inputs: Any) -> Results:
        call, (logits, bias, scale) = self.call, inputs
        routing = triton_ops.moe_route(
            logits,
            call.k,
            score=call.score,
            bias=bias,
            groups=call.groups,
            top_groups=call.top_groups,
            group_top=call.group_top,
            normalize=call.normalize,
            scale=scale,
            return_scores=call.return_scores,
            return_counts=call.return_counts,
        )
        return self._asked_for(*routing)

    def _asked_for(self, weights: Tensor, experts: Tensor, scores: Any, counts: Any) -> Results:
        if self.call.return_counts:
            return weights, experts, scores if self.call.return_scores else weights.new_empty(0), counts
        return (weights, experts, scores) if self.call.return_scores else (weights, experts)

    def baseline(self, *inputs: Any) -> Results:
        call, (logits, bias, _) = self.call, inputs
        scores = logits.softmax(-1, dtype=torch.float32) if call.score == "softmax" else logits.float().sigmoid()
        choice = scores if bias is None else scores + bias
        if call.groups > 1:
            choice = choice.unflatten(-1, (call.groups, -1))
            ranks = choice.topk(call.group_top).values.sum(-1)
            kept = torch.zeros_like(ranks, dtype=torch.bool).scatter(-1, ranks.topk(call.top_groups).indices, True)
            choice = choice.masked_fill(~kept[..., None], -torch.inf).flatten(-2)
        weights, experts = choice.topk(call.k)
        if bias is not None or call.groups > 1:
            weights = scores.gather(-1, experts)
        counts = None
        if call.return_counts:
            counts = experts.new_zeros(logits.shape[-1]).scatter_add_(
                0, experts.flatten(), torch.ones_like(experts).flatten()
            )
        return self._asked_for(
            weights / weights.sum(-1, keepdim=True) if call.normalize else weights, experts, scores, counts
        )

    def expected(self, *inputs: Any) -> Results:
        """The settled scores decide, and the reference's carry the gradient."""
        call, (logits, bias, scale) = self.call, inputs
        scores = reference.scores_of(logits, call.score)
        settled = verify.settled_scores(logits.detach(), call.score, call.groups) + (scores - scores.detach())
        return call.results_from(logits, settled, bias, scale)
