"""Top-k as the first k of a stable sort."""

import torch


def topk(input: torch.Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The same result on every device, for arguments that have been checked."""
    if input.ndim == 0:
        return input.clone(), input.new_zeros((), dtype=torch.int64)
    ranked = input
    if input.is_floating_point():
        # CUDA's sort goes by the bits, so it must see one kind of NaN and one kind of zero.
        ranked = input.masked_fill(input.isnan(), torch.nan).masked_fill_(input == 0, 0)
    indices = ranked.sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
    if not sorted:
        indices = indices.sort(dim=dim).values
    indices = indices.clone(memory_format=torch.contiguous_format)
    return as_bits(input).gather(dim, indices).view(input.dtype), indices


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers, on which no operation can alter a NaN or confuse the two zeros."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])
