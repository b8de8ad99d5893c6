"""What the descriptions share, and the derivatives of `sparse_matmul`, `gather_linear` and `table_gradient`.

They are the three partial derivatives of one sum, which is linear in the values, in the input and in the table:

    the sum over i and j of values[i, j] * (input[i] . table[indices[i, j]] + bias[indices[i, j]])

So each one's derivatives are the other two, to any order. A factor that is None stands for zeros, and so does a result.
With `offsets`, all three take ragged slots: flat values and indices, of which row i has those up to offsets[i].
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from triton_ops.core.compat import carrying_tangents
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.integers import ceil_div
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
    def ragged_by(self) -> TensorSpec | None:
        return getattr(self, "offsets", None)

    @property
    def mixes_rows(self) -> bool:
        return bool(self.ragged_by)

    @property
    def leading(self) -> tuple[int, ...]:
        return self.ragged_by.shape if self.ragged_by else super().leading

    @property
    def k(self) -> int:
        """With offsets, that of the average row."""
        return ceil_div(self.indices.shape[-1], max(math.prod(self.leading), 1) if self.ragged_by else 1)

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
        return only_if(has_table_gradient, "input"), only_if(self.input.requires_grad, "weight"), *slots_of(self)

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        grad, offsets = grads[0], getattr(saved, "offsets", None)
        of_input = chosen_sums(self, grad, saved.indices, saved.weight, offsets) if self.input.requires_grad else None
        of_weight, of_bias = table_gradients(self, grad, saved.indices, saved.input, self.bias, offsets)
        return self.by_operand(input=of_input, weight=of_weight, bias=of_bias)

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor]:
        scores = functools.partial(chosen_scores, self, indices=saved.indices, offsets=getattr(saved, "offsets", None))
        first = None if tangents.input is None else scores(tangents.input, saved.weight)
        return (sum_of(first, scores(saved.input, tangents.weight, bias=tangents.bias)),)


def slots_of(op: Matmul) -> tuple[str, str | None]:
    """Names what must be saved of the slots."""
    return "indices", only_if("offsets" in op.result_names or getattr(op, "offsets", None), "offsets")


def chosen_sums(of: Matmul, values: Any, indices: Tensor, table: Any, offsets: Any = None) -> Any:
    if values is None or table is None:
        return None
    return call(REGISTRY["sparse_matmul"], (values, indices, table, offsets), (of.autocast,))[0]


def chosen_scores(of: Matmul, input: Any, weight: Any, indices: Tensor, bias: Any = None, offsets: Any = None) -> Any:
    if weight is None and bias is None:
        return None
    if weight is None:  # a matmul of width 0 gathers the bias alone
        input, weight = input.detach()[..., :0], bias.detach()[:, None][:, :0]
    return call(REGISTRY["gather_linear"], (input, weight, indices, bias, offsets), (of.autocast,))[0]


def table_gradients(
    of: Matmul, values: Any, indices: Tensor, input: Any, bias: TensorSpec | None = None, offsets: Any = None
) -> Sequence[Tensor | None]:
    """Returns the gradients of the table and of the bias, each only if it wants one."""
    table_dtype = of.table_spec.dtype if of.table_spec.requires_grad else None
    bias_dtype = bias.dtype if bias and bias.requires_grad else None
    return table_sums(of, values, indices, input, table_dtype, bias_dtype, offsets)


def table_sums(
    of: Matmul, values: Any, indices: Tensor, input: Any, table_dtype: Any, bias_dtype: Any, offsets: Any
) -> Sequence[Any]:
    if not (table_dtype or bias_dtype):
        return None, None
    options = (of.table_spec.shape[0], table_dtype, bias_dtype, of.autocast)
    of_table, of_bias = call(REGISTRY["table_gradient"], (values, indices, input, offsets), options)
    return table_dtype and of_table, bias_dtype and of_bias


def sum_of(first: Any, second: Any) -> Any:
    with carrying_tangents():
        return second if first is None else first if second is None else first + second
