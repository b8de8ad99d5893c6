"""`sparse_matmul`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import check_leading, check_same_shape
from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Saved, rows, table
from triton_ops.core.plan import Buffer, Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.kernels.sparse_products import sparse_matmul_kernel
from triton_ops.ops.products import TABLE_WORDS, TRANSPOSED, IndexedProduct, autocast_dtype, in_order, table_from
from triton_ops.ops.sparse_products import reference
from triton_ops.ops.sparse_products.at_indices import AtIndices
from triton_ops.ops.sparse_products.derivatives import (
    chosen_scores,
    chosen_sums,
    only_if,
    sum_of,
    table_gradients,
)
from triton_ops.ops.sparse_products.planning import plan_product
from triton_ops.ops.sparse_products.space import Gather, Gathering


def sparse_matmul(values: Tensor, indices: Tensor, table: Tensor) -> Tensor:
    """The sum over j of `values[..., j, None] * table[indices[..., j]]`, of shape (..., d).

    It is the product of `table` with a matrix that is zero outside `indices`, and reads only the chosen rows.
    It follows autocast, adds up in float32 and rounds once.

    Args:
        values: Floats of shape (..., k), in float16, bfloat16 or float32.
        indices: Integers of the same shape. They may repeat. A negative one is padding, which adds nothing whatever
            its value. One past the end is an `IndexError` on the CPU, and makes its row NaN on a GPU.
        table: Floats of shape (n, d), which is fastest with contiguous rows. Its gradient is dense.
    """
    return call(SparseMatmul, (values, indices, table), (autocast_dtype(values),))[0]


@register
class SparseMatmul(IndexedProduct, AtIndices):
    values: TensorSpec = rows()
    indices: TensorSpec = rows()
    table: TensorSpec = table()
    autocast: torch.dtype | None = None

    name = "sparse_matmul"
    schema = "(Tensor values, Tensor indices, Tensor table, ScalarType? autocast=None) -> Tensor"
    table_name, words = "table", (*TABLE_WORDS, TRANSPOSED)

    def outputs(self) -> list[TensorSpec]:
        self.check_factors()
        check_leading(self.name, "indices", self.indices, "values", self.values, trailing=1)
        check_same_shape(self.name, "indices", self.indices, "values", self.values)
        return [contiguous((*self.leading, self.table.shape[1]), self.dtype)]

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        return (reference.sparse_matmul(*operands, dtype=self.dtype).to(self.dtype),)  # type: ignore[misc]

    def plan(self, problem: Gathering, config: Gather | None) -> Plan:
        given = {"values_ptr": Buffer(self.values.dtype, 0), "weights": in_order(self.values)}
        given |= {"indices_ptr": Buffer(self.indices.dtype, 1), "chosen": in_order(self.indices)}
        config, table = config or problem.choose_config(), (Buffer(self.table.dtype, 2), self.table)
        return plan_product(sparse_matmul_kernel, problem, config, table, Buffer(self.dtype, 3), **given)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        values, indices, table = operands
        return (only_if(self.table.requires_grad, values), indices, only_if(self.values.requires_grad, table)), ()

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor | None]:
        (values, indices, table), (grad,) = saved, grads
        of_values = chosen_scores(self, grad, table, indices) if self.values.requires_grad else None
        return of_values, None, table_gradients(self, values, indices, grad)[0]

    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        (values, indices, table), (of_values, _, of_table) = saved, tangents
        return (sum_of(chosen_sums(self, of_values, indices, table), chosen_sums(self, values, indices, of_table)),)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "SparseMatmul":
        shape = (*first.shape[:-1], fields.pop("k"))
        return cls(contiguous(shape, first.dtype), contiguous(shape, torch.int64), *table_from(first, **fields))

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        values, indices = (each.flatten(0, -2) if each.ndim > 1 else each[None] for each in inputs[:2])
        sums = torch.nn.functional.embedding_bag(
            indices, inputs[2].to(self.dtype), mode="sum", per_sample_weights=values
        )
        return (sums.view(self.result.shape),)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        values, indices, table = self.as_float32(inputs)
        return (reference.sparse_matmul(values, indices, table, torch.float32).to(self.dtype),)
