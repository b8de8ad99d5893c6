"""`moe_combine`: `sparse_matmul` with weights that are never rounded, or with none."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_ops.core.checks import INTEGER_DTYPES, check_dtype, check_has_rows, check_same_shape
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Named, only_if, rows, table
from triton_ops.core.plan import Plan, Scratch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.common.matmul import MATMUL_DTYPES, IndexedMatmul
from triton_ops.ops.moe import reference
from triton_ops.ops.moe.plan import combining, combining_steps
from triton_ops.ops.sparse.base import AtIndices, chosen_scores, sum_of, table_gradients
from triton_ops.ops.sparse.configs import Gather, Gathering


def moe_combine(outputs: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    """The sum over j of `weights[..., j, None] * outputs[slots[..., j]]`, of shape (..., d).

    It adds up in float32, and rounds once to the dtype of `outputs`. With no weights it is the transpose of
    `moe_dispatch`.

    Args:
        outputs: Floats of shape (rows, d), in float16, bfloat16 or float32.
        slots: Integers of shape (..., k). A negative one is padding, which adds nothing whatever its weight. One past
            the end is an `IndexError` on the CPU, and makes its row NaN on a GPU.
        weights: Floats of the same shape as `slots`, in any of those three dtypes.
    """
    return call(MoeCombine, (slots, outputs, weights), ())[0]


@register
class MoeCombine(IndexedMatmul, AtIndices):
    slots: TensorSpec = rows()
    table: TensorSpec = table(argument="outputs")
    weights: TensorSpec | None = rows(default=None)

    name, schema = "moe_combine", "(Tensor slots, Tensor outputs, Tensor? weights=None) -> Tensor"
    table_name, index_name, differentiable = "table", "slots", ("table", "weights")
    autocast = torch.float32  # for the derivatives, which then round no factor

    @property
    def indices(self) -> TensorSpec:  # type: ignore[override]
        return self.slots

    @property
    def dtype(self) -> torch.dtype:
        return self.table.dtype

    def outputs(self) -> list[TensorSpec]:
        check_dtype(self.name, "outputs", self.table.dtype, MATMUL_DTYPES)
        if len(self.table.shape) != 2:
            raise RuntimeError(f"{self.name}: outputs must have shape (rows, d), but it has {list(self.table.shape)}")
        check_has_rows(self.name, "slots", self.slots, INTEGER_DTYPES)
        if self.weights:
            check_dtype(self.name, "weights", self.weights.dtype, MATMUL_DTYPES)
            check_same_shape(self.name, "weights", self.weights, "slots", self.slots)
        return [contiguous((*self.leading, self.table.shape[1]), self.dtype)]

    def reference(self, slots: Tensor, outputs: Tensor, weights: Tensor | None) -> Sequence[Tensor]:
        return (reference.combine(outputs, slots, weights),)

    def problem(self, gpu: Gpu) -> Gathering:
        return combining(self.table, self.slots, gpu)

    def plan(self, problem: Gathering, config: Gather | None) -> Plan:
        config, scratch, operands = (
            config or problem.choose_config(),
            Scratch(),
            list(map(self.ref, self.operand_names)),
        )
        return Plan(
            config, tuple(combining_steps(problem, config, operands, self.buffer("result"), scratch)), scratch.nbytes
        )

    def saved(self) -> Sequence[str | None]:
        has_weights_gradient = self.weights and self.weights.requires_grad
        return "slots", only_if(has_weights_gradient, "table"), only_if(self.table.requires_grad, "weights")

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        grad, slots = grads.result, saved.slots
        of_weights = (
            chosen_scores(self, grad, saved.table, slots) if self.weights and self.weights.requires_grad else None
        )
        values = saved.weights if self.weights else grad.new_ones(()).expand(slots.shape)
        return self.by_operand(table=table_gradients(self, values, slots, grad)[0], weights=of_weights)

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor]:
        first = None if tangents.table is None else moe_combine(tangents.table, saved.slots, saved.weights)
        second = None if tangents.weights is None else moe_combine(saved.table, saved.slots, tangents.weights)
        return (sum_of(first, second),)
