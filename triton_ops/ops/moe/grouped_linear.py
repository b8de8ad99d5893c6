"""What the ops with grouped matmuls share, and the two plain ones: a linear layer for each expert, and its gradient.

Those have no public function, but can be tuned and timed as the others.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import has_shape
from triton_ops.core.compat import is_known
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Named, Run, only_if, rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.common.matmul import Matmul, allows_tf32, autocast_dtype, following_tf32
from triton_ops.ops.common.matrices import result_matrix
from triton_ops.ops.moe import reference
from triton_ops.ops.moe.configs import MOST_EXPERTS, Grouped, Grouping, check_slots
from triton_ops.ops.moe.kernels.tile_access import TMA_EXTENT
from triton_ops.ops.moe.plan import Factor, GroupedSteps, clearing_step
from triton_ops.ops.moe.space import GROUPS


class GroupedMatmul(Matmul):
    """Its table is a stack of matrices, with one for each expert."""

    space = GROUPS
    plain_way = "moe_dispatch, torch's own matmuls and moe_combine"

    def grouping(self, gpu: Gpu, slots: int, k_dim: int, width: int, reads_tokens: bool) -> Grouping:
        experts = self.table_spec.shape[0]
        if experts > MOST_EXPERTS:
            raise RuntimeError(f"{self.name}: {self.table_name} has {experts} experts, and the limit is 2**20")
        check_slots(self.name, "experts" if "experts" in self.operand_names else "input", slots)
        if experts * max(k_dim, width) >= TMA_EXTENT.value:
            raise RuntimeError(
                f"{self.name}: {self.table_name} is too large: the experts times a matrix's side must be below 2**30"
            )
        in_tf32 = self.dtype == torch.float32 and allows_tf32()
        return Grouping(self.name, self.dtype, slots, experts, k_dim, width, reads_tokens, in_tf32, gpu)

    def bind(self) -> Run:
        return following_tf32(super().bind, self.dtype)


def grouped_linear(input: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on each run of a `Dispatch`, with `weight[expert]` and `bias[expert]`. Padding gives zeros."""
    return call(GroupedLinear, (input, weight, offsets, bias), (True, autocast_dtype(input)))[0]


def stack_gradient(of: Matmul, stack: TensorSpec, grad: Tensor, input: Tensor, *ordering: Tensor) -> Tensor:
    """The ordering is the offsets, and if `input` holds tokens, the slots and the sources."""
    operands = (grad, input, *ordering, None, None)[:5]
    return call(GroupedGradient, operands, (stack.dtype, of.autocast))[0]


def bias_gradient(of: Matmul, bias: TensorSpec, grad: Tensor, offsets: Tensor) -> Tensor:
    return stack_gradient(of, bias, grad, grad.new_ones(()).expand(grad.shape[0], 1), offsets)[..., 0]


@register
class GroupedLinear(GroupedMatmul):
    """Unless it `clears` them, the rows past the last offset are left as they were allocated."""

    input: TensorSpec = rows()
    weight: TensorSpec = table()
    offsets: TensorSpec = table()
    bias: TensorSpec | None = table(default=None)
    clears: bool = True
    autocast: torch.dtype | None = None

    name = "grouped_linear"
    schema = (
        "(Tensor input, Tensor weight, Tensor offsets, Tensor? bias=None, bool clears=True,"
        " ScalarType? autocast=None) -> Tensor"
    )
    table_name, mixes_rows, differentiable = "weight", True, ("input", "weight", "bias")

    def outputs(self) -> list[TensorSpec]:
        self.check_dtypes(["weight", "bias"])
        wanted = {"input": (self.input.shape[0], self.weight.shape[-1]), "offsets": self.weight.shape[:1]}
        for name, shape in (wanted | {"bias": self.weight.shape[:-1]}).items():
            given = getattr(self, name)
            if given and not has_shape(given, shape):
                needs = f"weight {list(self.weight.shape)} needs {list(shape)}"
                raise RuntimeError(f"{self.name}: {name} has shape {list(given.shape)}, but {needs}")
        if self.bias and is_known(self.input.shape[1] == 0):
            raise RuntimeError(f"{self.name}: with a bias, input must have a width of at least 1")
        return [contiguous((self.input.shape[0], self.weight.shape[1]), self.dtype)]

    def reference(self, input: Tensor, weight: Tensor, offsets: Tensor, bias: Any) -> Sequence[Tensor]:
        return (reference.linear(input, weight, offsets, self.dtype, bias).to(self.dtype),)

    def problem(self, gpu: Gpu) -> Grouping:
        return self.grouping(gpu, self.input.shape[0], self.input.shape[1], self.weight.shape[1], False)

    def plan(self, problem: Grouping, config: Grouped | None) -> Plan:
        config, steps, result = (
            config or problem.choose_config(),
            GroupedSteps(self, problem),
            result_matrix(self, "result"),
        )
        input, weight = steps.matrix(steps.operand("input")), steps.stack(steps.operand("weight"))
        offsets = steps.packed("offsets")
        row_tiles = steps.row_tiles(offsets, config.rows)
        if self.clears:
            steps.steps.append(clearing_step(offsets, problem.experts, result, problem.gpu.multiprocessors))
        steps.linear(input, weight, steps.operand("bias"), row_tiles, result, config)
        return steps.plan(config)

    def saved(self) -> Sequence[str | None]:
        return only_if(self.weight.requires_grad, "input"), only_if(self.input.requires_grad, "weight"), "offsets"

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        input, weight, offsets, grad = saved.input, saved.weight, saved.offsets, grads.result
        of_input = of_weight = of_bias = None
        if self.input.requires_grad:
            (of_input,) = call(GroupedLinear, (grad, weight.mT, offsets, None), (True, self.autocast))
        if self.weight.requires_grad and self.is_transposed:  # laid out as the weight is, or autograd would copy it
            of_weight = stack_gradient(self, self.weight, input, grad, offsets).mT
        elif self.weight.requires_grad:
            of_weight = stack_gradient(self, self.weight, grad, input, offsets)
        if self.bias and self.bias.requires_grad:
            of_bias = bias_gradient(self, self.bias, grad, offsets)
        return self.by_operand(input=of_input, weight=of_weight, bias=of_bias)

    @property
    def is_transposed(self) -> bool:
        return self.weight.strides[1] < self.weight.strides[2]


@register
class GroupedGradient(GroupedMatmul):
    """For each expert, `grad.T @ input` over its run. With `slots` and `sources`, `input` has the tokens themselves."""

    grad: TensorSpec = rows()
    input: TensorSpec = table()
    offsets: TensorSpec = table()
    slots: TensorSpec | None = table()
    sources: TensorSpec | None = table()
    table_dtype: torch.dtype
    autocast: torch.dtype | None = None

    name = "grouped_gradient"
    schema = (
        "(Tensor grad, Tensor input, Tensor offsets, Tensor? slots, Tensor? sources, ScalarType table_dtype,"
        " ScalarType? autocast=None) -> Tensor"
    )
    table_name, differentiable, mixes_rows = "the weight", ("grad", "input"), True

    @functools.cached_property
    def table_spec(self) -> TensorSpec:
        return contiguous((self.offsets.shape[0], self.grad.shape[1], self.input.shape[-1]), self.table_dtype)

    def outputs(self) -> list[TensorSpec]:
        return [self.table_spec]

    def reference(self, grad: Tensor, input: Tensor, offsets: Tensor, slots: Any, sources: Any) -> Sequence[Tensor]:
        input = input if sources is None else reference.dispatched(input, sources, offsets)
        return (reference.weight_gradient(grad, input, offsets, self.dtype).to(self.table_dtype),)

    def problem(self, gpu: Gpu) -> Grouping:
        return self.grouping(gpu, self.grad.shape[0], self.grad.shape[1], self.input.shape[-1], bool(self.slots))

    def plan(self, problem: Grouping, config: Grouped | None) -> Plan:
        config, steps = config or problem.choose_config(), GroupedSteps(self, problem)
        left, offsets = Factor(steps.matrix(steps.operand("grad"))), steps.packed("offsets")
        if self.slots and self.sources:
            slots, sources = steps.packed("slots"), steps.packed("sources")
            right = steps.tokens(steps.operand("input"), slots, sources, config.copies)
        else:
            right = Factor(steps.matrix(steps.operand("input")))
        steps.weight_gradient(left, right, offsets, result_matrix(self, "result"), config)
        return steps.plan(config)
