"""`linear_gather_log_softmax` and `linear_topk_log_softmax`.

Both also give the logits at their indices, the *scores*. Those and the normalisers are all that the backward pass
needs of the forward one.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.compat import require
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Named, Output, only_if, optional_runtime, per_row, rows, runtime, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.common.matmul import autocast_dtype
from triton_ops.ops.common.matrices import Factors
from triton_ops.ops.common.softmax import scaling_operands
from triton_ops.ops.head.base import Head, LogProbs, as_ignore_index, with_last_axis
from triton_ops.ops.head.configs import choose_gather_config, choose_topk_config
from triton_ops.ops.head.linear_log_softmax_backward import LinearLogSoftmaxBackward
from triton_ops.ops.head.log_softmax_backward import with_zeros
from triton_ops.ops.head.plan import plan_gather, plan_topk
from triton_ops.ops.head.reference import Scale, chosen_logits, gathered
from triton_ops.ops.head.space import GATHER_SPACE, TOPK_SPACE
from triton_ops.ops.head.temperature import WithMoments, temperature_gradient
from triton_ops.ops.sparse.configs import Scoring
from triton_ops.ops.topk.reference import topk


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
    round_logits: bool = True,
) -> Any:
    """`gather_log_softmax(F.linear(input, weight, bias), indices, ...)`, without holding the logits in either pass.

    It follows autocast and the TF32 setting.

    Args:
        input: The hidden states, of shape (..., d), in float16, bfloat16 or float32.
        weight: Floats of shape (classes, d).
        indices: Integers of shape (..., any), or of shape (...) as labels are. They may repeat. A negative one is
            padding, which gives -inf and no gradient. One past the end is an `IndexError` on the CPU, and NaN on a GPU.
        bias: Floats of shape (classes,).
        temperature: Divides the logits. A positive number, or a tensor that broadcasts to the leading dimensions. A
            tensor has a gradient.
        softcap: A positive number. The logits first become `softcap * tanh(logits / softcap)`.
        ignore_index: An index that gives 0, and no gradient. A token with no other index is not computed, unless the
            stats are wanted.
        return_stats: Whether to return a `LogProbs`, which also has each row's entropy and logsumexp.
        round_logits: Whether the logits are rounded to 16 bits, as in `F.linear`. With False they stay float32.
    """
    name = "linear_gather_log_softmax"
    others = (*scaling_operands(name, temperature, softcap), as_ignore_index(name, ignore_index))
    log_probs, _, entropy, logsumexp, _ = call(
        LinearGatherLogSoftmax,
        (input, weight, bias, indices, *others),
        (return_stats, autocast_dtype(input), round_logits),
    )
    return LogProbs(log_probs, entropy, logsumexp) if return_stats else log_probs


def linear_topk_log_softmax(
    input: Tensor,
    weight: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    round_logits: bool = True,
) -> tuple[Tensor, Tensor]:
    """`topk_log_softmax(F.linear(input, weight, bias), k, ...)`, without holding the logits in either pass.

    It follows autocast and the TF32 setting.

    Args:
        input: The hidden states, of shape (..., d), in float16, bfloat16 or float32.
        weight: Floats of shape (classes, d).
        k: From 0 to the number of classes.
        bias: Floats of shape (classes,).
        temperature: Divides the logits. A positive number, or a tensor that broadcasts to the leading dimensions. A
            tensor has a gradient.
        softcap: A positive number. The logits first become `softcap * tanh(logits / softcap)`.
        round_logits: Whether the logits are rounded to 16 bits, as in `F.linear`. With False they stay float32.
    """
    scaling = scaling_operands("linear_topk_log_softmax", temperature, softcap)
    return call(LinearTopkLogSoftmax, (input, weight, bias, *scaling), (k, autocast_dtype(input), round_logits))[:2]


def recomputed_gradients(
    op: Head,
    saved: Named,
    indices: Tensor,
    grads: Sequence[Any],
    is_part: bool,
    of_logit_sum: Tensor | None = None,
    skips_rows: bool = False,
) -> dict[str, Tensor]:
    """Returns the gradients that `op` wants, from logits that are computed again.

    `grads` are those of the log-probabilities, the entropy and logsumexp. If it `skips_rows`, the last two are taken to
    be 0 in a row whose indices are all ignored.
    """
    factors, ignore_index, gradients = (saved.input, saved.weight, saved.bias), getattr(saved, "ignore_index", None), {}
    scaling = (saved.temperature, saved.temperatures, saved.softcap)
    if any(wanted := [bool(x and x.requires_grad) for x in (op.input, op.weight, op.bias)]):
        smoothing = (of_logit_sum, None if of_logit_sum is None else saved.class_weights)
        operands = (*factors, indices, saved.scores, saved.normalisers, *grads, *scaling, ignore_index, *smoothing)
        options = (isinstance(op, LinearTopkLogSoftmax), is_part, *wanted, op.autocast, op.round_logits, skips_rows)
        pairs = zip(Factors._fields, call(LinearLogSoftmaxBackward, operands, options), strict=True)
        gradients = dict(itertools.compress(pairs, wanted))
    if op.learns_temperature:
        settings = (True, op.autocast, op.round_logits)
        gradients["temperatures"] = temperature_gradient(
            lambda chosen: call(LinearLogSoftmaxMoments, (*factors, chosen, *scaling, None), settings),
            op.weight.shape[0],
            saved,
            indices,
            grads,
            is_part,
            of_logit_sum,
            skips_rows,
        )
    return gradients


class _Forward(Head):
    differentiable = ("input", "weight", "bias", "temperatures")

    def backward(self, saved: Named, grads: Named, is_part: bool = False) -> Sequence[Tensor | None]:
        of_results = (with_zeros(grads.log_probs, saved.indices), *self.stats_among(grads))
        return self.by_operand(**recomputed_gradients(self, saved, saved.indices, of_results, is_part))

    def in_torch(self, *operands: Any, **_: Any) -> Any:
        """The reference, in a form that torch can differentiate."""
        raise NotImplementedError

    def reference(self, *operands: Any) -> Any:
        with torch.no_grad():
            return self.in_torch(*operands)

    def constant_results(self) -> Sequence[str]:
        return "normalisers", "scores"

    def saved(self) -> Sequence[str | None]:
        return *self.operand_names, "scores", "normalisers", only_if("indices" in self.result_names, "indices")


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
    round_logits: bool = True

    name = "linear_gather_log_softmax"
    schema = (
        "(Tensor input, Tensor weight, Tensor? bias, Tensor indices, Scalar temperature, Tensor? temperatures=None,"
        " Scalar? softcap=None, Scalar? ignore_index=None, bool return_stats=False, ScalarType? autocast=None,"
        " bool round_logits=True)"
        " -> (Tensor log_probs, Tensor normalisers, Tensor entropy, Tensor logsumexp, Tensor scores)"
    )
    space, result_names = GATHER_SPACE, ("log_probs", "normalisers", "entropy", "logsumexp", "scores")

    @property
    def k(self) -> int:  # type: ignore[override]
        return with_last_axis(self.indices, len(self.input.shape)).shape[-1]

    @property
    def moments(self) -> int:
        return int(self.return_stats)

    @property
    def skips_rows(self) -> bool:
        return bool(self.ignore_index) and not self.return_stats

    def problem(self, gpu: Gpu) -> Scoring:
        problem = super().problem(gpu)
        of_a_copy = problem.width * problem.dtype.itemsize * self.skips_rows
        return replace(problem, partial_bytes=problem.partial_bytes + of_a_copy)

    def outputs(self) -> list[Output]:
        self.check_factors()
        self.check_temperatures()
        self.check_indices(self.indices)
        require(self.weight.shape[0] > 0, lambda: f"{self.name}: weight has no classes: its first size is 0")
        log_probs, scores = (contiguous(self.indices.shape, dtype) for dtype in (torch.float32, self.logit_dtype))
        return [log_probs, *self.row_outputs(), scores]

    def is_vacuous(self) -> bool:
        return 0 in (self.leading if self.return_stats else self.indices.shape)

    def check_values(self, *operands: Any) -> None:
        self.check_classes(self.by_name(operands), self.weight.shape[0])

    def plan(self, problem: Scoring, config: Any) -> Plan:
        return plan_gather(self, problem, config or choose_gather_config(problem), self.skips_rows)

    def in_torch(self, input: Tensor, weight: Tensor, bias: Any, indices: Tensor, *others: Any) -> Any:
        (input, weight, bias), (*scale, ignore_index) = self.as_float32([input, weight, bias]), others

        def of_row_chunk(scale: Scale, input: Tensor, indices: Tensor) -> Sequence[Any]:
            logits = self.logits_of(input, weight, bias)
            scores = chosen_logits(logits.detach(), indices.long())
            return *gathered(logits, indices, scale, ignore_index, self.moments), scores

        return self.joined(of_row_chunk, self.row_chunks(Scale.of(*scale), input, indices), weight.requires_grad)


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
    round_logits: bool = True

    name = "linear_topk_log_softmax"
    schema = (
        "(Tensor input, Tensor weight, Tensor? bias, Scalar temperature, SymInt k, Tensor? temperatures=None,"
        " Scalar? softcap=None, ScalarType? autocast=None, bool round_logits=True)"
        " -> (Tensor log_probs, Tensor indices, Tensor normalisers, Tensor scores)"
    )
    space, result_names = TOPK_SPACE, ("log_probs", "indices", "normalisers", "scores")

    def outputs(self) -> list[Output]:
        self.check_factors()
        self.check_temperatures()
        shape = self.winners_shape(self.k)
        log_probs, indices, scores = (
            contiguous(shape, dtype) for dtype in (torch.float32, torch.int64, self.logit_dtype)
        )
        return [log_probs, indices, self.row_outputs()[0], scores]

    def is_vacuous(self) -> bool:
        return 0 in self.result.shape

    def plan(self, problem: Scoring, config: Any) -> Plan:
        return plan_topk(self, problem, config or choose_topk_config(problem))

    def in_torch(self, input: Tensor, weight: Tensor, bias: Any, *scaling: Any) -> Any:
        input, weight, bias = self.as_float32([input, weight, bias])

        def of_row_chunk(scale: Scale, input: Tensor) -> Sequence[Any]:
            logits = self.logits_of(input, weight, bias)
            scores, indices = topk(logits.detach(), self.k, -1, True, True)
            log_probs, normalisers, *_ = gathered(logits, indices, scale)
            return log_probs, indices, normalisers, scores

        return self.joined(of_row_chunk, self.row_chunks(Scale.of(*scaling), input), weight.requires_grad)
