"""The gradient of a table and of its bias. It has no public function, but can be tuned and timed as the others."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.device import Gpu
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Operands, Output, Saved, rows
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.products import TABLE_WORDS, table_from
from triton_ops.ops.sparse_products import reference
from triton_ops.ops.sparse_products.at_indices import AtIndices
from triton_ops.ops.sparse_products.derivatives import chosen_scores, chosen_sums, only_if, sum_of, table_sums
from triton_ops.ops.sparse_products.planning import gathering, plan_table_gradient
from triton_ops.ops.sparse_products.space import Gather, Gathering
from triton_ops.tuning.notation import BIAS


@register
class TableGradient(AtIndices):
    """Row r of the first result is the sum of `values[i, j] * input[i]` over the slots that hold the index r.

    The second is the sum of those values alone. A result whose dtype is None is left out.
    """

    values: TensorSpec = rows()
    indices: TensorSpec = rows()
    input: TensorSpec = rows()
    n: int
    table_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None
    autocast: torch.dtype | None = None

    name = "table_gradient"
    schema = (
        "(Tensor values, Tensor indices, Tensor input, SymInt n, ScalarType? table_dtype, ScalarType? bias_dtype,"
        " ScalarType? autocast=None) -> (Tensor, Tensor)"
    )
    words, depends_on_data = (*TABLE_WORDS, BIAS), True
    differentiated = ()

    @property
    def table_spec(self) -> TensorSpec:
        return contiguous((self.n, self.input.shape[-1]), self.table_dtype or self.dtype)

    @property
    def bias(self) -> TensorSpec | None:
        return contiguous((self.n,), self.bias_dtype) if self.bias_dtype else None

    def outputs(self) -> list[Output]:
        return [self.table_spec if self.table_dtype else self.dtype, self.bias or self.dtype]

    def summed_results(self) -> Sequence[int]:
        return 0, 1

    def is_vacuous(self) -> bool:
        return 0 in (*self.indices.shape, self.n)

    def takes_config(self) -> bool:
        return bool(self.table_dtype) and super().takes_config()

    def reference(self, *operands: Any) -> Sequence[Tensor | None]:
        return self._sums(*operands, dtype=self.dtype)  # type: ignore[misc]

    def _sums(self, values: Tensor, indices: Tensor, input: Tensor, dtype: torch.dtype) -> Sequence[Tensor | None]:
        def of(rows: Tensor, rounded_to: torch.dtype) -> Tensor:
            return reference.table_gradient(values, indices, rows, self.n, dtype).to(rounded_to)

        of_table = of(input, self.table_dtype) if self.table_dtype else None
        return of_table, of(input.new_ones(1), self.bias_dtype)[:, 0].clone() if self.bias_dtype else None

    def problem(self, gpu: Gpu) -> Gathering:
        slots = ceil_div(2 * math.prod(self.indices.shape), self.n)  # most runs are under twice the mean
        return gathering(self.name, self.input, self.dtype, self.n, slots, gpu)

    def plan(self, problem: Gathering, config: Gather | None) -> Plan:
        config = config or problem.choose_config()
        return plan_table_gradient(problem, config, list(self.specs), self.dtype, self.outputs())

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return operands, ()

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor | None]:
        (values, indices, input), (of_table, of_bias) = saved, grads
        of_table, of_bias = only_if(bool(self.table_dtype), of_table), only_if(bool(self.bias_dtype), of_bias)
        of_values = chosen_scores(self, input, of_table, indices, of_bias) if self.values.requires_grad else None
        return of_values, None, chosen_sums(self, values, indices, of_table) if self.input.requires_grad else None

    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor | None]:
        (values, indices, input), (of_values, _, of_input) = saved, tangents
        first = self._of(of_values, indices, input, self.bias_dtype)
        of_table = sum_of(first[0], self._of(values, indices, of_input, None)[0])
        if self.bias_dtype and of_values is None:
            return of_table, values.new_zeros(self.n, dtype=self.bias_dtype)
        return of_table, first[1]

    def _of(self, values: Any, indices: Tensor, input: Any, bias_dtype: torch.dtype | None) -> Sequence[Any]:
        if values is None or input is None:
            return None, None
        return table_sums(self, values, indices, input, self.table_dtype, bias_dtype)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "TableGradient":
        shape, has_bias = (*first.shape[:-1], fields.pop("k")), fields.pop("bias")
        table, autocast = table_from(first, **fields)
        operands = contiguous(shape, first.dtype), contiguous(shape, torch.int64), first
        return cls(*operands, table.shape[0], table.dtype, table.dtype if has_bias else None, autocast)

    def baseline(self, *inputs: Any) -> Sequence[Tensor | None]:
        (values, indices, input), zeros = inputs, inputs[0].new_zeros(self.table_spec.shape, dtype=self.table_dtype)
        terms = (values[..., None].to(zeros.dtype) * input[..., None, :]).flatten(0, -2)
        of_bias = self.bias and zeros[:, 0].index_add(0, indices.flatten(), values.flatten().to(zeros.dtype))
        return zeros.index_add_(0, indices.flatten(), terms), of_bias

    def expected(self, *inputs: Any) -> Sequence[Tensor | None]:
        return self._sums(*self.as_float32(inputs), dtype=torch.float32)  # type: ignore[misc]
