"""`torch.ops.triton_ops.topk`, for compilers and tracers, and the derivatives."""

from typing import Any

import torch

from triton_ops.ops.dispatch import make_entries
from triton_ops.ops.topk.checks import result_shape
from triton_ops.ops.topk.eager import Pair, empty_result, topk_eager

_NAME = "triton_ops::topk"

torch.library.define(
    _NAME,
    "(Tensor input, SymInt k, int dim, bool largest, bool sorted) -> (Tensor values, Tensor indices)",
    # The kernels take any strides, so a compiler has no reason to copy the input first.
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
)
torch.library.impl(_NAME, "default", topk_eager)
topk_op = torch.ops.triton_ops.topk.default


@torch.library.register_fake(_NAME)
def _fake(input: torch.Tensor, k: int, dim: int, largest: bool, sorted: bool) -> Pair:
    return empty_result(input, result_shape(input.shape, input.dtype, k, dim))


@torch.library.register_vmap(_NAME)
def _vmap(info: Any, in_dims: Any, input: torch.Tensor, k: int, dim: int, largest: bool, sorted: bool) -> Any:
    batch = input.movedim(in_dims[0], 0)
    result_shape(batch.shape[1:], batch.dtype, k, dim)
    if batch.ndim == 1:
        return (batch.clone(), torch.zeros_like(batch, dtype=torch.int64)), (0, 0)
    return topk_op(batch, k, dim + (dim >= 0), largest, sorted), (0, 0)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Pair) -> None:
    ctx.input_shape, ctx.dim = inputs[0].shape, inputs[2]
    ctx.save_for_backward(output[1])
    ctx.save_for_forward(output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: torch.Tensor | None, _: object) -> tuple[torch.Tensor | None, ...]:
    """Made of differentiable ops, which gives the higher derivatives."""
    if grad is not None:
        zeros, (indices,) = grad.new_zeros(ctx.input_shape), ctx.saved_tensors
        # In place saves a copy of the whole gradient, but vmap cannot batch it.
        scatter = zeros.scatter if torch._C._are_functorch_transforms_active() else zeros.scatter_
        grad = scatter(ctx.dim, indices, grad)
    return grad, None, None, None, None


def _jvp(ctx: Any, tangent: torch.Tensor, *_: object) -> tuple[torch.Tensor, None]:
    return tangent.gather(ctx.dim, *ctx.saved_tensors), None


entries = make_entries(topk_op, topk_eager, _remember, _backward, _jvp)
