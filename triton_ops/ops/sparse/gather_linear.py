"""`gather_linear`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_ops.core.checks import check_leading
from triton_ops.core.entry import call
from triton_ops.core.op import rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, in_order, in_vectors
from triton_ops.ops.common.matmul import IndexedMatmul, autocast_dtype
from triton_ops.ops.sparse import reference
from triton_ops.ops.sparse.base import AtIndices, Linear
from triton_ops.ops.sparse.configs import Gather, Gathering
from triton_ops.ops.sparse.kernels.gather import gather_linear_kernel
from triton_ops.ops.sparse.plan import plan_gather_matmul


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
class GatherLinear(Linear, IndexedMatmul, AtIndices):
    input: TensorSpec = rows()
    weight: TensorSpec = table()
    indices: TensorSpec = rows()
    bias: TensorSpec | None = table(default=None)
    autocast: torch.dtype | None = None

    name = "gather_linear"
    schema = "(Tensor input, Tensor weight, Tensor indices, Tensor? bias=None, ScalarType? autocast=None) -> Tensor"
    sums_slots = False

    def outputs(self) -> list[TensorSpec]:
        self.check_factors()
        check_leading(self.name, "indices", self.indices, "input", self.input, trailing=1)
        return [contiguous(self.indices.shape, self.dtype)]

    def is_vacuous(self) -> bool:
        """With a width of 0, the bias is still there."""
        return 0 in (*self.indices.shape, self.weight.shape[0])

    def reference(self, input: Tensor, weight: Tensor, indices: Tensor, bias: Tensor | None) -> Sequence[Tensor]:
        return (reference.gather_linear(input, weight, indices, bias, self.dtype).to(self.dtype),)

    def plan(self, problem: Gathering, config: Gather | None) -> Plan:
        src, config = in_vectors(self.input), config or problem.choose_config()
        given = {"input_ptr": self.buffer("input", src), **self.pointers("indices", "bias")}
        given |= {"src": src, "chosen": in_order(self.indices), "biases": self.bias and in_order(self.bias)}
        return plan_gather_matmul(
            gather_linear_kernel, problem, config, self.ref("weight"), self.buffer("result"), **given
        )
