"""The plan for the gradient of `topk_log_softmax` and `gather_log_softmax`."""

from dataclasses import dataclass
from typing import Any

import torch

from triton_ops import reference
from triton_ops.configs.notation import TensorSpec, contiguous
from triton_ops.kernels.fused.log_softmax_backward import chosen_gradients_kernel, factors_kernel, softmax_term
from triton_ops.ops.fused.call import FusedCall
from triton_ops.ops.fused.elementwise import elementwise_step
from triton_ops.ops.fused.log_softmax import sharpness_bits
from triton_ops.ops.tensors import rows_of
from triton_ops.ops.topk.operands import COPY_WARPS
from triton_ops.runtime.integers import ceil_div
from triton_ops.runtime.plan import Buffer, Number, Plan, Scratch, Step, TorchCall, launch
from triton_ops.runtime.rows import packed_rows, places_grid

_MOST_TO_COMPARE = 512  # indices in a row; with more, sorting them finds the repeats sooner than comparing all pairs


@dataclass(frozen=True)
class LogSoftmaxBackwardCall(FusedCall):
    grad: TensorSpec
    logits: TensorSpec
    indices: TensorSpec
    normalisers: TensorSpec
    distinct: bool  # whether no row repeats an index
    is_part: bool = False  # whether the rows are parts of longer ones, to which the indices out of range belong
    op = "log_softmax_backward"
    tensors, numbers = 4, 1

    def results(self) -> list[TensorSpec]:
        return [contiguous(self.logits.shape, self.logits.dtype)]

    def reference(self, *operands: Any) -> tuple[torch.Tensor]:
        grad, logits, indices, normalisers, temperature = operands
        return (reference.log_softmax_backward(grad, logits, indices, normalisers, temperature, self.is_part),)

    def plan(self, core: int, config: None) -> Plan:
        (result,), scratch, sharpness = self.results(), Scratch(), Number(4, sharpness_bits)
        tensors = (self.grad, self.logits, self.indices, self.normalisers, result)
        grad, logits, indices, normalisers = (Buffer(each.dtype, at) for at, each in enumerate(tensors[:4]))
        grads, src, chosen, per_row, dst = (rows_of(each, like=result, wide=False) for each in tensors)
        gradient, factors, order = Buffer(result.dtype, 5), scratch.take(torch.float32, dst.total), None
        programs, sizes = places_grid(chosen)

        column = (*result.shape[:-1], 1)
        peaks = (normalisers, self.normalisers._replace(shape=column))
        terms = ((logits, self.logits), peaks, (factors, contiguous(column, torch.float32)), sharpness)
        summing = (grad, indices, normalisers, factors, sharpness, grads, chosen, per_row, src.length)
        steps: list[Step] = [
            launch(
                factors_kernel, ceil_div(dst.total, sizes["ROWS"]), COPY_WARPS, *summing, IS_PART=self.is_part, **sizes
            ),
            elementwise_step(softmax_term, terms, (gradient, result)),
        ]
        if not self.distinct and chosen.length > _MOST_TO_COMPARE:
            count = chosen.total * chosen.length
            ascending, order = scratch.take(indices.dtype, count), scratch.take(torch.int64, count)
            steps.append(TorchCall(_sort_indices, (indices, ascending, order), ()))
            indices, chosen = ascending, packed_rows(chosen.total, chosen.length)
        pointers = (grad, logits, indices, order, normalisers, factors, gradient, sharpness)
        arguments = (*pointers, grads, src, chosen, per_row, dst)
        steps.append(launch(chosen_gradients_kernel, programs, COPY_WARPS, *arguments, DISTINCT=self.distinct, **sizes))
        return Plan(None, tuple(steps), scratch.nbytes)


def _sort_indices(indices: torch.Tensor, ascending: torch.Tensor, order: torch.Tensor) -> None:
    torch.sort(indices, dim=-1, stable=True, out=(ascending.view(indices.shape), order.view(indices.shape)))
