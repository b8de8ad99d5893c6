"""The flags, inputs and baselines of `topk` and `in_top_k`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from triton_ops.core.integers import ceil_div
from triton_ops.core.tensors import TensorSpec, contiguous, without
from triton_ops.ops.topk import reference
from triton_ops.ops.topk.in_top_k import TIES, InTopK
from triton_ops.ops.topk.topk import RANKINGS, Topk
from triton_ops.tuning import data
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.notation import DIM, Flag, K, switch

BY = Flag("by", "value or abs.", RANKINGS)
SMALLEST, UNSORTED = switch("smallest", "largest=False.", "largest"), switch("unsorted", "sorted=False.", "sorted")
LENGTHS, STARTS = switch("lengths", "with a length for each row."), switch("starts", "with a start for each row.")
_INT32 = switch("int32", "index_dtype=torch.int32.")


class TopkCase(OpCase, Topk):
    family, hard_data = "topk", data.HARD_DATA

    flags = (K, DIM, BY, SMALLEST, UNSORTED, LENGTHS, STARTS, _INT32)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        for name in ("lengths", "starts"):
            fields[name] = contiguous(without(first.shape, fields["dim"]), torch.int64) if fields[name] else None
        fields["index_dtype"] = torch.int32 if fields.pop("int32") else torch.int64
        return cls(first, **fields)

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        """The lengths are causal. With starts, four sequences are packed into a row."""
        ends = data.causal_lengths(without(first.shape, self.dim), self.n, first.device) if self.has_windows else 0
        each = ceil_div(self.n, 4)
        starts = (ends - 1) // each * each if self.starts else 0
        return [self.lengths and ends - starts, self.starts and starts]

    def baseline(self, input: Tensor, *window: Any) -> Sequence[Tensor]:
        ranked = input.abs() if self.by == "abs" else input
        if self.has_windows:
            positions = torch.arange(self.n, device=input.device).view(
                -1, *[1] * (input.ndim - 1 - self.dim % input.ndim)
            )
            is_outside = reference.outside(positions.expand(input.shape), self.dim, *window)
            ranked = ranked.masked_fill(is_outside, reference.unfilled_value(input.dtype, self.largest, "value"))
        values, indices = torch.topk(ranked, min(self.k, self.n), self.dim, self.largest, self.sorted)
        if self.by == "abs":
            values = input.gather(self.dim, indices)
        if self.has_windows:
            indices = indices.masked_fill(reference.outside(indices, self.dim, *window), -1)
        return values, indices.to(self.index_dtype)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        values, indices = super().expected(inputs[0].detach(), *inputs[1:])
        if inputs[0].requires_grad:  # the reference copies bits, which have no gradient
            values = inputs[0].gather(self.dim, indices.long().clamp(min=0)).where(indices >= 0, values)
        return values, indices


class InTopKCase(OpCase, InTopK):
    flags = (K, Flag("ties", "index, include or exclude.", TIES), switch("finite-only", "finite_only=True."))

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        return cls(first, contiguous(first.shape[:-1], torch.int64), **fields)

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [data.borderline_targets(first, self.k)]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        predictions, targets = inputs[0], inputs[1][..., None]
        if self.ties == "index":
            hits = (predictions.topk(min(self.k, predictions.shape[-1])).indices == targets).any(-1)
        elif self.ties == "include":
            hits = (predictions > predictions.gather(-1, targets)).sum(-1) < self.k
        else:
            hits = (predictions >= predictions.gather(-1, targets)).sum(-1) <= self.k
        return (hits & predictions.isfinite().all(-1) if self.finite_only else hits,)
