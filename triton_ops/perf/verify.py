"""Compares results with the reference, by their bits."""

from collections.abc import Sequence

import torch

from triton_ops import reference

_SORTED_AT_ONCE = 2**26  # the reference's sort needs about 40 bytes an element


def is_exact(
    result: Sequence[torch.Tensor], input: torch.Tensor, k: int, dim: int, largest: bool, sorted: bool
) -> bool:
    """Whether `result` is the reference's (values, indices) for these arguments."""
    batch_axes = [axis for axis in range(input.ndim) if axis != dim % input.ndim and input.shape[axis] > 1]
    if input.numel() > _SORTED_AT_ONCE and batch_axes:
        halves = zip(*(tensor.chunk(2, batch_axes[0]) for tensor in (input, *result)), strict=True)
        return all(is_exact(half, part, k, dim, largest, sorted) for part, *half in halves)
    values, indices = reference.topk(input, k, dim, largest, sorted)
    return torch.equal(result[1], indices) and torch.equal(reference.as_bits(result[0]), reference.as_bits(values))


def is_within_ulps(result: torch.Tensor, expected: torch.Tensor, ulps: int) -> bool:
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return False
    distance = (reference.as_bits(result).long() - reference.as_bits(expected)).abs_()
    return bool(((distance >= 0) & (distance <= ulps) | (result.isnan() & expected.isnan())).all())
