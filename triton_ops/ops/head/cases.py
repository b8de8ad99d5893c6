"""The flags, inputs and baselines of the log-softmax ops and the cross-entropy."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear
from torch.utils.checkpoint import checkpoint
from typing_extensions import Self

from triton_ops.core.integers import ceil_pow2
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.common.cases import FLOAT32_TABLE, TABLE_FLAGS, MatmulCase, N, table_from
from triton_ops.ops.head.base import Head, with_last_axis
from triton_ops.ops.head.cross_entropy import LinearCrossEntropy, linear_cross_entropy
from triton_ops.ops.head.linear_log_softmax import LinearGatherLogSoftmax, LinearTopkLogSoftmax
from triton_ops.ops.head.linear_log_softmax_backward import LinearLogSoftmaxBackward
from triton_ops.ops.head.log_softmax import GatherLogSoftmax, TopkLogSoftmax, gather_log_softmax, topk_log_softmax
from triton_ops.ops.head.reference import Scale, chosen_logits
from triton_ops.tuning import data, verify
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.notation import BIAS, Flag, K, switch

UNROUNDED = switch("unrounded", "with round_logits=False.", negated="round_logits")
FROZEN_INPUT = switch("frozen-input", "with no gradient of the input.", negated="of_input")
FROZEN_WEIGHT = switch("frozen-weight", "with no gradient of the weight or the bias.", negated="of_weight")
IGNORE_INDEX = -100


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
    family = "head"
    flags: ClassVar[tuple[Flag, ...]] = (*TABLE_FLAGS, BIAS, UNROUNDED)

    @classmethod
    def with_factors(cls, first: TensorSpec, n: int, float32_table: bool, bias: bool, **others: Any) -> Any:
        """Returns the call with the three factors that the flags describe."""
        weight, autocast = table_from(first, n, float32_table)
        factors = {"input": first, "weight": weight, "bias": contiguous((n,), weight.dtype) if bias else None}
        return cls(**factors, **others, autocast=autocast)  # type: ignore[call-arg]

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

    def baseline_logits(self, input: Tensor, weight: Tensor, bias: Any) -> Tensor:
        factors: list[Any] = [x if x is None else x.to(self.dtype).to(self.logit_dtype) for x in (input, weight, bias)]
        return linear(*factors).float()

    def baseline_log_probs(self, input: Tensor, weight: Tensor, bias: Any) -> Tensor:
        return self.baseline_logits(input, weight, bias).log_softmax(-1)

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return verify.is_close(result, expected)

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        return verify.is_close_in_norm(result, expected, self.dtype)


class LinearGatherLogSoftmaxCase(HeadCase, LinearGatherLogSoftmax):
    expected = LinearGatherLogSoftmax.in_torch

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        indices = contiguous((*first.shape[:-1], fields.pop("k")), torch.int64)
        return cls.with_factors(first, **fields, indices=indices)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        indices = data.random_indices(self.indices.shape, self.weight.shape[0], device)
        return [*self.make_factors(device), indices, 1.0, None, None, None]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return (self.baseline_log_probs(*inputs[:3]).gather(-1, inputs[3]),)


class LinearTopkLogSoftmaxCase(HeadCase, LinearTopkLogSoftmax):
    expected = LinearTopkLogSoftmax.in_torch

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        return cls.with_factors(first, **fields)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        return [*self.make_factors(device), 1.0, None, None]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return self.baseline_log_probs(*inputs[:3]).topk(self.k)


class LinearLogSoftmaxBackwardCase(HeadCase, LinearLogSoftmaxBackward):
    differentiated = ()

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        shape = (*first.shape[:-1], fields.pop("k"))
        logit_dtype = first.dtype if fields["round_logits"] else torch.float32
        indices, scores, grad = (contiguous(shape, dtype) for dtype in (torch.int64, logit_dtype, torch.float32))
        fields |= {"indices": indices, "scores": scores, "normalisers": contiguous((*shape[:-1], 2), torch.float32)}
        return cls.with_factors(first, **fields, grad=grad, of_bias=fields["bias"])

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        factors = self.make_factors(device)
        indices = data.random_indices(self.indices.shape, self.weight.shape[0], device)
        (input, weight, bias), scores, normalisers = self.as_float32(factors), [], []
        for scale, x, own in self.row_chunks(Scale(1.0, None), input, indices):
            scores.append(chosen_logits(logits := self.logits_of(x, weight, bias), own))
            normalisers.append(scale.normalisers(logits, moments=0))
        saved = torch.cat(scores).view(self.scores.shape), torch.cat(normalisers).view(self.normalisers.shape)
        grad = data.filled(self.grad, data.USUAL_DATA, -1, device, seed=9)
        return [*factors, indices, *saved, grad, None, None, 1.0, None, None, None, None, None]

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


class LinearCrossEntropyCase(HeadCase, LinearCrossEntropy):
    """It is a mean loss."""

    flags, hard_data = (N, FLOAT32_TABLE, BIAS, UNROUNDED, FROZEN_INPUT, FROZEN_WEIGHT), (data.IGNORED_LABELS,)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        target, of_bias = contiguous(first.shape[:-1], torch.int64), fields["bias"] and fields["of_weight"]
        return cls.with_factors(first, **fields, target=target, of_bias=of_bias)

    @property
    def differentiated(self) -> Sequence[int]:
        return [at for at, is_wanted in enumerate((self.of_input, self.of_weight, self.of_bias)) if is_wanted]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        target = data.random_indices((*self.leading, 1), self.weight.shape[0], device)[..., 0]
        target = data.with_ignored_labels(target, IGNORE_INDEX) if kind == data.IGNORED_LABELS else target
        return [*self.make_factors(device), target, None, 1.0, None, None, IGNORE_INDEX, None, None]

    def ours(self, *inputs: Any, **_: Any) -> Sequence[Tensor]:
        input, weight, bias, target = inputs[:4]
        # The meta device has no autocast, not even one that is switched off.
        with torch.autocast(input.device.type, self.autocast) if self.autocast else contextlib.nullcontext():
            return (linear_cross_entropy(input, weight, target, linear_bias=bias, round_logits=self.round_logits),)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return (cross_entropy(self.baseline_logits(*inputs[:3]).flatten(0, -2), inputs[3].flatten()),)

    def expected(self, *inputs: Any) -> Sequence[Any]:
        if any(x is not None and x.requires_grad for x in inputs[:3]):
            return (self._differentiable_loss(*self.as_float32(inputs[:4])),)
        results = dict(zip(self.result_names, self.reference(*inputs), strict=True))
        if self.keeps_logit_grads:  # they are not float32, and the input's sums are made of them
            results["weight_sums"] = None
        return list(results.values())

    def _differentiable_loss(self, input: Tensor, weight: Tensor, bias: Any, target: Tensor) -> Tensor:
        """The logits' gradient is not rounded, because that of a mean would underflow in float16."""

        def of_row_chunk(x: Tensor, own: Tensor) -> Tensor:
            logits = linear(x, weight, bias)
            return cross_entropy(logits + (logits.to(self.logit_dtype) - logits).detach(), own[:, 0], reduction="sum")

        chunks = self.row_chunks(Scale(1.0, None), input, target)
        sums = [checkpoint(of_row_chunk, x, own, use_reentrant=False) for _, x, own in chunks]
        return torch.stack(sums).sum() / (target != IGNORE_INDEX).sum()

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return self.is_right_gradient(result, expected) if result.ndim else super().is_right(result, expected)
