"""The ops that choose along a row, on DTensors."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import Partial, Replicate

from triton_ops.integrations.dtensor.placement import as_dtensor, assemble, local_part, mesh_of
from triton_ops.integrations.dtensor.rows import ShardedRows
from triton_ops.ops.fused import library
from triton_ops.ops.fused.in_top_k import InTopKCall
from triton_ops.ops.fused.mask import TopkMaskCall
from triton_ops.ops.fused.registration import result_specs
from triton_ops.ops.fused.route import RouteCall
from triton_ops.ops.topk import api
from triton_ops.ops.topk.checks import check_lengths, result_shape
from triton_ops.reference import as_bits


def topk(
    input: Tensor, k: int, dim: int, largest: bool, sorted: bool, by: str, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    shape = result_shape(input.shape, input.dtype, k, dim)
    if lengths is not None:
        check_lengths(lengths.shape, lengths.dtype, input.shape, dim)
    rows = ShardedRows(input, mesh_of("topk", input, lengths), dim)
    if lengths is not None and shape:
        lengths = lengths.expand([size for axis, size in enumerate(shape) if axis != rows.dim]).unsqueeze(rows.dim)
        lengths = rows.part_of(lengths).squeeze(rows.dim)
    elif lengths is not None:
        lengths = rows.part_of(lengths)
    if rows.cuts:
        values, indices = (
            each.movedim(-1, dim).contiguous() for each in _winners(rows, k, largest, sorted, by, lengths)
        )
        values = _Winners.apply(rows.local, values, indices - rows.start, rows.holds(indices), rows.dim)
    else:
        values, indices = api.topk(rows.local, k, dim, largest, sorted, by=by, lengths=lengths)
    return rows.result(values, shape), rows.result(indices, shape)


def _winners(
    rows: ShardedRows,
    k: int,
    largest: bool = True,
    sorted: bool = True,
    by: str = "value",
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Of rows that are cut, along the last axis."""
    part = rows.local.detach().movedim(rows.dim, -1)
    own_lengths = None if lengths is None else lengths.long().clamp(min=0) - rows.start
    values, indices = api.topk(part, min(k, rows.length), -1, largest, sorted=False, by=by, lengths=own_lengths)
    return rows.merge(values, indices, k, largest, sorted, by, has_unfilled=lengths is not None)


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


def in_top_k(predictions: Tensor, targets: Tensor, k: int, ties: str, finite_only: bool) -> Tensor:
    result_specs(InTopKCall, predictions, targets, k, ties, finite_only)
    rows = ShardedRows(predictions, mesh_of("in_top_k", predictions, targets))
    if not rows.cuts:
        return rows.result(library.in_top_k(rows.local, rows.part_of(targets), k, ties, finite_only), targets.shape)
    classes, own_targets = predictions.shape[-1], rows.part_of(targets).long()
    hits = (own_targets >= 0) & (own_targets < classes) & (k > 0)
    if 0 < k < classes:
        hits &= _ranks_high_enough(rows, own_targets[..., None], k, ties)
    if finite_only:
        is_finite = library.in_top_k(rows.local, torch.zeros_like(own_targets), classes, "index", True)
        hits &= rows.from_all_parts((is_finite | (rows.length == 0)).byte()).bool().all(0)
    return rows.result(hits, targets.shape)


def _ranks_high_enough(rows: ShardedRows, targets: Tensor, k: int, ties: str) -> Tensor:
    """With all ties for it, a target must reach the k-th best. With all against it, it must beat the next."""
    values, indices = _winners(rows, k + (ties == "exclude"))
    if ties == "index":
        return (indices == targets).any(-1)
    held = as_bits(rows.own_values(targets)).long() * rows.holds(targets)
    own = rows.from_all_parts(held).sum(0).to(as_bits(values).dtype).view(values.dtype)
    return library.in_top_k(torch.cat([own, values[..., -1:]], -1), torch.zeros_like(targets[..., 0]), 1, ties, False)


def topk_mask(input: Tensor, fill: float, k: int, dim: int, by: str, keep_ties: bool) -> tuple[Tensor, None]:
    result_specs(TopkMaskCall, input, fill, k, dim, by, keep_ties)
    rows = ShardedRows(input, mesh_of("topk_mask", input), dim, may_be_cut=False)
    result = rows.result(library.topk_mask(rows.local, fill, k, dim, by, keep_ties)[0], input.shape)
    placements = [Replicate() if each.is_partial() else each for each in as_dtensor(input, rows.mesh).placements]
    return result.redistribute(rows.mesh, placements), None


def moe_route(logits: Tensor, bias: Tensor | None, *options: Any) -> tuple[Tensor | None, ...]:
    """The counts of ranks with different tokens are left as terms of a sum, which costs no communication."""
    specs = result_specs(RouteCall, logits, bias, *options)
    rows = ShardedRows(logits, mesh_of("moe_route", logits, bias), may_be_cut=False)
    bias = None if bias is None else local_part(bias, rows.mesh, [Replicate()] * rows.mesh.ndim)
    weights, experts, scores, counts = library.moe_route(rows.local, bias, *options)
    summed = [each if each.is_replicate() else Partial() for each in rows.placements]
    *_, return_scores, return_counts = options
    return (
        rows.result(weights, specs[0].shape),
        rows.result(experts, specs[1].shape),
        rows.result(scores, specs[2].shape) if return_scores else None,
        assemble(counts, rows.mesh, summed, specs[3].shape) if return_counts else None,
    )
