"""The matmuls with chosen rows in plain torch. Each rounds its factors to `dtype`, and gives unrounded sums.

With `offsets`, each slot counts as a row of its own.
"""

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


def row_of_each_slot(offsets: Tensor, slots: int) -> Tensor:
    """A slot that follows the last run gets the number of rows."""
    return torch.searchsorted(offsets.flatten().long(), torch.arange(slots, device=offsets.device), right=True)


def _ragged(indices: Tensor, offsets: Tensor, width: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """A few ragged slots at a time: their indices as a column, with padding after the last run, and their rows."""
    rows = row_of_each_slot(offsets, len(indices))
    indices, step = indices.long().where(rows < offsets.numel(), -1), max(_GATHERED_AT_ONCE // max(width, 1), 1)
    for slots in (slice(start, start + step) for start in range(0, len(indices), step)):
        yield slots, indices[slots, None], rows[slots].clamp(max=offsets.numel() - 1)


def _as_matrix(input: Tensor) -> Tensor:
    return input.reshape(math.prod(input.shape[:-1]), input.shape[-1])


def sparse_matmul(
    values: Tensor, indices: Tensor, table: Tensor, dtype: torch.dtype, offsets: Tensor | None = None
) -> Tensor:
    if offsets is not None:
        total = table.new_zeros(offsets.numel(), table.shape[1], dtype=torch.float64)
        for slots, part, rows in _ragged(indices, offsets, table.shape[1]):
            total.index_add_(0, rows, sparse_matmul(values[slots, None], part, table, dtype).double())
        return total.reshape(*offsets.shape, table.shape[1]).clone()
    total = values.new_zeros(*values.shape[:-1], table.shape[1], dtype=torch.float32)
    for slots, part, is_real in _slices(indices, *table.shape):
        rows = _factors(table[part], dtype, is_real[..., None])
        total = total + (_factors(values[..., slots], dtype, is_real)[..., None] * rows).sum(-2)
    return total.masked_fill((indices.long() >= len(table)).any(-1, keepdim=True), torch.nan).contiguous()


def gather_linear(
    input: Tensor,
    weight: Tensor,
    indices: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    offsets: Tensor | None = None,
) -> Tensor:
    if offsets is not None:
        matrix, ragged = _as_matrix(input), _ragged(indices, offsets, input.shape[-1])
        return torch.cat([gather_linear(matrix[rows], weight, part, bias, dtype)[:, 0] for _, part, rows in ragged])
    parts, input = [], input.to(dtype).float()[..., None, :]
    for _, part, is_real in _slices(indices, *weight.shape):
        scores = (input * _factors(weight[part], dtype, is_real[..., None])).sum(-1)
        parts.append((scores if bias is None else scores + bias[part].to(dtype).float()).where(is_real, 0))
    return torch.cat(parts, -1).masked_fill(indices.long() >= len(weight), torch.nan).contiguous()


def table_gradient(
    values: Tensor, indices: Tensor, input: Tensor, n: int, dtype: torch.dtype, offsets: Tensor | None = None
) -> Tensor:
    """It adds one term after another, so in float32 it would lose digits on a row that is chosen often."""
    total = input.new_zeros(n, input.shape[-1], dtype=torch.float64)
    if offsets is None:
        return _add_terms(total, values, indices, input, dtype)
    for slots, part, rows in _ragged(indices, offsets, input.shape[-1]):
        _add_terms(total, values[slots, None], part, _as_matrix(input)[rows], dtype)
    return total


def _add_terms(total: Tensor, values: Tensor, indices: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
    input = input.to(dtype).double()[..., None, :]
    for slots, part, is_real in _slices(indices, *total.shape):
        terms = (_factors(values[..., slots], dtype, is_real)[..., None] * input).where(is_real[..., None], 0)
        total.index_add_(0, part.flatten(), terms.flatten(0, -2))
    return total
