"""The ops that find a threshold, on rows that are cut. The ranks exchange 256 counts for each byte of a key.

Each function takes this rank's operands, and gives its results.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.scalars import fill_encoder
from triton_ops.core.tensors import as_bits, signed_like
from triton_ops.integrations.dtensor.rows import ShardedRows
from triton_ops.integrations.dtensor.selection import with_gradient
from triton_ops.ops.thresholds import reference
from triton_ops.ops.thresholds.kernels.mass import UNIT
from triton_ops.ops.thresholds.kthvalue import Kthvalue, Median, Nanmedian, are_equal, share_of
from triton_ops.ops.thresholds.quantile import Quantile
from triton_ops.ops.thresholds.reference import odds
from triton_ops.ops.thresholds.top_p_mask import TopPMask
from triton_ops.ops.thresholds.topk_mask import TopkMaskPerRow
from triton_ops.ops.topk.reference import ranking


class _Ordered:
    """This rank's part of the rows, along the last axis, with int64 keys that ascend in top-k's order."""

    def __init__(self, rows: ShardedRows, largest: bool = False, by: str = "value") -> None:
        self.rows, self.part = rows, rows.local.detach().movedim(rows.dim, -1)
        ranked, most = ranking(self.part, by), torch.iinfo(signed_like(self.part.dtype)).max
        if ranked.is_floating_point():
            bits = as_bits(ranked).long()
            keys = torch.where(bits < 0, bits ^ most, bits)
        else:
            keys = ranked.long() - (0 if ranked.is_signed() else most + 1)
        self.keys = ~keys if largest else keys

    def total(self, terms: Tensor) -> Tensor:
        return self.rows.from_all_parts(terms.sum(-1, keepdim=True)).sum(0)

    def reach(self, goal: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Finds the element at which the running count, or sum of `weights`, reaches a `goal` of at least 1.

        Returns which elements are better, which tie with it, and which of those come no later than it does.
        """
        weights = torch.ones_like(self.keys) if weights is None else weights
        is_before, is_tied = (torch.full_like(self.keys, each, dtype=torch.bool) for each in (False, True))
        for byte in reversed(range(self.part.element_size())):
            digits = (self.keys >> 8 * byte) & 255 ^ (128 if byte + 1 == self.part.element_size() else 0)
            counts = digits.new_zeros(*digits.shape[:-1], 256).scatter_add_(-1, digits, weights * is_tied)
            counts = self.rows.from_all_parts(counts).sum(0)
            falls_short = counts.cumsum(-1) < goal
            digit, goal = falls_short.sum(-1, keepdim=True), goal - (counts * falls_short).sum(-1, keepdim=True)
            is_before, is_tied = is_before | (is_tied & (digits < digit)), is_tied & (digits == digit)
        weights = weights * is_tied
        earlier = self.rows.of_earlier_parts(weights.sum(-1, keepdim=True)) + weights.cumsum(-1) - weights
        return is_before, is_tied, is_tied & (earlier < goal)

    def element(self, rank: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the value of this rank, which has a gradient, and its index, along the rows' own axis."""
        rows, taken = self.rows, self.reach(rank)[2]
        ends = torch.arange(rows.start + 1, rows.start + rows.length + 1, device=rank.device) * taken
        last = torch.nn.functional.pad(ends, (1, 0)).amax(-1, keepdim=True) - 1
        bits = (as_bits(self.part).long() * (ends == last + 1) * taken).sum(-1, keepdim=True)
        lasts, bits = rows.from_all_parts(torch.stack([last, bits], -1)).unbind(-1)
        index, part = lasts.max(0, keepdim=True)
        value = bits.gather(0, part).to(signed_like(self.part.dtype)).view(self.part.dtype)
        return with_gradient(rows, value[0], index[0])

    def numbers(self) -> Tensor:
        return self.total(~self.part.isnan())

    def unless_nan(self, rank: Tensor, n: int) -> Tensor:
        """Replaces the rank by that of the first NaN, in a row that has one."""
        nans = self.total(self.part.isnan())
        return torch.where(nans > 0, n - nans + 1, rank)

    def keep(self, is_kept: Tensor, function: str, fill: float) -> tuple[Tensor, None]:
        fill_encoder(function, self.part.dtype)(fill)  # for its checks
        return self.rows.local.masked_fill(~is_kept.movedim(-1, self.rows.dim), fill).contiguous(), None


def kthvalue(call: Kthvalue, rows: ShardedRows, ks: Tensor | None) -> Sequence[Tensor]:
    rank = rows.local.new_full([1], call.k, dtype=torch.int64) if ks is None else ks[..., None].long().clamp(1, call.n)
    return _Ordered(rows).element(rank)


def median(call: Median, rows: ShardedRows) -> Sequence[Tensor]:
    ordered = _Ordered(rows)
    if isinstance(call, Nanmedian):
        middle = (ordered.numbers().clamp(min=1) + 1) // 2
    else:
        middle = ordered.unless_nan(rows.local.new_full([1], (call.n + 1) // 2, dtype=torch.int64), call.n)
    value, index = ordered.element(middle)
    if not (call.shares_gradient and value.requires_grad):
        return value, index
    ties = are_equal(rows.local.detach(), value.detach())
    count = ordered.total(ties.movedim(rows.dim, -1)).movedim(-1, rows.dim)
    return _SharedByTies.apply(rows.local, value.detach(), ties, count), index


class _SharedByTies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, value: Tensor, ties: Tensor, count: Tensor) -> Tensor:
        ctx.save_for_backward(ties, count)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ties, count = ctx.saved_tensors
        return torch.where(ties, share_of(grad, count), 0), None, None, None


def quantile(call: Quantile, rows: ShardedRows, qs: Tensor | None) -> Sequence[Tensor]:
    ordered = _Ordered(rows)
    numbers = [ordered.numbers().movedim(-1, rows.dim)] if call.nans == "skip" else []
    ranks, weights = call.wanted(qs, rows.local.device, *numbers)
    ranks = ranks.movedim(rows.dim, -1)
    ranks = ranks if numbers else ordered.unless_nan(ranks, call.n)
    found = [ordered.element(rank) for rank in ranks.split(1, -1)]
    values, indices = (torch.cat(each, rows.dim) for each in zip(*found, strict=True))
    return reference.interpolated(values, weights, rows.dim, call.pair), values, indices, *numbers


def topk_mask_per_row(call: TopkMaskPerRow, rows: ShardedRows, ks: Tensor, fill: float) -> tuple[Tensor, None]:
    ordered, ks = _Ordered(rows, largest=True, by=call.by), ks[..., None].long()
    is_before, is_tied, is_taken = ordered.reach(ks.clamp(1, call.n))
    return ordered.keep((is_before | (is_tied if call.keep_ties else is_taken)) & (ks > 0), "topk_mask", fill)


def top_p_mask(call: TopPMask, rows: ShardedRows, *others: Any) -> tuple[Tensor, None]:
    ordered, (p, k, temperature) = _Ordered(rows, largest=True), call.settings(rows.local, *others)
    padded = torch.nn.functional.pad(ordered.part.float(), (1, 0), value=-torch.inf)
    peak = rows.from_all_parts(padded.amax(-1, keepdim=True)).amax(0)
    masses = (odds(ordered.part, peak, temperature) * UNIT.value).round().long()
    is_allowed = torch.ones_like(masses, dtype=torch.bool)
    if k is not None:
        is_before, _, is_taken = ordered.reach(k)
        is_allowed = is_before | is_taken
    masses = torch.where(peak == -torch.inf, 1, masses) * is_allowed
    share = p.double().where((p > 0) & (peak != -torch.inf), 0).clamp(max=1)  # a row of -inf keeps its first
    total = ordered.total(masses)
    is_before, _, is_taken = ordered.reach((share * total).ceil().long().minimum(total).clamp(min=1), masses)
    return ordered.keep(
        is_allowed & (is_before | is_taken | (p >= 1)), call.name, call.by_name((rows.local, *others)).fill
    )
