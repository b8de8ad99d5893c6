"""`moe_dispatch`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core.checks import check_has_rows, check_index_range, check_leading
from triton_ops.core.compat import require
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Named, rows
from triton_ops.core.plan import Plan, Scratch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, in_vectors
from triton_ops.ops.common.matmul import MATMUL_DTYPES
from triton_ops.ops.common.matrices import result_matrix
from triton_ops.ops.moe import reference
from triton_ops.ops.moe.configs import MOST_EXPERTS, Copy, Copying, check_slots
from triton_ops.ops.moe.moe_combine import moe_combine
from triton_ops.ops.moe.plan import clearing_step, dispatch_step, ordering_steps
from triton_ops.ops.moe.space import COPIES
from triton_ops.tuning.tunable import Tunable


class Dispatch(NamedTuple):
    """What `moe_dispatch` returns.

    Attributes:
        tokens: A row for each entry of `experts`, ordered by expert and then by position. Rows past the last offset
            are zero.
        offsets: int32, of shape (num_experts,): the end of each expert's rows, as `F.grouped_mm` takes it.
        slots: int64, with the shape of `experts`: each entry's row in `tokens`, or -1 for padding. On a GPU, an id
            above `num_experts` gets `len(tokens)`, for which `moe_combine` gives NaN.
    """

    tokens: Tensor
    offsets: Tensor
    slots: Tensor


def moe_dispatch(input: Tensor, experts: Tensor, num_experts: int) -> Dispatch:
    """Copies each token to each of its experts, so that an expert's rows lie together.

    No token is dropped, and the host does not wait for the GPU. `moe_combine` is the way back.

    Args:
        input: Floats of shape (..., d), in float16, bfloat16 or float32.
        experts: Integers of shape (..., k). They may repeat. A negative one, or `num_experts` itself, is padding and
            gets no row. A larger one is an `IndexError` on the CPU, and gets a slot past the end on a GPU.
        num_experts: From 1 to 2**20.
    """
    return Dispatch(*call(MoeDispatch, (input, experts), (num_experts,)))


@register
class MoeDispatch(Tunable):
    input: TensorSpec = rows()
    experts: TensorSpec = rows()
    num_experts: int

    name = "moe_dispatch"
    schema = "(Tensor input, Tensor experts, SymInt num_experts) -> (Tensor tokens, Tensor offsets, Tensor slots)"
    space, result_names, mixes_rows = COPIES, Dispatch._fields, True

    @property
    def k(self) -> int:
        return self.experts.shape[-1]

    def outputs(self) -> list[TensorSpec]:
        check_has_rows(self.name, "input", self.input, MATMUL_DTYPES)
        check_leading(self.name, "experts", self.experts, "input", self.input, trailing=1)
        for holds in (self.num_experts >= 1, self.num_experts <= MOST_EXPERTS):
            require(holds, lambda: f"{self.name}: num_experts must be from 1 to 2**20, not {self.num_experts}")
        tokens = contiguous((math.prod(self.experts.shape), self.input.shape[-1]), self.input.dtype)
        return [tokens, contiguous((self.num_experts,), torch.int32), contiguous(self.experts.shape, torch.int64)]

    def is_vacuous(self) -> bool:
        return 0 in self.experts.shape

    def takes_config(self) -> bool:
        return self.input.shape[-1] > 0

    def check_values(self, *operands: Any) -> None:
        experts = self.by_name(operands).experts
        check_index_range(self.name, "experts", experts, self.num_experts + 1, f"num_experts is {self.num_experts}")

    def reference(self, input: Tensor, experts: Tensor) -> Sequence[Tensor]:
        offsets, slots, order = reference.ordering(experts, self.num_experts)
        return reference.dispatched(input, order // self.k, offsets), offsets, slots

    def problem(self, gpu: Gpu) -> Copying:
        check_slots(self.name, "experts", math.prod(self.experts.shape))
        return Copying(self.input.dtype, in_vectors(self.input), self.k, gpu.multiprocessors)

    def plan(self, problem: Copying, config: Copy | None) -> Plan:
        scratch, tokens, config = Scratch(), result_matrix(self, "tokens"), config or problem.tile()
        steps = ordering_steps(self.ref("experts"), self.num_experts, scratch, **self.pointers("offsets", "slots"))
        if self.takes_config():
            input, _ = self.ref("input", wide=True)
            steps.append(clearing_step(self.buffer("offsets"), self.num_experts, tokens, problem.multiprocessors))
            steps.append(dispatch_step(problem, config, input, self.buffer("slots"), tokens))
        return Plan(config, tuple(steps), scratch.nbytes)

    def saved(self) -> Sequence[str | None]:
        return "slots", "experts"

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        return (None if grads.tokens is None else moe_combine(grads.tokens, saved.slots),)

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor]:
        return (moe_dispatch(tangents.input, saved.experts, self.num_experts).tokens,)
