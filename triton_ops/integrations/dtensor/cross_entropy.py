"""`linear_cross_entropy`. Ranks with different tokens add up their losses and their divisors.

Where ranks share out the classes, no rank knows a token's gradient before the exchange of `log_softmax.py`. The
backward pass then computes the logits again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate

from triton_ops.core.entry import call
from triton_ops.core.op import Named, Operands, named
from triton_ops.integrations.dtensor import log_softmax
from triton_ops.integrations.dtensor.log_softmax import NO_CLASS
from triton_ops.integrations.dtensor.rows import Parts, assemble, check_values, local_part
from triton_ops.integrations.dtensor.tables import Layout, parts_of_table
from triton_ops.ops.head.cross_entropy import LinearCrossEntropy
from triton_ops.ops.head.cross_entropy_reference import Criterion
from triton_ops.ops.head.linear_log_softmax import recomputed_gradients
from triton_ops.ops.head.log_softmax_backward import with_zeros
from triton_ops.ops.head.reference import Scale, padded


def run(whole: LinearCrossEntropy, operands: Operands, mesh: DeviceMesh) -> Sequence[Any]:
    parts, everywhere = parts_of_table(whole, operands, mesh), [Replicate()] * mesh.ndim
    local = (layout := Layout(operands[0], parts)).local_operands(whole, operands)
    check_values(whole, local)
    if parts.cuts:
        given = whole.by_name(operands)
        class_weights = None if given.class_weights is None else local_part(given.class_weights, mesh, everywhere)
        criterion = Criterion.of(_replaced(given, class_weights=class_weights), parts.whole_length)
        loss = _losses_from_parts(whole, whole.by_name(local), criterion, parts)
        divisor = criterion.label_weights(whole.by_name(local).target).sum()
    else:
        reduction = "none" if whole.reduction == "none" else "sum"
        loss, divisor, *_ = call(LinearCrossEntropy, local, (reduction, *whole.options[1:]))
    if whole.reduction == "none":
        return (layout.result(loss, Replicate(), whole.leading),)
    terms = assemble(torch.stack([loss.sum(), divisor]), mesh, layout.placed(Replicate(), layout.summed), (2,))
    loss, divisor = terms.redistribute(mesh, everywhere).to_local().unbind()
    if whole.reduction == "mean":  # with no token that counts, the loss is NaN and the gradients are 0
        loss = (loss / divisor.detach().masked_fill(divisor == 0, 1)).masked_fill(divisor == 0, torch.nan)
    return (assemble(loss, mesh, everywhere, ()),)


def _replaced(operands: Named, **changes: Any) -> Named:
    return named(operands.names)([changes.get(name, x) for name, x in zip(operands.names, operands, strict=True)])


def _losses_from_parts(whole: LinearCrossEntropy, local: Named, criterion: Criterion, parts: Parts) -> Tensor:
    target, options = local.target.long(), ("none", False, False, False, whole.autocast, whole.round_logits)
    is_ignored, classes = target == local.ignore_index, target.where(target >= 0, parts.whole_length)
    columns = parts.own_indices(classes).masked_fill(is_ignored, NO_CLASS)
    operands = _replaced(local, target=columns, ignore_index=NO_CLASS)
    if parts.length:  # any of its own classes stands in for another rank's label
        stand_ins = _replaced(operands, target=columns.where(is_ignored | parts.holds(classes), 0))
        normalisers, scores, logit_sums = log_softmax.on_own_part(LinearCrossEntropy, stand_ins, options)[3:6]
    else:
        normalisers = log_softmax.of_no_classes(whole, local.input)
        scores, logit_sums = (torch.zeros_like(columns, dtype=each) for each in (whole.logit_dtype, torch.float32))
    scale = Scale.of(local.temperature, local.temperatures, local.softcap)
    log_probs, normalisers, *_ = log_softmax.of_whole_rows(
        parts, classes[..., None], scores[..., None], normalisers, scale, target.shape
    )
    smoothing = (parts.from_all_parts(logit_sums).sum(0), logit_sums) if whole.label_smoothing else (None, None)
    results = (log_probs, scale.logsumexp(normalisers), *smoothing, normalisers, scores)
    log_probs, logsumexp, whole_sums, *_ = log_softmax.with_gradients(_OfOwnClasses, operands, options, results)
    return criterion.losses(target, padded(log_probs, classes, parts.whole_length, None), logsumexp, whole_sums)


class _OfOwnClasses(LinearCrossEntropy):
    """Stands in the graph for the three values of a whole row from which `Criterion` makes its loss."""

    result_names = ("log_probs", "logsumexp", "whole_sums", "logit_sums", "normalisers", "scores")

    def constant_results(self) -> Sequence[str]:
        return *["logit_sums"] * bool(self.label_smoothing), "normalisers", "scores"

    def backward(self, saved: Named, grads: Named, is_part: bool = True) -> Sequence[Tensor | None]:
        of_results = (with_zeros(grads.log_probs, saved.target), None, grads.logsumexp)
        gradients = recomputed_gradients(self, saved, saved.target, of_results, is_part, grads.whole_sums, True)
        return self.by_operand(**gradients)
