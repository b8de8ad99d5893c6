"""The cross-entropy in plain torch. See `kernels/cross_entropy.py` for its formula."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core.integers import clamp
from triton_ops.core.op import Named
from triton_ops.core.tensors import TensorSpec
from triton_ops.ops.head.reference import Scale, chosen_logits, logit_gradients


class Criterion(NamedTuple):
    """Makes a token's loss of its label's log-probability, its logsumexp and its logit sum."""

    class_weights: Tensor | None
    classes: int
    ignore_index: int
    smoothing: float | None
    z_loss: float | None

    @classmethod
    def of(cls, operands: Named, classes: int) -> "Criterion":
        weights = None if operands.class_weights is None else operands.class_weights.float()
        return cls(weights, classes, operands.ignore_index, operands.label_smoothing, operands.z_loss)

    def label_weights(self, target: Tensor) -> Tensor:
        """An ignored token's is 0."""
        counts = (target := target.long()) != self.ignore_index
        if self.class_weights is None:
            return counts.float()
        return self.class_weights[target.clamp(0, self.classes - 1)[..., None]][..., 0].where(counts, 0)

    def _smoothing_factors(self) -> tuple[float, Any]:
        """Returns those of the logit sum and of logsumexp."""
        share = (self.smoothing or 0) / self.classes
        return -share, share * (self.classes if self.class_weights is None else self.class_weights.sum())

    def losses(self, target: Tensor, log_prob: Tensor, logsumexp: Tensor, logit_sum: Any) -> Tensor:
        losses = self.label_weights(target) * log_prob * ((self.smoothing or 0) - 1)
        if self.smoothing:
            of_logit_sum, of_logsumexp = self._smoothing_factors()
            losses = losses + (of_logit_sum * logit_sum + of_logsumexp * logsumexp)
        if self.z_loss:
            losses = losses + self.z_loss * logsumexp.square()
        return losses.where(target.long() != self.ignore_index, 0)

    def gradients(self, rows: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns the gradients of those three. `rows` has the target, the normalisers and the temperature."""
        of_log_prob = upstream * self.label_weights(rows.target) * ((self.smoothing or 0) - 1)
        if not (self.smoothing or self.z_loss):
            return of_log_prob, None, None
        of_logit_sum, of_logsumexp = self._smoothing_factors()
        if self.z_loss:
            scale = Scale.of(rows.temperature, rows.temperatures, None)
            of_logsumexp = of_logsumexp + 2 * self.z_loss * scale.logsumexp(rows.normalisers)
        upstream = upstream.expand(rows.target.shape)
        return of_log_prob, upstream * of_logsumexp, upstream * of_logit_sum if self.smoothing else None


class _Rows(NamedTuple):
    target: Tensor
    normalisers: Tensor
    temperature: Any
    temperatures: Tensor | None


def cross_entropy_in_torch(op: Any, given: Named) -> Sequence[Tensor | None]:
    """Returns all the results of `LinearCrossEntropy`. Only the rows that count are computed."""
    device = given.input.device
    results: list[Any] = [x.empty(device).zero_() if isinstance(x, TensorSpec) else None for x in op.outputs()]
    loss, divisor, scale, *of_rows, weight_sums, bias_sums = results
    input, weight, bias = op.as_float32(given[:3])
    criterion, losses = Criterion.of(given, len(weight)), loss.new_zeros(op.leading)
    of_weight = weight_sums.view(weight.shape) if op.of_weight and not op.keeps_logit_grads else None
    unit, done = _unit(op, given, criterion), 0
    whole_scale = Scale.of(given.temperature, given.temperatures, given.softcap)
    for own, x, target, *chunks in op.row_chunks(whole_scale, input, given.target.long(), losses, *of_rows):
        counts = target[:, 0] != given.ignore_index
        if torch.is_tensor(own.temperature):
            own = own._replace(temperature=own.temperature[counts])
        x, target = x[counts], target[counts]
        logits = op.logits_of(x, weight, bias)
        values: list[Any] = [*_of_counted_rows(criterion, own, logits, target)]
        values.append(torch.zeros_like(x) if op.of_input else None)
        if op.of_input or op.of_weight or op.of_bias:
            of_logits = _logit_grads(criterion, own, logits, target, values[1], 1 / unit)
            op.multiplied_out(of_logits, x, weight, (values[-1], of_weight, bias_sums))
            if op.keeps_logit_grads:
                kept_logit_grads(weight_sums, op)[done : done + len(x)] = of_logits
        for chunk, value in zip(chunks, values, strict=True):
            if chunk is not None:
                chunk[counts] = value
        done += len(x)
    total, weights = losses.double().sum(), criterion.label_weights(given.target).double().sum()
    loss.copy_(losses if op.reduction == "none" else total / weights if op.reduction == "mean" else total)
    divisor.copy_(weights)
    scale.fill_(unit if op.reduction != "mean" else unit / weights if done else 0)
    return tuple(results)


def _of_counted_rows(criterion: Criterion, scale: Scale, logits: Tensor, target: Tensor) -> tuple[Any, ...]:
    """Returns the losses, the normalisers, the scores and the logit sums, as matrices."""
    normalisers, scores, logit_sums = scale.normalisers(logits, moments=0), chosen_logits(logits, target), None
    if criterion.smoothing:
        weights = 1 if criterion.class_weights is None else criterion.class_weights
        logit_sums = (scale.capped(logits) * weights).sum(-1, keepdim=True) / scale.temperature
    log_probs = scale.log_probs(scores, normalisers)
    losses = criterion.losses(target, log_probs, scale.logsumexp(normalisers)[:, None], logit_sums)
    return losses, normalisers, scores, logit_sums


def _logit_grads(
    criterion: Criterion, scale: Scale, logits: Tensor, target: Tensor, normalisers: Tensor, upstream: float
) -> Tensor:
    temperatures = scale.temperature[:, 0] if torch.is_tensor(scale.temperature) else None
    rows = _Rows(target[:, 0], normalisers, scale.temperature, temperatures)
    of_log_prob, of_logsumexp, of_sum = criterion.gradients(rows, normalisers.new_tensor(upstream))
    weights = 1 if criterion.class_weights is None else criterion.class_weights
    of_each = of_sum if of_sum is None else of_sum[:, None] * weights
    return logit_gradients(logits, target, normalisers, (of_log_prob, None, of_logsumexp), scale, None, False, of_each)


def _unit(op: Any, given: Named, criterion: Criterion) -> float:
    """See `unit_kernel`."""
    inverse = 1 / given.temperature
    if given.temperatures is not None:
        inverses = 1 / Scale.of(1.0, given.temperatures, None).temperature[..., 0]
        inverse = float(inverses.where(given.target.long() != given.ignore_index, 0).nan_to_num(0).max())
    mantissa = 2 * math.frexp(inverse * (1 - (criterion.smoothing or 0)))[0] or 1.0
    if op.dtype != torch.float16:
        return mantissa
    weight = 1 if criterion.class_weights is None else float(criterion.class_weights.abs().max())
    weight += 2 * (criterion.z_loss or 0) * (min(given.softcap or 65504, 65504) * inverse + 32)
    return mantissa * 2.0 ** clamp(math.frexp(weight * inverse)[1] - 15, -95, 95)


def kept_logit_grads(weight_sums: Tensor, op: Any) -> Tensor:
    """Views the result `weight_sums` as the logits' gradient, in which the rows that count come first."""
    return weight_sums.view(op.dtype).view(math.prod(op.leading), -1)[:, : op.weight.shape[0]]
