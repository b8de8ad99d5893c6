"""The gradient of the logits. See `kernels/backward.py`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.integers import ceil_div
from triton_ops.core.op import optional_runtime, per_row, rows, runtime
from triton_ops.core.plan import COPY_WARPS, Buffer, Launch, Number, Plan, Scratch, Step, TorchCall, launch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, one_for_each_row, packed_rows, positions_grid, rows_of
from triton_ops.ops.common.elementwise_steps import elementwise_step
from triton_ops.ops.head.base import Softmax, with_last_axis
from triton_ops.ops.head.kernels import backward
from triton_ops.ops.head.kernels.backward import HAS_SOFTCAP, chosen_gradients_kernel, factors_kernel, softmax_term
from triton_ops.ops.head.reference import Scale, logit_gradients

_MOST_TO_COMPARE = 512  # indices in a row; with more, sorting them finds the repeats sooner than comparing all pairs


def with_zeros(grad: Tensor | None, indices: Tensor) -> Tensor:
    """The log-probabilities have no gradient if only the entropy or logsumexp was used."""
    return torch.zeros_like(indices, dtype=torch.float32) if grad is None else grad


class SoftmaxBackward(Softmax):
    """The steps that an op with logits shares with one that computes them again."""

    grad: TensorSpec
    indices: TensorSpec
    normalisers: TensorSpec
    grad_entropy: TensorSpec | None
    grad_logsumexp: TensorSpec | None
    distinct: bool  # whether no row repeats an index
    is_part: bool  # whether the rows are parts of longer ones, to which the indices of -1 belong

    def rows_in_order(self, tensor: TensorSpec) -> Any:
        like = contiguous((*self.leading, 1), torch.float32)
        return rows_of(with_last_axis(tensor, len(like.shape)), like=like, wide=False)

    def factors(self, classes: int, scratch: Scratch) -> tuple[list[Step], dict[str, Any]]:
        """The steps that come first, and the arguments that the later ones share."""
        column, chosen = contiguous((*self.leading, 1), torch.float32), self.rows_in_order(self.indices)
        steps, scaling = self.scaling(column, scratch)
        common = self.pointers("grad", "grad_entropy", "grad_logsumexp", "indices", "normalisers") | scaling._asdict()
        common |= {
            "grads": self.rows_in_order(self.grad),
            "entropy_grads": self.grad_entropy and one_for_each_row(self.grad_entropy, column),
            "logsumexp_grads": self.grad_logsumexp and one_for_each_row(self.grad_logsumexp, column),
            "chosen": chosen,
            "normalisers": self.rows_in_order(self.normalisers),
            "factors_ptr": scratch.take(torch.float32, chosen.total),
            "slopes_ptr": self.grad_entropy and scratch.take(torch.float32, chosen.total),
            "ignore_index": self.number("ignore_index", int),
            "classes": classes,
            **dict.fromkeys(("grad_logit_sum_ptr", "logit_sum_grads", "class_weights_ptr", "class_weights")),
        }
        _, sizes = positions_grid(chosen)
        row_tiles = ceil_div(chosen.total, sizes["ROWS"])
        return [*steps, launch(factors_kernel, row_tiles, COPY_WARPS, common | sizes, IS_PART=self.is_part)], common

    def chosen_gradients(self, common: dict[str, Any], scratch: Scratch) -> list[Step]:
        chosen, indices, steps = common["chosen"], common["indices_ptr"], list[Step]()
        if not chosen.length:
            return steps
        (programs, sizes), common = positions_grid(chosen), common | {"order_ptr": None}
        if not self.distinct and chosen.length > _MOST_TO_COMPARE:
            ascending, order = (
                scratch.take(each, chosen.total * chosen.length) for each in (indices.dtype, torch.int64)
            )
            steps.append(TorchCall(_sort_indices, (indices, ascending, order)))
            common |= {"indices_ptr": ascending, "order_ptr": order, "chosen": packed_rows(chosen.total, chosen.length)}
        return [*steps, launch(chosen_gradients_kernel, programs, COPY_WARPS, common | sizes, DISTINCT=self.distinct)]


@register
class LogSoftmaxBackward(SoftmaxBackward):
    grad: TensorSpec = rows()
    logits: TensorSpec = rows()
    indices: TensorSpec = rows()
    normalisers: TensorSpec = rows()
    temperature: Any = runtime()
    distinct: bool
    is_part: bool = False
    temperatures: TensorSpec | None = per_row(default=None)
    softcap: Any = optional_runtime()
    ignore_index: Any = optional_runtime()
    grad_entropy: TensorSpec | None = per_row(default=None)
    grad_logsumexp: TensorSpec | None = per_row(default=None)

    name = "log_softmax_backward"
    # A second derivative is thus refused, and not silently zero.
    differentiable = ("grad", "logits", "temperatures", "grad_entropy", "grad_logsumexp")
    schema = (
        "(Tensor grad, Tensor logits, Tensor indices, Tensor normalisers, Scalar temperature, bool distinct,"
        " bool is_part=False, Tensor? temperatures=None, Scalar? softcap=None, Scalar? ignore_index=None,"
        " Tensor? grad_entropy=None, Tensor? grad_logsumexp=None) -> Tensor"
    )

    @property
    def leading(self) -> tuple[int, ...]:
        return self.logits.shape[:-1]

    def outputs(self) -> list[TensorSpec]:
        return [contiguous(self.logits.shape, self.logits.dtype)]

    def is_vacuous(self) -> bool:
        return 0 in self.logits.shape or (0 in self.indices.shape and not (self.grad_entropy or self.grad_logsumexp))

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        grad, logits, indices, normalisers, *scale, ignore_index, of_entropy, of_logsumexp = operands
        grads = (grad, of_entropy, of_logsumexp)
        return (logit_gradients(logits, indices, normalisers, grads, Scale.of(*scale), ignore_index, self.is_part),)

    def plan(self, problem: int, config: None) -> Plan:
        steps, common = self.factors(self.logits.shape[-1], scratch := Scratch())
        steps.append(self._softmax_term(common))
        common |= self.pointers("logits", "result") | {"columns_ptr": None}
        common |= {"src": self.rows_in_order(self.logits), "dst": self.rows_in_order(self.result)}
        return Plan(None, (*steps, *self.chosen_gradients(common, scratch)), scratch.nbytes)

    def _softmax_term(self, common: dict[str, Any]) -> Launch:
        column = (*self.leading, 1)

        def for_each_row(value: Buffer | Number | None) -> Any:
            value = value or common["factors_ptr"]  # stands in for what is absent, at no cost
            return value if isinstance(value, Number) else (value, contiguous(column, value.dtype))

        peaks = (common["normalisers_ptr"], self.normalisers._replace(shape=column))
        others = (common[name] for name in ("factors_ptr", "slopes_ptr", "inverse_temperature", "softcap"))
        flags = backward.HAS_SLOPE.value * bool(self.grad_entropy) | HAS_SOFTCAP.value * bool(self.softcap)
        arguments = (self.ref("logits"), peaks, *map(for_each_row, others))
        return elementwise_step(softmax_term, arguments, self.ref("result"), flags)


def _sort_indices(indices: Tensor, ascending: Tensor, order: Tensor) -> None:
    torch.sort(indices, dim=-1, stable=True, out=(ascending.view(indices.shape), order.view(indices.shape)))
