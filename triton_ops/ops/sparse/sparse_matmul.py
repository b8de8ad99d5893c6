"""`sparse_matmul`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_ops.core.checks import check_leading, check_same_shape
from triton_ops.core.entry import call
from triton_ops.core.op import Named, only_if, rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, in_order
from triton_ops.ops.common.matmul import IndexedMatmul, autocast_dtype
from triton_ops.ops.sparse import reference
from triton_ops.ops.sparse.base import AtIndices, chosen_scores, chosen_sums, sum_of, table_gradients
from triton_ops.ops.sparse.configs import Gather, Gathering
from triton_ops.ops.sparse.kernels.gather import sparse_matmul_kernel
from triton_ops.ops.sparse.plan import plan_gather_matmul


def sparse_matmul(values: Tensor, indices: Tensor, table: Tensor) -> Tensor:
    """The sum over j of `values[..., j, None] * table[indices[..., j]]`, of shape (..., d).

    It is the matmul of `table` with a matrix that is zero outside `indices`, and reads only the chosen rows.
    It follows autocast, adds up in float32 and rounds once.

    Args:
        values: Floats of shape (..., k), in float16, bfloat16 or float32.
        indices: Integers of the same shape. They may repeat. A negative one is padding, which adds nothing whatever
            its value. One past the end is an `IndexError` on the CPU, and makes its row NaN on a GPU.
        table: Floats of shape (n, d), which is fastest with contiguous rows. Its gradient is dense.
    """
    return call(SparseMatmul, (values, indices, table), (autocast_dtype(values),))[0]


@register
class SparseMatmul(IndexedMatmul, AtIndices):
    values: TensorSpec = rows()
    indices: TensorSpec = rows()
    table: TensorSpec = table()
    autocast: torch.dtype | None = None

    name = "sparse_matmul"
    schema = "(Tensor values, Tensor indices, Tensor table, ScalarType? autocast=None) -> Tensor"
    table_name, differentiable = "table", ("values", "table")

    def outputs(self) -> list[TensorSpec]:
        self.check_factors()
        check_leading(self.name, "indices", self.indices, "values", self.values, trailing=1)
        check_same_shape(self.name, "indices", self.indices, "values", self.values)
        return [contiguous((*self.leading, self.table.shape[1]), self.dtype)]

    def reference(self, values: Tensor, indices: Tensor, table: Tensor) -> Sequence[Tensor]:
        return (reference.sparse_matmul(values, indices, table, self.dtype).to(self.dtype),)

    def plan(self, problem: Gathering, config: Gather | None) -> Plan:
        given = self.pointers("values", "indices") | {
            "weights": in_order(self.values),
            "chosen": in_order(self.indices),
        }
        config = config or problem.choose_config()
        return plan_gather_matmul(
            sparse_matmul_kernel, problem, config, self.ref("table"), self.buffer("result"), **given
        )

    def saved(self) -> Sequence[str | None]:
        return only_if(self.table.requires_grad, "values"), "indices", only_if(self.values.requires_grad, "table")

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        of_values = chosen_scores(self, grads.result, saved.table, saved.indices) if self.values.requires_grad else None
        of_table, _ = table_gradients(self, saved.values, saved.indices, grads.result)
        return self.by_operand(values=of_values, table=of_table)

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor]:
        first = chosen_sums(self, tangents.values, saved.indices, saved.table)
        return (sum_of(first, chosen_sums(self, saved.values, saved.indices, tangents.table)),)
