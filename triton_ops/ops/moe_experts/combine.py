"""`moe_combine`: `sparse_matmul` with weights that are never rounded, or with none."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import INTEGER_DTYPES, check_dtype, check_has_rows, check_same_shape
from triton_ops.core.compilation import TRITON_DTYPES
from triton_ops.core.device import Gpu
from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Saved, rows, table
from triton_ops.core.plan import Buffer, Plan, Scratch, Step
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.kernels.sparse_products import sparse_matmul_kernel
from triton_ops.ops.elementwise.embedded import Placed
from triton_ops.ops.moe_experts import reference
from triton_ops.ops.products import PRODUCT_DTYPES, IndexedProduct, in_order
from triton_ops.ops.sparse_products.at_indices import AtIndices
from triton_ops.ops.sparse_products.derivatives import chosen_scores, only_if, sum_of, table_gradients
from triton_ops.ops.sparse_products.planning import gathering, product_steps
from triton_ops.ops.sparse_products.space import Gather, Gathering
from triton_ops.tuning import data
from triton_ops.tuning.notation import K, switch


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


def combining(outputs: TensorSpec, slots: TensorSpec, gpu: Gpu) -> Gathering:
    return gathering("moe_combine", outputs, outputs.dtype, math.prod(slots.shape[:-1]), slots.shape[-1], gpu)


def combining_steps(
    problem: Gathering, config: Gather, operands: Sequence[Any], result: Buffer, scratch: Scratch
) -> list[Step]:
    """The operands are placed, and are those of `MoeCombine`."""
    (slots_ptr, slots), outputs, weights = operands
    given = {"indices_ptr": slots_ptr, "chosen": in_order(slots), "DTYPE": TRITON_DTYPES[torch.float32]}
    given |= {"values_ptr": weights and weights[0], "weights": weights and in_order(weights[1])}
    return product_steps(sparse_matmul_kernel, problem, config, outputs, result, scratch, **given)


@register
class MoeCombine(IndexedProduct, AtIndices):
    slots: TensorSpec = rows()
    table: TensorSpec = table(argument="outputs")
    weights: TensorSpec | None = rows(default=None)

    name, schema = "moe_combine", "(Tensor slots, Tensor outputs, Tensor? weights=None) -> Tensor"
    table_name, index_name, factor_names, family = "table", "slots", ("table", "weights"), "experts"
    words = (K, switch("unweighted", "with no weights.", negated="weights"))
    autocast = torch.float32  # for the derivatives, which then round no factor

    @property
    def indices(self) -> TensorSpec:  # type: ignore[override]
        return self.slots

    @property
    def dtype(self) -> torch.dtype:
        return self.table.dtype

    def outputs(self) -> list[TensorSpec]:
        check_dtype(self.name, "outputs", self.table.dtype, PRODUCT_DTYPES)
        if len(self.table.shape) != 2:
            raise RuntimeError(f"{self.name}: outputs must have shape (rows, d), but it has {list(self.table.shape)}")
        check_has_rows(self.name, "slots", self.slots, INTEGER_DTYPES)
        if self.weights:
            check_dtype(self.name, "weights", self.weights.dtype, PRODUCT_DTYPES)
            check_same_shape(self.name, "weights", self.weights, "slots", self.slots)
        return [contiguous((*self.leading, self.table.shape[1]), self.dtype)]

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        slots, outputs, weights = operands
        return (reference.combine(outputs, slots, weights),)

    def problem(self, gpu: Gpu) -> Gathering:
        return combining(self.table, self.slots, gpu)

    def plan(self, problem: Gathering, config: Gather | None) -> Plan:
        config, scratch = config or problem.choose_config(), Scratch()
        operands: list[Placed] = [(Buffer(x.dtype, at), x) for at, x in enumerate(self.specs)]
        steps = combining_steps(problem, config, [*operands, None][:3], Buffer(self.dtype, 3), scratch)
        return Plan(config, tuple(steps), scratch.nbytes)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        slots, outputs, weights = operands
        has_weights_gradient = bool(self.weights and self.weights.requires_grad)
        return (slots, only_if(has_weights_gradient, outputs), only_if(self.table.requires_grad, weights)), ()

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor | None]:
        (slots, outputs, weights), (grad,) = saved, grads
        of_weights = chosen_scores(self, grad, outputs, slots) if self.weights and self.weights.requires_grad else None
        values = weights if self.weights else grad.new_ones(()).expand(slots.shape)
        return None, table_gradients(self, values, slots, grad)[0], of_weights

    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        (slots, outputs, weights), (_, of_outputs, of_weights) = saved, tangents
        first = None if of_outputs is None else moe_combine(of_outputs, slots, weights)
        return (sum_of(first, None if of_weights is None else moe_combine(outputs, slots, of_weights)),)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "MoeCombine":
        shape = (*first.shape[:-1], fields["k"])
        outputs = contiguous((math.prod(shape), first.shape[-1]), first.dtype)
        weights = contiguous(shape, torch.float32) if fields["weights"] else None
        return cls(contiguous(shape, torch.int64), outputs, weights)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is that of a routing to 64 experts."""
        slots = reference.ordering(data.expert_choices(kind, self.slots.shape, 64, device), 64)[1]
        floats = enumerate((self.table, self.weights))
        return [slots, *(x and data.filled(x, data.USUAL_DATA, -1, device, seed) for seed, x in floats)]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        slots, outputs, weights = inputs
        terms = outputs[slots] if weights is None else outputs[slots] * weights[..., None]
        return (terms.sum(-2).to(self.dtype),)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        return (reference.combine(inputs[1].float(), inputs[0], inputs[2]).to(self.dtype),)
