"""The two log-softmax ops on DTensors. Ranks that share a row exchange its normalisers, and the chosen logits."""

from typing import Any

import torch
from torch import Tensor

from triton_ops.integrations.dtensor.placement import mesh_of
from triton_ops.integrations.dtensor.rows import ShardedRows
from triton_ops.ops.fused import library
from triton_ops.ops.fused.log_softmax import GatherLogSoftmaxCall, TopkLogSoftmaxCall
from triton_ops.ops.fused.registration import result_specs


def topk_log_softmax(logits: Tensor, temperature: float, k: int) -> tuple[Tensor, Tensor, None]:
    shape = result_specs(TopkLogSoftmaxCall, logits, temperature, k)[0].shape
    rows = ShardedRows(logits, mesh_of("topk_log_softmax", logits))
    if rows.cuts:
        part = rows.local.detach()
        _, indices, normalisers = library.topk_log_softmax(part, temperature, min(k, rows.length))
        values, indices = rows.merge(part.gather(-1, indices), indices, k)
        log_probs = _log_probs(rows, values.float(), indices, normalisers, temperature, distinct=True)
    else:
        log_probs, indices, _ = library.topk_log_softmax(rows.local, temperature, k)
    return rows.result(log_probs, shape), rows.result(indices, shape), None


def gather_log_softmax(logits: Tensor, indices: Tensor, temperature: float) -> tuple[Tensor, None]:
    result_specs(GatherLogSoftmaxCall, logits, indices, temperature)
    rows = ShardedRows(logits, mesh_of("gather_log_softmax", logits, indices))
    if not rows.cuts:
        log_probs, _ = library.gather_log_softmax(rows.local, rows.part_of(indices), temperature)
        return rows.result(log_probs, indices.shape), None
    chosen = rows.part_of(indices).long().contiguous()
    held = rows.own_values(chosen).float().masked_fill(~rows.holds(chosen), -torch.inf)
    if rows.length:
        _, normalisers = library.gather_log_softmax(rows.local.detach(), chosen[..., :1], temperature)
    else:
        normalisers = held.new_zeros(*held.shape[:-1], 2)
    log_probs = _log_probs(rows, rows.from_all_parts(held).amax(0), chosen, normalisers, temperature, distinct=False)
    is_class = (chosen >= 0) & (chosen < logits.shape[-1])
    return rows.result(log_probs.masked_fill(~is_class, -torch.inf), indices.shape), None


def _log_probs(
    rows: ShardedRows, values: Tensor, indices: Tensor, normalisers: Tensor, temperature: float, distinct: bool
) -> Tensor:
    """From this part's `normalisers`. A part with a total of 0 is empty or all -inf, and has no peak."""
    peaks, totals = rows.from_all_parts(normalisers).unbind(-1)
    peaks = peaks.masked_fill(totals == 0, -torch.inf)
    peak = peaks.amax(0)
    total = (totals * ((peaks - peak) / temperature).exp()).sum(0)
    whole = torch.stack([peak, total], -1)
    return _LogProbs.apply(rows.local, values, indices - rows.start, whole, temperature, distinct)


class _LogProbs(torch.autograd.Function):
    """With the whole rows' normalisers, a part's gradient needs nothing from the other ranks."""

    @staticmethod
    def forward(
        ctx: Any, part: Tensor, values: Tensor, columns: Tensor, normalisers: Tensor, temperature: float, distinct: bool
    ) -> Tensor:
        ctx.save_for_backward(part, columns, normalisers)
        ctx.temperature, ctx.distinct = temperature, distinct
        return (values - normalisers[..., :1]) / temperature - normalisers[..., 1:].log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradient = library.log_softmax_backward(grad, *ctx.saved_tensors, ctx.temperature, ctx.distinct, True)
        return gradient, None, None, None, None, None
