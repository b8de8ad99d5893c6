"""The matmuls with chosen rows in plain torch. Each rounds its factors to `dtype`, and gives unrounded sums."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

_GATHERED_AT_ONCE = 2**21


def _slices(indices: Tensor, n: int, width: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """A few slots of every row at a time: their indices, with 0 for padding, and which are real."""
    step = max(_GATHERED_AT_ONCE // max(math.prod(indices.shape[:-1]) * width, 1), 1)
    for start in range(0, indices.shape[-1], step):
        part = indices[..., start : start + step].long()
        is_real = (part >= 0) & (part < n)
        yield slice(start, start + step), part * is_real, is_real


def _factors(tensor: Tensor, dtype: torch.dtype, is_real: Tensor) -> Tensor:
    return tensor.to(dtype).float().where(is_real, 0)


def sparse_matmul(values: Tensor, indices: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    total = values.new_zeros(*values.shape[:-1], table.shape[1], dtype=torch.float32)
    for slots, part, is_real in _slices(indices, *table.shape):
        rows = _factors(table[part], dtype, is_real[..., None])
        total = total + (_factors(values[..., slots], dtype, is_real)[..., None] * rows).sum(-2)
    return total.masked_fill((indices.long() >= len(table)).any(-1, keepdim=True), torch.nan).contiguous()


def gather_linear(input: Tensor, weight: Tensor, indices: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    parts, input = [], input.to(dtype).float()[..., None, :]
    for _, part, is_real in _slices(indices, *weight.shape):
        scores = (input * _factors(weight[part], dtype, is_real[..., None])).sum(-1)
        parts.append((scores if bias is None else scores + bias[part].to(dtype).float()).where(is_real, 0))
    return torch.cat(parts, -1).masked_fill(indices.long() >= len(weight), torch.nan).contiguous()


def table_gradient(values: Tensor, indices: Tensor, input: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    """It adds one term after another, so in float32 it would lose digits on a row that is chosen often."""
    total, input = input.new_zeros(n, input.shape[-1], dtype=torch.float64), input.to(dtype).double()[..., None, :]
    for slots, part, is_real in _slices(indices, n, input.shape[-1]):
        terms = (_factors(values[..., slots], dtype, is_real)[..., None] * input).where(is_real[..., None], 0)
        total.index_add_(0, part.flatten(), terms.flatten(0, -2))
    return total
