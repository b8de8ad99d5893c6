"""The flags, inputs and baselines of the log-softmax ops."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from typing_extensions import Self

from triton_ops.core.integers import ceil_pow2
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.common.cases import TABLE_FLAGS, MatmulCase, table_from
from triton_ops.ops.head.base import Head, with_last_axis
from triton_ops.ops.head.linear_log_softmax import LinearGatherLogSoftmax, LinearTopkLogSoftmax
from triton_ops.ops.head.linear_log_softmax_backward import LinearLogSoftmaxBackward
from triton_ops.ops.head.log_softmax import GatherLogSoftmax, TopkLogSoftmax, gather_log_softmax, topk_log_softmax
from triton_ops.ops.head.reference import Scale, chosen_logits
from triton_ops.tuning import data, verify
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.notation import BIAS, K


class TopkLogSoftmaxCase(OpCase, TopkLogSoftmax):
    flags, is_rounded, hard_data = (K,), True, data.HARD_DATA

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [1.0, None, None]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return topk_log_softmax(inputs[0], self.k, temperature=inputs[1])

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return inputs[0].float().log_softmax(-1).topk(self.k)


class GatherLogSoftmaxCase(OpCase, GatherLogSoftmax):
    flags, is_rounded = (K,), True

    @property
    def k(self) -> int:
        return max(with_last_axis(self.indices, len(self.logits.shape)).shape[-1], 1)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        return cls(first, contiguous((*first.shape[:-1], fields["k"]), torch.int64))

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [data.random_indices(self.indices.shape, first.shape[-1], first.device), 1.0, None, None, None]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return (gather_log_softmax(*inputs[:2], temperature=inputs[2]),)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return (inputs[0].float().log_softmax(-1).gather(-1, inputs[1]),)


class HeadCase(MatmulCase, Head):
    family, flags = "head", (*TABLE_FLAGS, BIAS)

    @staticmethod
    def factors_from(first: TensorSpec, n: int, float32_table: bool, bias: bool) -> tuple[tuple[Any, ...], Any]:
        """The three factors that the flags describe, and the option `autocast`."""
        weight, autocast = table_from(first, n, float32_table)
        return (first, weight, contiguous((n,), weight.dtype) if bias else None), autocast

    @property
    def elements(self) -> int:
        return max(super().elements, math.prod(self.leading) * self.weight.shape[0])

    def make_factors(self, device: torch.device) -> list[Any]:
        """The logits are exact sums, so that only one rounding of them is right. Their spread is about 2."""
        width, specs = self.weight.shape[1], (self.input, self.weight, self.bias)
        factors: list[Any] = [x and data.filled(x, data.USUAL_DATA, 0, device, seed) for seed, x in enumerate(specs)]
        scales = (1, *[2 / ceil_pow2(math.isqrt(width))] * 2)
        return [
            x if x is None else data.for_exact_sums(x, width).mul_(by) for x, by in zip(factors, scales, strict=True)
        ]

    def baseline_log_probs(self, input: Tensor, weight: Tensor, bias: Any) -> Tensor:
        return linear(input, weight.to(self.dtype), bias.to(self.dtype) if self.bias else None).float().log_softmax(-1)

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return verify.is_close(result, expected)

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        return verify.is_close_in_norm(result, expected, self.dtype)


class LinearGatherLogSoftmaxCase(HeadCase, LinearGatherLogSoftmax):
    expected = LinearGatherLogSoftmax.in_torch

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        indices = contiguous((*first.shape[:-1], fields.pop("k")), torch.int64)
        factors, autocast = cls.factors_from(first, **fields)
        return cls(*factors, indices, autocast=autocast)  # type: ignore[call-arg,misc]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        indices = data.random_indices(self.indices.shape, self.weight.shape[0], device)
        return [*self.make_factors(device), indices, 1.0, None, None, None]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return (self.baseline_log_probs(*inputs[:3]).gather(-1, inputs[3]),)


class LinearTopkLogSoftmaxCase(HeadCase, LinearTopkLogSoftmax):
    expected = LinearTopkLogSoftmax.in_torch

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        k = fields.pop("k")
        factors, autocast = cls.factors_from(first, **fields)
        return cls(*factors, k, autocast=autocast)  # type: ignore[call-arg,misc]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        return [*self.make_factors(device), 1.0, None, None]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return self.baseline_log_probs(*inputs[:3]).topk(self.k)


class LinearLogSoftmaxBackwardCase(HeadCase, LinearLogSoftmaxBackward):
    differentiated = ()

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        shape = (*first.shape[:-1], fields.pop("k"))
        factors, autocast = cls.factors_from(first, **fields)
        indices, scores, grad = (contiguous(shape, dtype) for dtype in (torch.int64, first.dtype, torch.float32))
        others = indices, scores, contiguous((*shape[:-1], 2), torch.float32), grad
        return cls(*factors, *others, of_bias=fields["bias"], autocast=autocast)  # type: ignore[call-arg,misc]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        factors = self.make_factors(device)
        indices = data.random_indices(self.indices.shape, self.weight.shape[0], device)
        (input, weight, bias), scores, normalisers = self.as_float32(factors), [], []
        for scale, x, own in self.row_chunks(Scale(1.0, None), input, indices):
            scores.append(chosen_logits(logits := self.logits_of(x, weight, bias), own))
            normalisers.append(scale.normalisers(logits, moments=0))
        saved = torch.cat(scores).view(self.scores.shape), torch.cat(normalisers).view(self.normalisers.shape)
        grad = data.filled(self.grad, data.USUAL_DATA, -1, device, seed=9)
        return [*factors, indices, *saved, grad, None, None, 1.0, None, None, None]

    def baseline(self, *inputs: Any) -> Sequence[Any]:
        (input, weight, bias, indices), grad = inputs[:4], inputs[6]
        term = self.baseline_log_probs(input, weight, bias).exp() * -grad.sum(-1, keepdim=True)
        of_logits = term.scatter_add_(-1, indices, grad).to(self.dtype).flatten(0, -2)
        of_weight = (of_logits.T @ input.flatten(0, -2)).to(weight.dtype)
        return of_logits @ weight.to(self.dtype), of_weight, of_logits.sum(0) if self.bias else None

    def expected(self, *inputs: Any) -> Sequence[Any]:
        return self.reference(*inputs)

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return self.is_right_gradient(result, expected)
