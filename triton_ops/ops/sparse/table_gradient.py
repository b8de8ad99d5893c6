"""The gradient of a table and of its bias. It has no public function, but can be tuned and timed as the others."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.gpu import Gpu
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Named, Output, only_if, rows
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.sparse import reference
from triton_ops.ops.sparse.base import AtIndices, chosen_scores, chosen_sums, slots_of, sum_of, table_sums
from triton_ops.ops.sparse.configs import Gather, Gathering, gathering
from triton_ops.ops.sparse.plan import plan_table_gradient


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
    offsets: TensorSpec | None = rows(default=None)

    name = "table_gradient"
    schema = (
        "(Tensor values, Tensor indices, Tensor input, SymInt n, ScalarType? table_dtype, ScalarType? bias_dtype,"
        " ScalarType? autocast=None, Tensor? offsets=None) -> (Tensor, Tensor)"
    )
    result_names, differentiable = ("table_grad", "bias_grad"), ("values", "input")

    @functools.cached_property
    def table_spec(self) -> TensorSpec:
        return contiguous((self.n, self.input.shape[-1]), self.table_dtype or self.dtype)

    @property
    def bias(self) -> TensorSpec | None:
        return contiguous((self.n,), self.bias_dtype) if self.bias_dtype else None

    def outputs(self) -> list[Output]:
        return [self.table_spec if self.table_dtype else self.dtype, self.bias or self.dtype]

    def summed_results(self) -> Sequence[str]:
        return self.result_names

    def is_vacuous(self) -> bool:
        return 0 in (*self.indices.shape, *self.leading, self.n)

    def takes_config(self) -> bool:
        return bool(self.table_dtype) and super().takes_config()

    def reference(self, values: Tensor, indices: Tensor, input: Tensor, offsets: Any) -> Sequence[Tensor | None]:
        return self.sums(values, indices, input, offsets, self.dtype)

    def sums(
        self, values: Tensor, indices: Tensor, input: Tensor, offsets: Any, dtype: torch.dtype
    ) -> Sequence[Tensor | None]:
        def of(rows: Tensor, rounded_to: torch.dtype) -> Tensor:
            return reference.table_gradient(values, indices, rows, self.n, dtype, offsets).to(rounded_to)

        of_table = of(input, self.table_dtype) if self.table_dtype else None
        ones = input.new_ones(1).expand(*input.shape[:-1], 1)
        return of_table, of(ones, self.bias_dtype)[:, 0].clone() if self.bias_dtype else None

    def problem(self, gpu: Gpu) -> Gathering:
        slots = ceil_div(2 * math.prod(self.indices.shape), self.n)  # most runs are under twice the mean
        return gathering(self.name, self.input, self.dtype, self.n, slots, gpu)

    def plan(self, problem: Gathering, config: Gather | None) -> Plan:
        return plan_table_gradient(self, problem, config or problem.choose_config())

    def saved(self) -> Sequence[str | None]:
        return "values", "input", *slots_of(self)

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        of_table, of_bias = only_if(self.table_dtype, grads.table_grad), only_if(self.bias_dtype, grads.bias_grad)
        return self.by_operand(
            values=chosen_scores(self, saved.input, of_table, saved.indices, of_bias, saved.offsets)
            if self.values.requires_grad
            else None,
            input=chosen_sums(self, saved.values, saved.indices, of_table, saved.offsets)
            if self.input.requires_grad
            else None,
        )

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor | None]:
        through_values, of_bias = self._of(tangents.values, saved, saved.input, self.bias_dtype)
        through_input, _ = self._of(saved.values, saved, tangents.input, None)
        if self.bias_dtype and tangents.values is None:
            of_bias = saved.values.new_zeros(self.n, dtype=self.bias_dtype)
        return sum_of(through_values, through_input), of_bias

    def _of(self, values: Any, saved: Named, input: Any, bias_dtype: torch.dtype | None) -> Sequence[Any]:
        if values is None or input is None:
            return None, None
        return table_sums(self, values, saved.indices, input, self.table_dtype, bias_dtype, saved.offsets)
