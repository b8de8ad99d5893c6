"""The experts' ops in plain torch. The products round their factors to `dtype`, and give unrounded sums."""

import functools
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_ops.ops.sparse_products.reference import sparse_matmul

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
_BACKWARDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "relu": functools.partial(torch.ops.aten.threshold_backward, threshold=0),
}


def ordering(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets, the slots, and the entry of `experts` behind each row."""
    flat = experts.flatten().long()
    is_real = (flat >= 0) & (flat < count)
    keys, order = flat.where(is_real, count).sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(1, count + 1, device=flat.device), out_int32=True)
    slots = order.argsort().where(is_real, -1).masked_fill(flat > count, len(flat))
    return offsets, slots.view(experts.shape).clone(), order


def scales_gated_rows(dtype: torch.dtype) -> bool:
    """Whether the router's weights apply before the down projection. float16 has too little range for that."""
    return dtype != torch.float16


def dispatched(input: Tensor, sources: Tensor, offsets: Tensor) -> Tensor:
    is_real = torch.arange(len(sources), device=input.device) < offsets[-1]
    return input.reshape(input.shape[:-1].numel(), input.shape[-1])[sources].where(is_real[:, None], 0)


def combine(outputs: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    weights = outputs.new_ones(slots.shape) if weights is None else weights
    return sparse_matmul(weights, slots, outputs, torch.float32).to(outputs.dtype)


def _runs(tensor: Tensor, offsets: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Each expert's, and then the padding."""
    ends = [0, *offsets.tolist(), len(tensor)]
    return (each.to(dtype).float() for each in tensor.split([end - start for start, end in pairwise(ends)]))


def linear(input: Tensor, weight: Tensor, offsets: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    *runs, padding = _runs(input, offsets, dtype)
    with torch.autocast(input.device.type, enabled=False):
        parts = [x @ matrix.to(dtype).float().T for x, matrix in zip(runs, weight, strict=True)]
    if bias is not None:
        parts = [x + row for x, row in zip(parts, bias.to(dtype).float(), strict=True)]
    return torch.cat([*parts, padding.new_zeros(len(padding), weight.shape[1])])


def weight_gradient(left: Tensor, right: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    *pairs, _ = zip(_runs(left, offsets, dtype), _runs(right, offsets, dtype), strict=True)
    with torch.autocast(left.device.type, enabled=False):
        return torch.stack([a.T @ b for a, b in pairs])


def block(*operands: Any, activation: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """All the results of `MoeExperts`."""
    input, experts, weights, gate_up, down = operands
    offsets, slots, order = ordering(experts, len(down))
    sources, scales = (order // experts.shape[-1]).int(), weights.flatten()[order].float()
    hidden = linear(dispatched(input.float(), sources, offsets), gate_up, offsets, dtype).to(dtype)
    gate, up = hidden.float().chunk(2, -1)
    gated, is_scaled = ACTIVATIONS[activation](gate) * up, scales_gated_rows(dtype)
    outputs = linear(gated * scales[:, None] if is_scaled else gated, down, offsets, dtype).to(dtype)
    return combine(outputs, slots, None if is_scaled else weights), hidden, offsets, slots, sources, scales


def gate_backward(of_gated: Tensor, hidden: Tensor, scales: Tensor, activation: str) -> tuple[Tensor, Tensor, Tensor]:
    """The gated rows without their scales, and the gradients of the hidden rows and of the scales."""
    (gate, up), scaled = hidden.chunk(2, -1), of_gated * scales[:, None]
    value = ACTIVATIONS[activation](gate)
    of_hidden = torch.cat([_BACKWARDS[activation](scaled * up, gate), scaled * value], -1)
    return value * up, of_hidden, (of_gated * value * up).sum(-1)


def block_backward(*operands: Any, activation: str, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the hidden rows, of the router's weights and of the down projection."""
    grad, down, hidden, offsets, slots, sources, scales = operands
    grad = dispatched(grad, sources, offsets)
    gated, of_hidden, of_scales = gate_backward(
        linear(grad, down.mT, offsets, dtype), hidden.float(), scales, activation
    )
    column = scales[:, None]
    left, right = (grad, gated * column) if scales_gated_rows(dtype) else (grad.to(dtype) * column, gated)
    of_weights = functional.pad(of_scales, (0, 1), value=torch.nan)[slots].where(slots >= 0, 0)
    return of_hidden, of_weights, weight_gradient(left, right, offsets, dtype)
