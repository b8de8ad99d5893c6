"""The derivatives of `sparse_matmul`, `gather_linear` and `table_gradient`.

They are the three partial derivatives of one sum, which is linear in the values, in the input and in the table:

    the sum over i and j of values[i, j] * (input[i] . table[indices[i, j]] + bias[indices[i, j]])

So each one's derivatives are the other two, to any order. A factor that is None stands for zeros, and so does a result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.compat import carrying_tangents
from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Saved
from triton_ops.core.registration import REGISTRY
from triton_ops.core.tensors import TensorSpec
from triton_ops.ops.products import Product


class Linear(Product):
    """The derivatives of an op that gives the scores of `input` and `weight` at the indices that it saves."""

    input: TensorSpec
    weight: TensorSpec
    bias: TensorSpec | None
    table_name = "weight"

    def saved_with(self, operands: Operands, indices: Tensor) -> Saved:
        has_table_gradient = self.weight.requires_grad or bool(self.bias and self.bias.requires_grad)
        return (only_if(has_table_gradient, operands[0]), only_if(self.input.requires_grad, operands[1]), indices), ()

    def gradients(self, saved: Sequence[Any], grad: Tensor) -> tuple[Tensor | None, ...]:
        """Of the input, the weight and the bias."""
        input, weight, indices = saved
        of_input = chosen_sums(self, grad, indices, weight) if self.input.requires_grad else None
        return of_input, *table_gradients(self, grad, indices, input, self.bias)

    def tangent(self, saved: Sequence[Any], of_input: Any, of_weight: Any, of_bias: Any) -> Tensor:
        input, weight, indices = saved
        first = None if of_input is None else chosen_scores(self, of_input, weight, indices)
        return sum_of(first, chosen_scores(self, input, of_weight, indices, of_bias))


def chosen_sums(of: Product, values: Any, indices: Tensor, table: Any) -> Any:
    if values is None or table is None:
        return None
    return call(REGISTRY["sparse_matmul"], (values, indices, table), (of.autocast,))[0]


def chosen_scores(of: Product, input: Any, weight: Any, indices: Tensor, bias: Any = None) -> Any:
    if weight is None and bias is None:
        return None
    if weight is None:  # a product of width 0 gathers the bias alone
        input, weight = input.detach()[..., :0], bias.detach()[:, None][:, :0]
    return call(REGISTRY["gather_linear"], (input, weight, indices, bias), (of.autocast,))[0]


def table_gradients(
    of: Product, values: Any, indices: Tensor, input: Any, bias: TensorSpec | None = None
) -> Sequence[Tensor | None]:
    """Of the table and of the bias, each only if it wants one."""
    dtypes = [each.dtype if each and each.requires_grad else None for each in (of.table_spec, bias)]
    return table_sums(of, values, indices, input, *dtypes)


def table_sums(of: Product, values: Any, indices: Tensor, input: Any, *dtypes: torch.dtype | None) -> Sequence[Any]:
    if not any(dtypes):
        return None, None
    options = (of.table_spec.shape[0], *dtypes, of.autocast)
    results = call(REGISTRY["table_gradient"], (values, indices, input), options)
    return [only_if(bool(dtype), each) for dtype, each in zip(dtypes, results, strict=True)]


def sum_of(first: Any, second: Any) -> Any:
    with carrying_tangents():
        return second if first is None else first if second is None else first + second


def only_if(is_wanted: bool, tensor: Any) -> Any:
    return tensor if is_wanted else None
