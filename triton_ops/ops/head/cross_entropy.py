"""`linear_cross_entropy`.

A reduced loss knows the upstream gradient of each token but for one factor. So the forward pass computes the gradients
while it has the logits, and leaves them in float32 for the backward pass to scale and round. That makes three matmuls.
Gradients that it could not prepare come from logits that are computed again, as for `linear_gather_log_softmax`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core import checks
from triton_ops.core.autograd import may_need_gradient
from triton_ops.core.compat import require
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Named, Output, one_of, optional_runtime, per_row, rows, runtime, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.common.matmul import autocast_dtype
from triton_ops.ops.common.softmax import MOST, scaling_operands
from triton_ops.ops.head.base import Head
from triton_ops.ops.head.configs import (
    CrossEntropyProblem,
    RowChunks,
    choose_cross_entropy_config,
    keeps_logit_grads,
    logit_grads_floats,
)
from triton_ops.ops.head.cross_entropy_backward import LinearCrossEntropyBackward
from triton_ops.ops.head.cross_entropy_plan import plan_cross_entropy
from triton_ops.ops.head.cross_entropy_reference import Criterion, cross_entropy_in_torch
from triton_ops.ops.head.linear_log_softmax import recomputed_gradients
from triton_ops.ops.head.space import CROSS_ENTROPY_SPACE

_NAME = "linear_cross_entropy"
_SUMS = ("input_sums", "weight_sums", "bias_sums")


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    round_logits: bool = True,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias).float(), target, ...)`, for the tokens that count.

    The loss is float32. It follows autocast and the TF32 setting, and the host does not wait for the GPU. Where a
    gradient is wanted, most of its work is done in this call, so evaluate under `torch.no_grad()`.

    Args:
        input: The hidden states, of shape (..., d), in float16, bfloat16 or float32.
        linear_weight: Floats of shape (classes, d).
        target: Integers of shape (...). One that is neither a class nor `ignore_index` is an `IndexError` on the CPU,
            and makes the loss NaN on a GPU.
        linear_bias: Floats of shape (classes,).
        weight: A weight for each class, of shape (classes,). It has no gradient.
        reduction: "mean", "sum" or "none". The mean divides by the sum of the counted tokens' class weights.
        ignore_index: A token with this target is not computed. Its loss and its gradient are 0. None means -100.
        label_smoothing: From 0 to 1. That share of each target is spread over all classes.
        temperature: Divides the logits. A positive number, or a tensor that broadcasts to the leading dimensions. A
            tensor has a gradient.
        softcap: A positive number. The logits first become `softcap * tanh(logits / softcap)`.
        z_loss: Each counted token's loss gains this factor times its squared logsumexp.
        round_logits: Whether the logits are rounded to 16 bits, as in `F.linear`. With False they stay float32.
    """
    ignore_index = -100 if ignore_index is None else checks.as_int(_NAME, "ignore_index", ignore_index)
    smoothing = _factor("label_smoothing", label_smoothing, 1, RuntimeError)
    numbers = (*scaling_operands(_NAME, temperature, softcap), ignore_index, smoothing, _factor("z_loss", z_loss, MOST))
    if isinstance(weight, Tensor) and weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{_NAME}: weight requires a gradient, but the classes' weights have none. Detach it")
    wanted = [_wants_gradient(x) for x in (input, linear_weight, linear_bias)]
    if isinstance(reduction, str) and reduction == "none" and any(wanted[1:]):
        wanted = [False] * 3  # a sum over the tokens must wait for the upstream gradient of each
    options = (reduction, *wanted, autocast_dtype(input), round_logits)
    return call(LinearCrossEntropy, (input, linear_weight, linear_bias, target, weight, *numbers), options)[0]


def _factor(name: str, value: Any, most: float, error: type[Exception] = ValueError) -> float | None:
    """Checks the factor of a term of the loss. A term whose factor is 0 is left out."""
    number = checks.as_number(_NAME, name, value)
    if not 0 <= number <= most:
        raise error(f"{_NAME}: {name} must be from 0 to {most}, not {number}")
    return None if number == 0 else float(number)


def _wants_gradient(x: Any) -> bool:
    return torch.is_grad_enabled() and isinstance(x, Tensor) and may_need_gradient(x)


@register
class LinearCrossEntropy(Head):
    """Each option `of_...` asks for the float32 sums of that gradient, which are to be multiplied by `scale`.

    For few tokens, `weight_sums` holds the logits' gradient instead, and the backward pass does the weight's matmul.
    """

    input: TensorSpec = rows()
    weight: TensorSpec = table(argument="linear_weight")
    bias: TensorSpec | None = table(argument="linear_bias")
    target: TensorSpec = rows()
    class_weights: TensorSpec | None = table(default=None, argument="weight")
    temperature: Any = runtime()
    temperatures: TensorSpec | None = per_row(default=None, argument="temperature")
    softcap: Any = optional_runtime()
    ignore_index: Any = runtime()
    label_smoothing: Any = optional_runtime()
    z_loss: Any = optional_runtime()
    reduction: str = one_of("mean", "sum", "none")
    of_input: bool = False
    of_weight: bool = False
    of_bias: bool = False
    autocast: torch.dtype | None = None
    round_logits: bool = True

    name = _NAME
    schema = (
        "(Tensor input, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weights, Scalar temperature,"
        " Tensor? temperatures, Scalar? softcap, Scalar ignore_index, Scalar? label_smoothing, Scalar? z_loss,"
        " str reduction, bool of_input, bool of_weight, bool of_bias, ScalarType? autocast, bool round_logits)"
        " -> (Tensor loss, Tensor divisor, Tensor scale, Tensor normalisers, Tensor scores, Tensor logit_sums,"
        " Tensor input_sums, Tensor weight_sums, Tensor bias_sums)"
    )
    inner_results = ("divisor", "scale", "normalisers", "scores", "logit_sums", *_SUMS)
    result_names = tuple[str, ...](("loss", *inner_results))
    space, k = CROSS_ENTROPY_SPACE, 1
    differentiable, frees_saved = ("input", "weight", "bias", "temperatures"), True
    plain_way = "F.linear and F.cross_entropy"

    @property
    def keeps_logit_grads(self) -> bool:
        (n, width), tokens = self.weight.shape, math.prod(self.leading)
        return self.of_weight and keeps_logit_grads(tokens, width, n, self.dtype)

    def outputs(self) -> list[Output]:
        self.check_factors()
        self.check_temperatures()
        self._check_targets()
        (n, width), float32 = self.weight.shape, torch.float32
        require(n > 0, lambda: f"{_NAME}: linear_weight has no classes: its first size is 0")
        of_weight = torch.sym_min(logit_grads_floats(math.prod(self.leading), n, self.dtype), n * width)
        optional = (
            (self.label_smoothing, self.leading),
            (self.of_input, self.input.shape),
            (self.of_weight, (of_weight,)),
            (self.of_bias, (n,)),
        )
        return [
            *(contiguous(shape, float32) for shape in (self.leading if self.reduction == "none" else (), (), ())),
            self.row_outputs()[0],
            contiguous(self.leading, self.logit_dtype),
            *(contiguous(shape, float32) if is_wanted else float32 for is_wanted, shape in optional),
        ]

    def _check_targets(self) -> None:
        checks.check_dtype(_NAME, "target", self.target.dtype, checks.INTEGER_DTYPES)
        if not checks.has_shape(self.target, self.leading):
            raise ValueError(
                f"{_NAME}: target has shape {list(self.target.shape)}, "
                f"but input {list(self.input.shape)} needs {list(self.leading)}"
            )
        if self.class_weights:
            checks.check_dtype(_NAME, "weight", self.class_weights.dtype, checks.FLOAT_DTYPES)
            if not checks.has_shape(self.class_weights, self.weight.shape[:1]):
                raise RuntimeError(
                    f"{_NAME}: weight has shape {list(self.class_weights.shape)}, but it needs a value for each of "
                    f"the {self.weight.shape[0]} classes"
                )

    def check_values(self, *operands: Any) -> None:
        given, classes = self.by_name(operands), self.weight.shape[0]
        target = given.target.long()
        if (mistakes := target[((target < 0) | (target >= classes)) & (target != given.ignore_index)]).numel():
            raise IndexError(
                f"{_NAME}: target holds {int(mistakes[0])}, which is out of range: there are {classes} classes, "
                f"and ignore_index is {given.ignore_index}"
            )

    def is_vacuous(self) -> bool:
        return 0 in self.leading

    def vacuous_results(self, *operands: Any) -> Sequence[Tensor | None]:
        results: Any = super().vacuous_results(*operands)
        results[0].fill_(torch.nan if self.reduction == "mean" else 0)
        return results

    def reference(self, *operands: Any) -> Sequence[Tensor | None]:
        with torch.no_grad():
            return cross_entropy_in_torch(self, self.by_name(operands))

    def problem(self, gpu: Gpu) -> CrossEntropyProblem:
        adds_up_weight = self.of_weight and not self.keeps_logit_grads
        return CrossEntropyProblem(**vars(super().problem(gpu)), adds_up_weight=adds_up_weight)

    def plan(self, problem: CrossEntropyProblem, config: RowChunks | None) -> Plan:
        return plan_cross_entropy(self, problem, config or choose_cross_entropy_config(problem))

    def constant_results(self) -> Sequence[str]:
        return [name for name in self.inner_results if self.spec(name)]

    def saved(self) -> Sequence[str | None]:
        return *self.operand_names, *self.constant_results()

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        wanted = [bool(x and x.requires_grad) for x in (self.input, self.weight, self.bias)]
        prepared = (self.of_input, self.of_weight, self.of_bias)
        if any(is_wanted and not is_prepared for is_wanted, is_prepared in zip(wanted, prepared, strict=True)):
            return self.by_operand(**self._recomputed(saved, grads.loss))
        gradients = {}
        if self.learns_temperature:
            gradients = self.wanting([False] * 3)._recomputed(saved, grads.loss)
        factors = (saved.input, saved.weight, saved.bias)
        # One at a time, so that the input's sums are gone before the weight's gradient is made.
        for name, is_wanted in zip(("input", "weight", "bias"), wanted, strict=True):
            if is_wanted:
                operands = (*factors, saved.target, saved.release(f"{name}_sums"), saved.scale, grads.loss)
                (gradients[name],) = call(
                    LinearCrossEntropyBackward, (*operands, saved.ignore_index), (name, self.autocast)
                )
                del operands
        return self.by_operand(**gradients)

    def _recomputed(self, saved: Named, grad: Tensor) -> dict[str, Tensor]:
        classes, target = self.weight.shape[0], saved.target.long()
        upstream = grad / saved.divisor if self.reduction == "mean" else grad
        of_log_prob, of_logsumexp, of_logit_sum = Criterion.of(saved, classes).gradients(saved, upstream)
        # To the log-softmax ops a negative index is padding, so such a mistake is moved past the end.
        past_end = classes + (saved.ignore_index == classes)
        indices = target.where((target >= 0) | (target == saved.ignore_index), past_end)
        return recomputed_gradients(self, saved, indices, (of_log_prob, None, of_logsumexp), False, of_logit_sum, True)
