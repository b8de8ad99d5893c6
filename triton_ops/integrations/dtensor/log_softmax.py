"""The log-softmax ops on rows that are cut. Ranks that share a row exchange its normalisers, and the chosen logits."""

from typing import Any

import torch
from torch import Tensor

from triton_ops.core.entry import call
from triton_ops.integrations.dtensor.rows import ShardedRows
from triton_ops.ops.log_softmax import GatherLogSoftmax, TopkLogSoftmax
from triton_ops.ops.log_softmax_backward import LogSoftmaxBackward


def topk_log_softmax(whole: TopkLogSoftmax, rows: ShardedRows, temperature: float) -> tuple[Tensor, Tensor]:
    part = rows.local.detach()
    _, indices, normalisers = call(TopkLogSoftmax, (part, temperature), (min(whole.k, rows.length),))
    values, indices = rows.merge(part.gather(-1, indices), indices, whole.k)
    return _log_probs(rows, values.float(), indices, normalisers, temperature, distinct=True), indices


def gather_log_softmax(
    whole: GatherLogSoftmax, rows: ShardedRows, indices: Tensor, temperature: float
) -> tuple[Tensor]:
    chosen = indices.long().contiguous()
    held = rows.own_values(chosen).float().masked_fill(~rows.holds(chosen), -torch.inf)
    if rows.length:
        _, normalisers = call(GatherLogSoftmax, (rows.local.detach(), chosen[..., :1], temperature), ())
    else:
        normalisers = held.new_zeros(*held.shape[:-1], 2)
    log_probs = _log_probs(rows, rows.from_all_parts(held).amax(0), chosen, normalisers, temperature, distinct=False)
    return (log_probs.masked_fill((chosen < 0) | (chosen >= whole.logits.shape[-1]), -torch.inf),)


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
        (gradient,) = call(LogSoftmaxBackward, (grad, *ctx.saved_tensors, ctx.temperature), (ctx.distinct, True))
        return gradient, None, None, None, None, None
