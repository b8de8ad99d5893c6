"""What the descriptions share, and the derivatives of `sparse_matmul`, `gather_linear` and `table_gradient`.

The derivatives of `sparse_matmul`, `gather_linear` and `table_gradient`.

They are the three partial derivatives of one sum, which is linear in the values, in the input and in the table:

    the sum over i and j of values[i, j] * (input[i] . table[indices[i, j]] + bias[indices[i, j]])

So each one's derivatives are the other two, to any order. A factor that is None stands for zeros, and so does a result.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from triton_ops.core.compat import carrying_tangents
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Named, only_if
from triton_ops.core.registration import REGISTRY
from triton_ops.core.tensors import TensorSpec
from triton_ops.ops.common.matmul import Matmul
from triton_ops.ops.sparse.configs import Gathering, gathering
from triton_ops.ops.sparse.space import GATHERS


class AtIndices(Matmul):
    indices: TensorSpec
    space = GATHERS

    @property
    def k(self) -> int:
        return self.indices.shape[-1]

    def takes_config(self) -> bool:
        return self.table_spec.shape[1] > 0

    def problem(self, gpu: Gpu) -> Gathering:
        return gathering(self.name, self.table_spec, self.dtype, math.prod(self.leading), self.k, gpu)


class Linear(Matmul):
    """The derivatives of an op that gives the scores of `input` and `weight` at the indices that it saves."""

    input: TensorSpec
    weight: TensorSpec
    bias: TensorSpec | None
    table_name, differentiable = "weight", ("input", "weight", "bias")

    def saved(self) -> Sequence[str | None]:
        has_table_gradient = self.weight.requires_grad or (self.bias and self.bias.requires_grad)
        return only_if(has_table_gradient, "input"), only_if(self.input.requires_grad, "weight"), "indices"

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        grad, *_ = grads
        of_input = chosen_sums(self, grad, saved.indices, saved.weight) if self.input.requires_grad else None
        of_weight, of_bias = table_gradients(self, grad, saved.indices, saved.input, self.bias)
        return self.by_operand(input=of_input, weight=of_weight, bias=of_bias)

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor]:
        first = None if tangents.input is None else chosen_scores(self, tangents.input, saved.weight, saved.indices)
        return (sum_of(first, chosen_scores(self, saved.input, tangents.weight, saved.indices, tangents.bias)),)


def chosen_sums(of: Matmul, values: Any, indices: Tensor, table: Any) -> Any:
    if values is None or table is None:
        return None
    return call(REGISTRY["sparse_matmul"], (values, indices, table), (of.autocast,))[0]


def chosen_scores(of: Matmul, input: Any, weight: Any, indices: Tensor, bias: Any = None) -> Any:
    if weight is None and bias is None:
        return None
    if weight is None:  # a matmul of width 0 gathers the bias alone
        input, weight = input.detach()[..., :0], bias.detach()[:, None][:, :0]
    return call(REGISTRY["gather_linear"], (input, weight, indices, bias), (of.autocast,))[0]


def table_gradients(
    of: Matmul, values: Any, indices: Tensor, input: Any, bias: TensorSpec | None = None
) -> Sequence[Tensor | None]:
    """Returns the gradients of the table and of the bias, each only if it wants one."""
    table_dtype = of.table_spec.dtype if of.table_spec.requires_grad else None
    return table_sums(of, values, indices, input, table_dtype, bias.dtype if bias and bias.requires_grad else None)


def table_sums(
    of: Matmul, values: Any, indices: Tensor, input: Any, table_dtype: Any, bias_dtype: Any
) -> Sequence[Any]:
    if not (table_dtype or bias_dtype):
        return None, None
    options = (of.table_spec.shape[0], table_dtype, bias_dtype, of.autocast)
    of_table, of_bias = call(REGISTRY["table_gradient"], (values, indices, input), options)
    return table_dtype and of_table, bias_dtype and of_bias


def sum_of(first: Any, second: Any) -> Any:
    with carrying_tangents():
        return second if first is None else first if second is None else first + second
