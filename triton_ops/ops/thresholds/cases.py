"""The flags, inputs and baselines of the ops on ranks and of the masks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from triton_ops.core.entry import call
from triton_ops.core.integers import ceil_div
from triton_ops.core.tensors import TensorSpec, contiguous, without
from triton_ops.ops.thresholds import reference
from triton_ops.ops.thresholds.base import Ranked
from triton_ops.ops.thresholds.kthvalue import Kthvalue, Median, Nanmedian, kthvalue, median, nanmedian
from triton_ops.ops.thresholds.quantile import INTERPOLATIONS, Nanquantile, Quantile, nanquantile, quantile
from triton_ops.ops.thresholds.top_p_mask import TopPMask, top_p_mask
from triton_ops.ops.thresholds.topk_mask import TopkMask, TopkMaskPerRow
from triton_ops.ops.topk.cases import BY
from triton_ops.tuning import data, verify
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.notation import DIM, Flag, K, switch

PER_ROW = Flag("per-row", "with a k for each row, which is --k on average.", False, stands_for="ks")


KEEP_TIES = switch("keep-ties", "keep_ties=True.")


class RankedCase(OpCase, Ranked):
    family, hard_data = "thresholds", data.HARD_DATA

    def beside(self, per_row: Tensor) -> Tensor:
        """A tensor with a value for each row, with an axis at `dim`."""
        return per_row.expand(without(self.input.shape, self.dim)).unsqueeze(self.dim)


class OneRankCase(RankedCase):
    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        values, indices = super().expected(inputs[0].detach(), *inputs[1:])
        return inputs[0].gather(self.dim, indices) if inputs[0].requires_grad else values, indices


class KthvalueCase(OneRankCase, Kthvalue):
    flags = (K, DIM, PER_ROW)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        ks = contiguous(without(first.shape, fields["dim"]), torch.int64) if fields.pop("ks") else None
        return cls(first, **fields, ks=ks)

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [self.ks and data.varied_ks(self.ks.shape, self.k, self.n, first.device)]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return kthvalue(inputs[0], inputs[1] if self.ks else self.k, self.dim, keepdim=True)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        input, ks = inputs
        if ks is None:
            return torch.kthvalue(input, self.k, self.dim, keepdim=True)
        return [each.gather(self.dim, self.beside(ks) - 1) for each in input.sort(self.dim)]


class MedianCase(OneRankCase, Median):
    flags = (DIM,)

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return median(inputs[0], self.dim, keepdim=True)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return torch.median(inputs[0], self.dim, keepdim=True)


class NanmedianCase(MedianCase, Nanmedian):
    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return nanmedian(inputs[0], self.dim, keepdim=True)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return torch.nanmedian(inputs[0], self.dim, keepdim=True)


class QuantileCase(RankedCase, Quantile):
    flags = (
        Flag("q", "the quantile, from 0 to 1.", float),
        DIM,
        Flag("quantiles", "how many a tensor q holds, in place of --q.", None),
        Flag("interpolation", "linear, lower, higher, nearest or midpoint.", INTERPOLATIONS),
    )

    @property
    def quantiles(self) -> int | None:
        return self.qs and self.qs.shape[0]

    def spelled(self, flag: Flag) -> str:
        return "" if flag.name == "q" and self.qs else super().spelled(flag)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        q, count = fields.pop("q"), fields.pop("quantiles")
        if (q is None) == (count is None) or (count is not None and not 1 <= count <= 2**20):
            raise ValueError(f"{cls.name} needs either --q, or --quantiles from 1 to 2**20")
        return cls(first, q or 0.0, **fields, qs=count and contiguous([count], first.dtype))

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        evenly = torch.arange(1, self.count + 1, device=first.device) / (self.count + 1)
        return [self.qs and evenly.to(self.qs.dtype)]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return [self._along_dim(nanquantile if self.nans == "skip" else quantile, *inputs)]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        """torch takes no 16-bit floats."""
        wide: list[Any] = [x if x is None else x.to(reference.wide_dtype(self.input.dtype)) for x in inputs]
        return [self._along_dim(getattr(torch, self.name), *wide).to(self.input.dtype)]

    def _along_dim(self, function: Any, input: Tensor, qs: Tensor | None) -> Tensor:
        if qs is None:
            return function(input, self.q, self.dim, True, interpolation=self.interpolation)
        return function(input, qs, self.dim, interpolation=self.interpolation).movedim(0, self.dim)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        input, qs = inputs
        result, values, indices, *numbers = super().expected(input.detach(), qs)
        if input.requires_grad:  # the reference copies bits, which have no gradient
            weights = self.positions(qs, input.device, *numbers)[1]
            result = reference.interpolated(input.gather(self.dim, indices), weights, self.dim, self.pair)
        return result, values, indices, *numbers

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return verify.has_same_values(result, expected)

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        return verify.is_close(result, expected)


class NanquantileCase(QuantileCase, Nanquantile):
    pass


class TopkMaskCase(OpCase, TopkMask):
    hard_data = data.HARD_DATA

    flags = (K, DIM, BY, KEEP_TIES)

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [0]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        input, fill = inputs
        ranked = input.abs() if self.by == "abs" else input
        values, indices = ranked.topk(self.k, self.dim, sorted=False)
        if self.keep_ties:
            return (input.masked_fill(ranked < values.amin(self.dim, keepdim=True), fill),)
        values = input.gather(self.dim, indices) if self.by == "abs" else values
        return (torch.full_like(input, fill).scatter_(self.dim, indices, values),)


class TopkMaskPerRowCase(RankedCase, TopkMaskPerRow):
    flags = (DIM, BY, KEEP_TIES)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        return cls(first, contiguous(without(first.shape, fields["dim"]), torch.int64), **fields)

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [data.varied_ks(self.ks.shape, ceil_div(self.n, 8), self.n, first.device), 0]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return call(TopkMaskPerRow, inputs, (self.dim, self.by, self.keep_ties))[:1]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        (input, ks, fill), dim = inputs, self.dim
        ranked = input.abs() if self.by == "abs" else input
        values, order = ranked.sort(dim, descending=True)
        if self.keep_ties:
            return (input.masked_fill(ranked < values.gather(dim, self.beside(ks) - 1), fill),)
        loses = reference.along(torch.arange(self.n, device=input.device), dim, input.ndim) >= self.beside(ks)
        return (input.masked_fill(torch.empty_like(loses).scatter_(dim, order, loses), fill),)


TOLERANCE = 1e-6  # where a running sum lies this close to p, the cut may differ from a float64 one


class TopPMaskCase(OpCase, TopPMask):
    family, hard_data = "thresholds", data.HARD_DATA

    flags = (Flag("k", "how many may be kept.", 0), PER_ROW)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        return cls(first, k=fields["k"], ks=contiguous(first.shape[:-1], torch.int64) if fields["ks"] else None)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """Three times the noise gives a peaked distribution, as a language model has. The other kinds are flat."""
        logits = data.filled(self.logits, kind, -1, device)
        if kind == data.USUAL_DATA:
            data.without_repeats(logits).mul_(3)
        ks = self.ks and data.varied_ks(self.ks.shape, self.k or 50, self.n, device)
        return [logits, 0.95, 1.0, -math.inf, None, ks, None]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        logits, p, temperature, fill, _, ks, _ = inputs
        return (top_p_mask(logits, p, k=ks if self.ks else self.k or None, temperature=temperature, fill=fill),)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        logits, p, _, fill, _, ks, _ = inputs
        if self.has_one_limit:
            best_first, order = logits.topk(self.k)
        else:
            best_first, order = logits.sort(descending=True)
        if ks is not None:
            best_first = best_first.masked_fill(torch.arange(self.n, device=ks.device) >= ks[..., None], -math.inf)
        probabilities = best_first.softmax(-1, dtype=torch.float32)
        kept = best_first.masked_fill(probabilities.cumsum(-1) - probabilities >= p, fill)
        return (torch.full_like(logits, fill).scatter_(-1, order, kept),)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        """The float64 cuts, but the op's own in the rows where the `TOLERANCE` allows those."""
        (logits, _, _, fill, *_), (p, k, temperature) = inputs, self.settings(*inputs)
        own = call(TopPMask, [logits.detach(), *inputs[1:]], (self.k,))[1]

        def of_part(logits: Tensor, own: Tensor, *ks: Tensor) -> Sequence[Tensor]:
            k, plain = ks[0] if ks else None, logits.detach()
            (fewest, order), (most, _) = (
                reference.kept_counts(plain, p + each, k, temperature) for each in (-TOLERANCE, TOLERANCE)
            )
            count = (order == own).byte().argmax(-1, keepdim=True) + 1
            is_allowed = (own >= 0) & (own < self.n) & (fewest <= count) & (count <= most)
            cuts = own.where(is_allowed, reference.cuts(plain, p, k, temperature))
            return self.kept(logits, logits, cuts, fill), cuts

        return verify.in_parts(of_part, [logits, own, *([] if k is None else [k.expand(own.shape)])])
