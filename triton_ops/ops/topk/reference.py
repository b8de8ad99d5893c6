"""Top-k as the first k of a stable sort."""

import torch

from triton_ops.core.tensors import as_bits


def topk(
    input: torch.Tensor,
    k: int,
    dim: int,
    largest: bool,
    sorted: bool,
    by: str = "value",
    lengths: torch.Tensor | None = None,
    starts: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same result on every device, for arguments that have been checked."""
    if input.ndim == 0:
        values, indices = topk(input[None], 1, 0, largest, sorted, by, lengths, starts)
        return values[0].clone(), indices[0].clone()
    order, n = ranking(input, by).sort(dim=dim, descending=largest, stable=True).indices, input.shape[dim]
    has_windows = lengths is not None or starts is not None
    if has_windows:
        is_outside = outside(order, dim, lengths, starts)
        order = order.masked_fill(is_outside, n).gather(dim, is_outside.sort(dim=dim, stable=True).indices)
        order = _extended(order, dim, max(k - n, 0), n)
        input = _extended(input, dim, 1, unfilled_value(input.dtype, largest, by))
    indices = order.narrow(dim, 0, k)
    if not sorted:
        indices = indices.sort(dim=dim).values
    indices = indices.clone(memory_format=torch.contiguous_format)
    values = as_bits(input).gather(dim, indices).view(input.dtype)
    return values, indices.masked_fill_(indices == n, -1) if has_windows else indices


def outside(columns: torch.Tensor, dim: int, lengths: torch.Tensor | None, starts: torch.Tensor | None) -> torch.Tensor:
    """Whether they lie outside their rows' windows, of which there must be `lengths`, `starts` or both."""
    leading = columns.movedim(dim, 0).shape[1:]
    lengths, starts = (x if x is None else x.expand(leading).unsqueeze(dim) for x in (lengths, starts))
    if lengths is None:
        return columns < (0 if starts is None else starts)
    if starts is None:
        return columns >= lengths
    return (columns < starts) | (columns - lengths.long().clamp(min=0) >= starts)


def _extended(tensor: torch.Tensor, dim: int, count: int, value: float) -> torch.Tensor:
    shape = [count if axis == dim % tensor.ndim else size for axis, size in enumerate(tensor.shape)]
    return torch.cat([as_bits(tensor), as_bits(tensor.new_full(shape, value))], dim).view(tensor.dtype)


def ranking(input: torch.Tensor, by: str) -> torch.Tensor:
    """What sorts and compares as `input` ranks."""
    if input.is_floating_point():
        ranked = input.abs() if by == "abs" else input
        # CUDA's sort goes by the bits, so it must see one kind of NaN and one kind of zero.
        return ranked.masked_fill(input.isnan(), torch.nan).masked_fill_(input == 0, 0)
    # One below the magnitude, which for the lowest integer would overflow.
    return torch.where(input < 0, ~input, input - 1) if by == "abs" and input.is_signed() else input


def unfilled_value(dtype: torch.dtype, largest: bool, by: str) -> float:
    """What stands in the positions that a short row cannot fill: the worst value that is not NaN."""
    if by == "abs" and largest:
        return 0
    if dtype.is_floating_point:
        return -torch.inf if largest else torch.inf
    limits = torch.iinfo(dtype)
    return limits.min if largest or (by == "abs" and dtype.is_signed) else limits.max


def reaches(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a >= b) | a.isnan()
