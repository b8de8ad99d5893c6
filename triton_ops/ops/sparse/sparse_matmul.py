"""`sparse_matmul`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import INTEGER_DTYPES, check_dtype, check_leading, check_same_shape
from triton_ops.core.compat import require
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Named, Op, only_if, rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, in_order
from triton_ops.ops.common.matmul import IndexedMatmul, autocast_dtype
from triton_ops.ops.sparse import reference
from triton_ops.ops.sparse.base import AtIndices, chosen_scores, chosen_sums, slots_of, sum_of, table_gradients
from triton_ops.ops.sparse.configs import Gather, Gathering
from triton_ops.ops.sparse.kernels.gather import sparse_matmul_kernel
from triton_ops.ops.sparse.plan import plan_gather_matmul, plan_ragged_matmul


def sparse_matmul(values: Tensor, indices: Tensor, table: Tensor, *, offsets: Tensor | None = None) -> Tensor:
    """The sum over j of `values[..., j, None] * table[indices[..., j]]`, of shape (..., d).

    It is the matmul of `table` with a matrix that is zero outside `indices`, and reads only the chosen rows.
    It follows autocast, adds up in float32 and rounds once.

    Args:
        values: Floats of shape (..., k), in float16, bfloat16 or float32.
        indices: Integers of the same shape. They may repeat. A negative one is padding, which adds nothing whatever
            its value. One past the end is an `IndexError` on the CPU, and makes its row NaN on a GPU.
        table: Floats of shape (n, d), which is fastest with contiguous rows. Its gradient is dense.
        offsets: Integers with the result's leading shape, as `linear_batch_topk` gives them. `values` and `indices` are
            then flat, and each row has the slots from the previous offset to its own. Any after the last are padding.
    """
    return call(SparseMatmul, (values, indices, table, offsets), (autocast_dtype(values),))[0]


@register
class SparseMatmul(IndexedMatmul, AtIndices):
    values: TensorSpec = rows()
    indices: TensorSpec = rows()
    table: TensorSpec = table()
    autocast: torch.dtype | None = None
    offsets: TensorSpec | None = rows(default=None)

    name = "sparse_matmul"
    schema = "(Tensor values, Tensor indices, Tensor table, ScalarType? autocast=None, Tensor? offsets=None) -> Tensor"
    table_name, differentiable = "table", ("values", "table")

    def outputs(self) -> list[TensorSpec]:
        self.check_factors()
        check_leading(self.name, "indices", self.indices, "values", self.values, trailing=1)
        check_same_shape(self.name, "indices", self.indices, "values", self.values)
        if self.offsets:
            check_dtype(self.name, "offsets", self.offsets.dtype, INTEGER_DTYPES)
            if len(self.values.shape) != 1:
                raise RuntimeError(
                    f"{self.name}: with offsets, values must be flat, but has shape {list(self.values.shape)}"
                )
            require(
                self.values.shape[0] < 2**31,
                lambda: f"{self.name}: with offsets, values has a limit of 2**31 - 1 slots",
            )
        return [contiguous((*self.leading, self.table.shape[1]), self.dtype)]

    def check_values(self, *operands: Any) -> None:
        values, indices, table, offsets = operands
        if offsets is not None and offsets.numel():
            ends = torch.nn.functional.pad(offsets.flatten().long(), (1, 0))
            if (falls := ends.diff() < 0).any():
                before, after = ends[(at := int(falls.byte().argmax())) : at + 2].tolist()
                raise ValueError(f"{self.name}: offsets must not fall, but goes from {before} to {after} in row {at}")
            if ends[-1] > len(values):
                raise ValueError(f"{self.name}: offsets ends at {int(ends[-1])}, but values has {len(values)} slots")
            indices = indices[: int(ends[-1])]
        super().check_values(values, indices, table, offsets)

    def vacuous_results(self, *operands: Any) -> Sequence[Tensor | None]:
        return super().vacuous_results(*operands) if not self.offsets else Op.vacuous_results(self, *operands)

    def problem(self, gpu: Gpu) -> Gathering:
        return replace(super().problem(gpu), op="ragged_matmul") if self.offsets else super().problem(gpu)

    def reference(self, values: Tensor, indices: Tensor, table: Tensor, offsets: Tensor | None) -> Sequence[Tensor]:
        return (reference.sparse_matmul(values, indices, table, self.dtype, offsets).to(self.dtype),)

    def plan(self, problem: Gathering, config: Gather | None) -> Plan:
        if self.offsets:
            return plan_ragged_matmul(self, problem, config or problem.choose_config())
        given = self.pointers("values", "indices") | {
            "weights": in_order(self.values),
            "chosen": in_order(self.indices),
        }
        config = config or problem.choose_config()
        return plan_gather_matmul(
            sparse_matmul_kernel, problem, config, self.ref("table"), self.buffer("result"), **given
        )

    def saved(self) -> Sequence[str | None]:
        return only_if(self.table.requires_grad, "values"), only_if(self.values.requires_grad, "table"), *slots_of(self)

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        grad, indices, offsets = grads.result, saved.indices, saved.offsets
        of_values = (
            chosen_scores(self, grad, saved.table, indices, None, offsets) if self.values.requires_grad else None
        )
        of_table, _ = table_gradients(self, saved.values, indices, grad, None, offsets)
        return self.by_operand(values=of_values, table=of_table)

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor]:
        first = chosen_sums(self, tangents.values, saved.indices, saved.table, saved.offsets)
        return (sum_of(first, chosen_sums(self, saved.values, saved.indices, tangents.table, saved.offsets)),)
