"""`gather_linear`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import check_leading
from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Saved, rows, table
from triton_ops.core.plan import Buffer, Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, buffer_of, contiguous
from triton_ops.kernels.sparse_products import gather_linear_kernel
from triton_ops.ops.products import (
    TABLE_WORDS,
    TRANSPOSED,
    IndexedProduct,
    autocast_dtype,
    in_order,
    in_vectors,
    table_from,
)
from triton_ops.ops.sparse_products import reference
from triton_ops.ops.sparse_products.at_indices import AtIndices
from triton_ops.ops.sparse_products.derivatives import Linear
from triton_ops.ops.sparse_products.planning import plan_product
from triton_ops.ops.sparse_products.space import Gather, Gathering
from triton_ops.tuning.notation import BIAS


def gather_linear(input: Tensor, weight: Tensor, indices: Tensor, *, bias: Tensor | None = None) -> Tensor:
    """`F.linear(input, weight, bias).gather(-1, indices)`, from only the chosen rows of `weight`.

    It follows autocast, adds up in float32 and rounds once.

    Args:
        input: Floats of shape (..., d), in float16, bfloat16 or float32.
        weight: Floats of shape (n, d), which is fastest with contiguous rows. Its gradient is dense.
        indices: Integers of shape (..., k). They may repeat. A negative one is padding, which gives 0 and no gradient.
            One past the end is an `IndexError` on the CPU, and gives NaN on a GPU.
        bias: Floats of shape (n,).
    """
    return call(GatherLinear, (input, weight, indices, bias), (autocast_dtype(input),))[0]


@register
class GatherLinear(Linear, IndexedProduct, AtIndices):
    input: TensorSpec = rows()
    weight: TensorSpec = table()
    indices: TensorSpec = rows()
    bias: TensorSpec | None = table(default=None)
    autocast: torch.dtype | None = None

    name = "gather_linear"
    schema = "(Tensor input, Tensor weight, Tensor indices, Tensor? bias=None, ScalarType? autocast=None) -> Tensor"
    words, sums_slots = (*TABLE_WORDS, TRANSPOSED, BIAS), False

    def outputs(self) -> list[TensorSpec]:
        self.check_factors()
        check_leading(self.name, "indices", self.indices, "input", self.input, trailing=1)
        return [contiguous(self.indices.shape, self.dtype)]

    def is_vacuous(self) -> bool:
        """With a width of 0, the bias is still there."""
        return 0 in (*self.indices.shape, self.weight.shape[0])

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        return (reference.gather_linear(*operands, dtype=self.dtype).to(self.dtype),)  # type: ignore[misc]

    def plan(self, problem: Gathering, config: Gather | None) -> Plan:
        src = in_vectors(self.input)
        given = {"input_ptr": buffer_of(self.input.dtype, 0, src), "src": src}
        given |= {"indices_ptr": Buffer(self.indices.dtype, 2), "chosen": in_order(self.indices)}
        given |= {"bias_ptr": self.bias and Buffer(self.bias.dtype, 3), "biases": self.bias and in_order(self.bias)}
        config, weight = config or problem.choose_config(), (Buffer(self.weight.dtype, 1), self.weight)
        return plan_product(gather_linear_kernel, problem, config, weight, Buffer(self.dtype, 4), **given)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return self.saved_with(operands, operands[2])

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor | None]:
        of_input, of_weight, of_bias = self.gradients(saved, grads[0])
        return of_input, of_weight, None, of_bias

    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        return (self.tangent(saved, tangents[0], tangents[1], tangents[3]),)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "GatherLinear":
        indices, has_bias = contiguous((*first.shape[:-1], fields.pop("k")), torch.int64), fields.pop("bias")
        weight, autocast = table_from(first, **fields)
        return cls(first, weight, indices, contiguous(weight.shape[:1], weight.dtype) if has_bias else None, autocast)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        input, weight, indices, bias = inputs
        scores = (weight[indices].to(self.dtype) @ input[..., None])[..., 0]
        return (scores if bias is None else scores + bias[indices].to(self.dtype),)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        input, weight, indices, bias = self.as_float32(inputs)
        return (reference.gather_linear(input, weight, indices, bias, torch.float32).to(self.dtype),)
