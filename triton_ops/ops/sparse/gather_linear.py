"""`gather_linear`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import check_leading
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import rows, table
from triton_ops.core.plan import Plan, Scratch, Step
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, in_order, in_vectors, packed_rows
from triton_ops.ops.common.matmul import IndexedMatmul, autocast_dtype
from triton_ops.ops.sparse import reference
from triton_ops.ops.sparse.base import AtIndices, Linear
from triton_ops.ops.sparse.configs import Gather, Gathering, gathering
from triton_ops.ops.sparse.kernels.gather import gather_linear_kernel
from triton_ops.ops.sparse.plan import gather_matmul_steps
from triton_ops.ops.sparse.ragged_plan import slot_steps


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
    return call(GatherLinear, (input, weight, indices, bias, None), (autocast_dtype(input),))[0]


@register
class GatherLinear(Linear, IndexedMatmul, AtIndices):
    input: TensorSpec = rows()
    weight: TensorSpec = table()
    indices: TensorSpec = rows()
    bias: TensorSpec | None = table(default=None)
    autocast: torch.dtype | None = None
    offsets: TensorSpec | None = rows(default=None)  # only for the derivatives of `sparse_matmul`

    name = "gather_linear"
    schema = (
        "(Tensor input, Tensor weight, Tensor indices, Tensor? bias=None, ScalarType? autocast=None,"
        " Tensor? offsets=None) -> Tensor"
    )
    sums_slots = False

    def outputs(self) -> list[TensorSpec]:
        self.check_factors()
        rows, trailing = ("offsets", 0) if self.offsets else ("indices", 1)
        check_leading(self.name, rows, self.spec(rows), "input", self.input, trailing)
        return [contiguous(self.indices.shape, self.dtype)]

    def is_vacuous(self) -> bool:
        """With a width of 0, the bias is still there."""
        return 0 in (*self.indices.shape, *self.leading, self.weight.shape[0])

    def check_values(self, *operands: Any) -> None:
        if not self.offsets:  # the forward pass has checked those that are no padding
            super().check_values(*operands)

    def reference(self, input: Tensor, weight: Tensor, indices: Tensor, bias: Any, offsets: Any) -> Sequence[Tensor]:
        return (reference.gather_linear(input, weight, indices, bias, self.dtype, offsets).to(self.dtype),)

    def takes_config(self) -> bool:
        return not self.offsets and super().takes_config()

    def problem(self, gpu: Gpu) -> Gathering:
        if self.offsets:
            return gathering(self.name, self.weight, self.dtype, self.indices.shape[0], 1, gpu)
        return super().problem(gpu)

    def plan(self, problem: Gathering, config: Gather | None) -> Plan:
        src, config, scratch, steps = in_vectors(self.input), config or problem.choose_config(), Scratch(), list[Step]()
        given = {"input_ptr": self.buffer("input", src), **self.pointers("indices", "bias"), "slot_rows_ptr": None}
        given |= {"src": src, "chosen": in_order(self.indices), "biases": self.bias and in_order(self.bias)}
        if self.offsets:
            steps, filled = slot_steps(self, scratch)
            given |= {"indices_ptr": filled["sources_ptr"], "slot_rows_ptr": filled["keys_ptr"]}
            given["chosen"] = packed_rows(problem.height, 1)
        steps += gather_matmul_steps(
            gather_linear_kernel, problem, config, self.ref("weight"), self.buffer("result"), scratch, **given
        )
        return Plan(config, tuple(steps), scratch.nbytes)
