"""`topk` and `in_top_k` on rows that are cut. Each takes this rank's operands, and gives its results."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import triton_ops
from triton_ops.core.tensors import as_bits
from triton_ops.integrations.dtensor.rows import ShardedRows
from triton_ops.ops.topk.in_top_k import InTopK
from triton_ops.ops.topk.topk import Topk


def topk(call: Topk, rows: ShardedRows, lengths: Tensor | None, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    if starts is None and lengths is not None:
        starts = torch.zeros_like(lengths)
    winners = _winners(rows, call.k, call.largest, call.sorted, call.by, lengths, starts)
    values, indices = with_gradient(rows, *winners)
    return values, indices.to(call.index_dtype or torch.int64)


def with_gradient(rows: ShardedRows, values: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Elements of the whole rows, from the last axis to the rows' own."""
    values, indices = (each.movedim(-1, rows.dim).contiguous() for each in (values, indices))
    return _Winners.apply(rows.local, values, indices - rows.start, rows.holds(indices), rows.dim), indices


def _winners(
    rows: ShardedRows,
    k: int,
    largest: bool = True,
    sorted: bool = True,
    by: str = "value",
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the whole rows' winners, along the last axis."""
    part = rows.local.detach().movedim(rows.dim, -1)
    window: dict[str, Any] = (
        {} if starts is None else {"lengths": lengths, "starts": starts.long().clamp(min=-(2**62)) - rows.start}
    )
    values, indices = triton_ops.topk(part, min(k, rows.length), -1, largest, sorted=False, by=by, **window)
    return rows.merge(values, indices, k, largest, sorted, by, has_unfilled=bool(window))


class _Winners(torch.autograd.Function):
    """Every rank has the winners' whole gradient, and keeps that of its own."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, values: Tensor, columns: Tensor, is_own: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(columns, is_own)
        ctx.shape, ctx.dim = part.shape, dim
        return values.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (columns, is_own), gradient = ctx.saved_tensors, grad.new_zeros(ctx.shape)
        if gradient.numel():
            gradient.scatter_add_(ctx.dim, columns * is_own, grad.masked_fill(~is_own, 0))
        return gradient, None, None, None, None


def in_top_k(call: InTopK, rows: ShardedRows, targets: Tensor) -> tuple[Tensor]:
    classes, targets = call.predictions.shape[-1], targets.long()
    hits = (targets >= 0) & (targets < classes) & (call.k > 0)
    if 0 < call.k < classes:
        hits &= _ranks_high_enough(rows, targets[..., None], call.k, call.ties)
    if call.finite_only:
        is_finite = triton_ops.in_top_k(rows.local, torch.zeros_like(targets), classes, finite_only=True)
        hits &= rows.from_all_parts((is_finite | (rows.length == 0)).byte()).bool().all(0)
    return (hits,)


def _ranks_high_enough(rows: ShardedRows, targets: Tensor, k: int, ties: str) -> Tensor:
    """With all ties for it, a target must reach the k-th best. With all against it, it must beat the next."""
    values, indices = _winners(rows, k + (ties == "exclude"))
    if ties == "index":
        return (indices == targets).any(-1)
    held = as_bits(rows.own_values(targets)).long() * rows.holds(targets)
    own = rows.from_all_parts(held).sum(0).to(as_bits(values).dtype).view(values.dtype)
    return triton_ops.in_top_k(torch.cat([own, values[..., -1:]], -1), torch.zeros_like(targets[..., 0]), 1, ties=ties)
