"""The gradient of `topk_log_softmax` and `gather_log_softmax`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Op, Operands, Options, float32_bits, rows, runtime
from triton_ops.core.plan import Buffer, Number, Plan, Scratch, Step, TorchCall, launch
from triton_ops.core.registration import register
from triton_ops.core.rows import packed_rows, places_grid
from triton_ops.core.tensors import TensorSpec, contiguous, rows_of
from triton_ops.kernels.log_softmax.backward import chosen_gradients_kernel, factors_kernel, softmax_term
from triton_ops.ops.elementwise.embedded import elementwise_step
from triton_ops.ops.topk.operands import COPY_WARPS

_MOST_TO_COMPARE = 512  # indices in a row; with more, sorting them finds the repeats sooner than comparing all pairs


def inverse_bits(temperature: float) -> int:
    return float32_bits(1 / temperature)


@register
class LogSoftmaxBackward(Op):
    grad: TensorSpec = rows()
    logits: TensorSpec = rows()
    indices: TensorSpec = rows()
    normalisers: TensorSpec = rows()
    temperature: Any = runtime()
    distinct: bool  # whether no row repeats an index
    is_part: bool = False  # whether the rows are parts of longer ones, to which the indices out of range belong

    name = "log_softmax_backward"
    schema = (
        "(Tensor grad, Tensor logits, Tensor indices, Tensor normalisers, Scalar temperature, bool distinct,"
        " bool is_part=False) -> Tensor"
    )

    def outputs(self) -> list[TensorSpec]:
        return [contiguous(self.logits.shape, self.logits.dtype)]

    @classmethod
    def differentiable(cls, operands: Operands, options: Options) -> Sequence[int]:
        return 0, 1  # so that a second derivative is refused, and not silently zero

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        grad, logits, indices, normalisers, temperature = operands
        is_class = (indices.long() >= 0) & (indices.long() < logits.shape[-1])
        own_grad, (peak, total) = grad.masked_fill(~is_class, 0), normalisers.split(1, -1)
        softmax = ((logits.float() - peak) / temperature).exp() / total
        term = softmax * -(grad if self.is_part else own_grad).sum(-1, keepdim=True)
        return (
            (term.scatter_add_(-1, indices.long() * is_class, own_grad) / temperature).to(logits.dtype).contiguous(),
        )

    def plan(self, problem: int, config: None) -> Plan:
        (result,), scratch, inverse = self.outputs(), Scratch(), Number(4, inverse_bits)
        grad, logits, indices, normalisers = (Buffer(each.dtype, at) for at, each in enumerate(self.specs))
        named = zip(("grads", "src", "chosen", "normalisers", "dst"), (*self.specs, result), strict=True)
        common: dict[str, Any] = {name: rows_of(each, like=result, wide=False) for name, each in named}
        chosen, gradient = common["chosen"], Buffer(result.dtype, 5)
        factors, (programs, sizes) = scratch.take(torch.float32, chosen.total), places_grid(chosen)
        common |= {"grad_ptr": grad, "logits_ptr": logits, "indices_ptr": indices, "normalisers_ptr": normalisers}
        common |= {
            "factors_ptr": factors,
            "result_ptr": gradient,
            "order_ptr": None,
            "inverse_temperature": inverse,
            **sizes,
        }

        column, bands = (*result.shape[:-1], 1), ceil_div(chosen.total, sizes["ROWS"])
        peaks = (normalisers, self.normalisers._replace(shape=column))
        terms = ((logits, self.logits), peaks, (factors, contiguous(column, torch.float32)), inverse)
        steps: list[Step] = [
            launch(factors_kernel, bands, COPY_WARPS, common, classes=result.shape[-1], IS_PART=self.is_part),
            elementwise_step(softmax_term, terms, (gradient, result)),
        ]
        if not self.distinct and chosen.length > _MOST_TO_COMPARE:
            ascending, order = (
                scratch.take(dtype, chosen.total * chosen.length) for dtype in (indices.dtype, torch.int64)
            )
            steps.append(TorchCall(_sort_indices, (indices, ascending, order)))
            common |= {"indices_ptr": ascending, "order_ptr": order, "chosen": packed_rows(chosen.total, chosen.length)}
        steps.append(launch(chosen_gradients_kernel, programs, COPY_WARPS, common, DISTINCT=self.distinct))
        return Plan(None, tuple(steps), scratch.nbytes)


def _sort_indices(indices: Tensor, ascending: Tensor, order: Tensor) -> None:
    torch.sort(indices, dim=-1, stable=True, out=(ascending.view(indices.shape), order.view(indices.shape)))
