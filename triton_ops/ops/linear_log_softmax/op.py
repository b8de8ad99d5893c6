"""`linear_gather_log_softmax` and `linear_topk_log_softmax`.

Both also give the logits at their indices, the *scores*. Those and the normalisers are all that the backward pass
needs of the forward one.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.compat import require
from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Options, Output, Saved, optional_runtime, per_row, rows, runtime, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.linear_log_softmax.backward import LinearLogSoftmaxBackward
from triton_ops.ops.linear_log_softmax.head import Head
from triton_ops.ops.linear_log_softmax.planning import plan_gather, plan_topk
from triton_ops.ops.linear_log_softmax.space import GATHER_SPACE, TOPK_SPACE, choose_gather_config, choose_topk_config
from triton_ops.ops.linear_topk.space import Scoring
from triton_ops.ops.log_softmax.backward import with_zeros
from triton_ops.ops.log_softmax.reference import Scale, chosen_logits, gathered
from triton_ops.ops.log_softmax.softmax import LogProbs, as_ignore_index, scaling_operands, with_last_axis
from triton_ops.ops.log_softmax.temperature import WithMoments, temperature_gradient
from triton_ops.ops.products import autocast_dtype
from triton_ops.ops.topk.reference import topk
from triton_ops.tuning import data

_FACTORS = ("input", "weight", "bias")


def linear_gather_log_softmax(
    input: Tensor,
    weight: Tensor,
    indices: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = None,
    return_stats: bool = False,
) -> Any:
    """`gather_log_softmax(F.linear(input, weight, bias), indices, ...)`, without holding the logits in either pass.

    It follows autocast and the TF32 setting, and rounds the logits as `F.linear` does.

    Args:
        input: The hidden states, of shape (..., d), in float16, bfloat16 or float32.
        weight: Floats of shape (classes, d).
        indices: Integers of shape (..., any), or of shape (...) as labels are. They may repeat. A negative one is
            padding, which gives -inf and no gradient. One past the end is an `IndexError` on the CPU, and NaN on a GPU.
        bias: Floats of shape (classes,).
        temperature: Divides the logits. A positive number, or a tensor that broadcasts to the leading dimensions. A
            tensor has a gradient.
        softcap: A positive number. The logits first become `softcap * tanh(logits / softcap)`.
        ignore_index: An index that gives 0, and no gradient.
        return_stats: Whether to return a `LogProbs`, which also has each row's entropy and logsumexp.
    """
    name = "linear_gather_log_softmax"
    others = (*scaling_operands(name, temperature, softcap), as_ignore_index(name, ignore_index))
    results = call(
        LinearGatherLogSoftmax, (input, weight, bias, indices, *others), (return_stats, autocast_dtype(input))
    )
    return LogProbs(results[0], *results[2:4]) if return_stats else results[0]


def linear_topk_log_softmax(
    input: Tensor,
    weight: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`topk_log_softmax(F.linear(input, weight, bias), k, ...)`, without holding the logits in either pass.

    It follows autocast and the TF32 setting, and rounds the logits as `F.linear` does.

    Args:
        input: The hidden states, of shape (..., d), in float16, bfloat16 or float32.
        weight: Floats of shape (classes, d).
        k: From 0 to the number of classes.
        bias: Floats of shape (classes,).
        temperature: Divides the logits. A positive number, or a tensor that broadcasts to the leading dimensions. A
            tensor has a gradient.
        softcap: A positive number. The logits first become `softcap * tanh(logits / softcap)`.
    """
    scaling = scaling_operands("linear_topk_log_softmax", temperature, softcap)
    return call(LinearTopkLogSoftmax, (input, weight, bias, *scaling), (k, autocast_dtype(input)))[:2]


class _Forward(Head):
    @classmethod
    def differentiable(cls, operands: Operands, options: Options) -> Sequence[int]:
        return cls.positions_of(*_FACTORS, "temperatures")

    def backward(self, saved: Sequence[Any], grads: Sequence[Any], is_part: bool = False) -> Sequence[Tensor | None]:
        *factors, indices, scores, normalisers, temperatures, temperature, softcap, ignore_index = saved
        of_results = with_zeros(grads[0], indices), *(grads[2:4] if self.moments else (None, None))
        wanted = [bool(x and x.requires_grad) for x in (self.input, self.weight, self.bias)]
        scaling, gradients = (temperature, temperatures, softcap), {}
        if any(wanted):
            operands = (*factors, indices, scores, normalisers, *of_results, *scaling, ignore_index)
            options = (isinstance(self, LinearTopkLogSoftmax), is_part, *wanted, self.autocast)
            named = zip(_FACTORS, call(LinearLogSoftmaxBackward, operands, options), strict=True)
            gradients = dict(itertools.compress(named, wanted))
        if self.learns_temperature:
            gradients["temperatures"] = temperature_gradient(
                lambda chosen: call(LinearLogSoftmaxMoments, (*factors, chosen, *scaling, None), (True, self.autocast)),
                self.weight.shape[0],
                temperatures,
                indices,
                ignore_index,
                of_results,
                normalisers if is_part else None,
            )
        return self.by_operand(**gradients)

    def reference(self, *operands: Any) -> Any:
        with torch.no_grad():
            return self.expected(*operands)


@register
class LinearGatherLogSoftmax(_Forward):
    input: TensorSpec = rows()
    weight: TensorSpec = table()
    bias: TensorSpec | None = table()
    indices: TensorSpec = rows()
    temperature: Any = runtime()
    temperatures: TensorSpec | None = per_row(default=None, argument="temperature")
    softcap: Any = optional_runtime()
    ignore_index: Any = optional_runtime()
    return_stats: bool = False
    autocast: torch.dtype | None = None

    name = "linear_gather_log_softmax"
    schema = (
        "(Tensor input, Tensor weight, Tensor? bias, Tensor indices, Scalar temperature, Tensor? temperatures=None,"
        " Scalar? softcap=None, Scalar? ignore_index=None, bool return_stats=False, ScalarType? autocast=None)"
        " -> (Tensor log_probs, Tensor normalisers, Tensor entropy, Tensor logsumexp, Tensor scores)"
    )
    space = GATHER_SPACE

    @property
    def k(self) -> int:  # type: ignore[override]
        return with_last_axis(self.indices, len(self.input.shape)).shape[-1]

    @property
    def moments(self) -> int:
        return int(self.return_stats)

    def outputs(self) -> list[Output]:
        self.check_factors()
        self.check_temperatures()
        self.check_indices(self.indices)
        require(self.weight.shape[0] > 0, lambda: f"{self.name}: weight has no classes: its first size is 0")
        log_probs, scores = (contiguous(self.indices.shape, dtype) for dtype in (torch.float32, self.dtype))
        return [log_probs, *self.row_outputs(), scores]

    def is_vacuous(self) -> bool:
        return 0 in (self.leading if self.return_stats else self.indices.shape)

    def check_values(self, *operands: Any) -> None:
        self.check_classes(operands[3], self.weight.shape[0], operands[7])

    def plan(self, problem: Scoring, config: Any) -> Plan:
        return plan_gather(self, self.indices, problem, config or choose_gather_config(problem))

    def constant_results(self) -> Sequence[int]:
        return 1, 4

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        *tensors, temperature, temperatures, softcap, ignore_index = operands
        return (*tensors, results[4], results[1], temperatures), (temperature, softcap, ignore_index)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "LinearGatherLogSoftmax":
        indices = contiguous((*first.shape[:-1], fields.pop("k")), torch.int64)
        factors, autocast = cls.factors_from(first, **fields)
        return cls(*factors, indices, autocast=autocast)  # type: ignore[call-arg,misc]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        indices = data.random_indices(self.indices.shape, self.weight.shape[0], device)
        return [*self.make_factors(device), indices, 1.0, None, None, None]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return (self.baseline_log_probs(*inputs[:3]).gather(-1, inputs[3]),)

    def expected(self, *inputs: Any) -> Any:
        (input, weight, bias), (indices, *scale, ignore_index) = self.as_float32(inputs[:3]), inputs[3:]

        def of_band(scale: Scale, input: Tensor, indices: Tensor) -> Sequence[Any]:
            logits = self.logits_of(input, weight, bias)
            scores = chosen_logits(logits.detach(), indices.long())
            return *gathered(logits, indices, scale, ignore_index, self.moments), scores

        return self.joined(of_band, self.bands(Scale.of(*scale), input, indices), weight.requires_grad)


@register
class LinearLogSoftmaxMoments(WithMoments, LinearGatherLogSoftmax):
    name, function = "linear_log_softmax_moments", "linear_gather_log_softmax"


@register
class LinearTopkLogSoftmax(_Forward):
    input: TensorSpec = rows()
    weight: TensorSpec = table()
    bias: TensorSpec | None = table()
    temperature: Any = runtime()
    k: int
    temperatures: TensorSpec | None = per_row(default=None, argument="temperature")
    softcap: Any = optional_runtime()
    autocast: torch.dtype | None = None

    name = "linear_topk_log_softmax"
    schema = (
        "(Tensor input, Tensor weight, Tensor? bias, Scalar temperature, SymInt k, Tensor? temperatures=None,"
        " Scalar? softcap=None, ScalarType? autocast=None)"
        " -> (Tensor log_probs, Tensor indices, Tensor normalisers, Tensor scores)"
    )
    space = TOPK_SPACE

    def outputs(self) -> list[Output]:
        self.check_factors()
        self.check_temperatures()
        shape = self.winners_shape(self.k)
        log_probs, indices, scores = (contiguous(shape, dtype) for dtype in (torch.float32, torch.int64, self.dtype))
        return [log_probs, indices, self.row_outputs()[0], scores]

    def is_vacuous(self) -> bool:
        return 0 in self.result.shape

    def plan(self, problem: Scoring, config: Any) -> Plan:
        return plan_topk(self, problem, config or choose_topk_config(problem))

    def constant_results(self) -> Sequence[int]:
        return 2, 3

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        (*factors, temperature, temperatures, softcap), (_, indices, normalisers, scores) = operands, results
        return (*factors, indices, scores, normalisers, temperatures), (temperature, softcap, None)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "LinearTopkLogSoftmax":
        k = fields.pop("k")
        factors, autocast = cls.factors_from(first, **fields)
        return cls(*factors, k, autocast=autocast)  # type: ignore[call-arg,misc]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        return [*self.make_factors(device), 1.0, None, None]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return self.baseline_log_probs(*inputs[:3]).topk(self.k)

    def expected(self, *inputs: Any) -> Any:
        input, weight, bias = self.as_float32(inputs[:3])

        def of_band(scale: Scale, input: Tensor) -> Sequence[Any]:
            logits = self.logits_of(input, weight, bias)
            scores, indices = topk(logits.detach(), self.k, -1, True, True)
            log_probs, normalisers, *_ = gathered(logits, indices, scale)
            return log_probs, indices, normalisers, scores

        return self.joined(of_band, self.bands(Scale.of(*inputs[3:]), input), weight.requires_grad)
