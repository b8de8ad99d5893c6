"""Compares results with the reference, by their bits."""

from collections.abc import Sequence

import torch

from triton_ops import reference

_SORTED_AT_ONCE = 2**26  # the reference's sort needs about 40 bytes an element


def expected_topk(input: torch.Tensor, k: int, dim: int, largest: bool, sorted: bool) -> Sequence[torch.Tensor]:
    """The reference's (values, indices), worked out a few rows at a time."""
    batch_axes = [axis for axis in range(input.ndim) if axis != dim % input.ndim and input.shape[axis] > 1]
    if input.numel() <= _SORTED_AT_ONCE or not batch_axes:
        return reference.topk(input, k, dim, largest, sorted)
    halves = [expected_topk(half, k, dim, largest, sorted) for half in input.chunk(2, batch_axes[0])]
    return [torch.cat(parts, batch_axes[0]) for parts in zip(*halves, strict=True)]


def is_exact(
    result: Sequence[torch.Tensor], input: torch.Tensor, k: int, dim: int, largest: bool, sorted: bool
) -> bool:
    """Whether `result` is the reference's (values, indices) for these arguments."""
    values, indices = expected_topk(input, k, dim, largest, sorted)
    return torch.equal(result[1], indices) and torch.equal(reference.as_bits(result[0]), reference.as_bits(values))


def is_within_ulps(result: torch.Tensor, expected: torch.Tensor, ulps: int) -> bool:
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return False
    distance = (reference.as_bits(result).long() - reference.as_bits(expected)).abs_()
    return bool(((distance >= 0) & (distance <= ulps) | (result.isnan() & expected.isnan())).all())
