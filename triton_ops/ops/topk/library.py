"""`torch.ops.triton_ops.topk`, for compilers and tracers, and the derivatives."""

from typing import Any

import torch

from triton_ops.ops.batching import batch_first
from triton_ops.ops.dispatch import make_entries
from triton_ops.ops.memory import check_memory
from triton_ops.ops.topk.checks import check_lengths, result_shape
from triton_ops.ops.topk.eager import Pair, empty_result, topk_eager

_NAME = "triton_ops::topk"

torch.library.define(
    _NAME,
    "(Tensor input, SymInt k, int dim, bool largest, bool sorted, str by='value', Tensor? lengths=None)"
    " -> (Tensor values, Tensor indices)",
    # The kernels take any strides, so a compiler has no reason to copy the input first.
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
)
topk_op = torch.ops.triton_ops.topk.default


@torch.library.impl(_NAME, "default")
def _run(
    input: torch.Tensor, k: int, dim: int, largest: bool, sorted: bool, by: str = "value", lengths: Any = None
) -> Pair:
    check_memory("topk", ("input", "lengths"), (input, lengths))
    return topk_eager(input, k, dim, largest, sorted, by, lengths)


@torch.library.register_fake(_NAME)
def _fake(
    input: torch.Tensor, k: int, dim: int, largest: bool, sorted: bool, by: str = "value", lengths: Any = None
) -> Pair:
    size = result_shape(input.shape, input.dtype, k, dim)
    if lengths is not None:
        check_lengths(lengths.shape, lengths.dtype, input.shape, dim)
    return empty_result(input, size)


@torch.library.register_vmap(_NAME)
def _vmap(
    info: Any,
    in_dims: Any,
    input: torch.Tensor,
    k: int,
    dim: int,
    largest: bool,
    sorted: bool,
    by: str = "value",
    lengths: Any = None,
) -> Any:
    batch = batch_first(input, in_dims[0], info.batch_size)
    result_shape(batch.shape[1:], batch.dtype, k, dim)
    if lengths is not None:
        lengths = batch_first(lengths, in_dims[6], info.batch_size)
        check_lengths(lengths.shape[1:], lengths.dtype, batch.shape[1:], dim)
        lengths = lengths[(slice(None), *[None] * (batch.ndim - 1 - lengths.ndim))]
    if batch.ndim == 1:
        return tuple(each[:, 0] for each in topk_op(batch[:, None], 1, 1, largest, sorted, by, lengths)), (0, 0)
    return topk_op(batch, k, dim + (dim >= 0), largest, sorted, by, lengths), (0, 0)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Pair) -> None:
    ctx.input_shape, ctx.dim, ctx.has_lengths = inputs[0].shape, inputs[2], inputs[6] is not None
    ctx.save_for_backward(output[1])
    ctx.save_for_forward(output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: torch.Tensor | None, _: object) -> tuple[torch.Tensor | None, ...]:
    """Made of differentiable ops, which gives the higher derivatives."""
    if grad is not None:
        zeros, (indices,) = grad.new_zeros(ctx.input_shape), ctx.saved_tensors
        if ctx.has_lengths:
            grad, indices = grad.masked_fill(indices < 0, 0), _off_the_winners(indices, ctx.dim)
        # In place saves a copy of the whole gradient, but vmap cannot batch it.
        scatter = zeros.scatter if torch._C._are_functorch_transforms_active() else zeros.scatter_
        grad = scatter(ctx.dim, indices, grad)
    return grad, *[None] * 6


def _off_the_winners(indices: torch.Tensor, dim: int) -> torch.Tensor:
    """A row that cannot fill its places gave all its elements, so the column of an unfilled place's number is free."""
    return torch.where(indices < 0, torch.ones_like(indices).cumsum(dim) - 1, indices)


def _jvp(ctx: Any, tangent: torch.Tensor, *_: object) -> tuple[torch.Tensor, None]:
    (indices,) = ctx.saved_tensors
    if ctx.has_lengths:
        return tangent.gather(ctx.dim, indices.clamp(min=0)).masked_fill(indices < 0, 0), None
    return tangent.gather(ctx.dim, indices), None


entries = make_entries(topk_op, topk_eager, _remember, _backward, _jvp)
