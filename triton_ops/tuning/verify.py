"""Compares results with the reference."""

from collections.abc import Callable, Sequence

import torch

from triton_ops.core.tensors import as_bits

_SORTED_AT_ONCE = 2**26  # the reference's sort needs about 40 bytes an element


def in_parts(
    function: Callable[..., Sequence[torch.Tensor]], tensors: Sequence[torch.Tensor], dim: int = -1
) -> Sequence[torch.Tensor]:
    """The results of a function of rows along `dim`, worked out a few rows at a time."""
    first = tensors[0]
    batch_axes = [axis for axis in range(first.ndim) if axis != dim % first.ndim and first.shape[axis] > 1]
    if first.numel() <= _SORTED_AT_ONCE or not batch_axes:
        return function(*tensors)
    halves = zip(*(each.chunk(2, batch_axes[0]) for each in tensors), strict=True)
    results = [in_parts(function, half, dim) for half in halves]
    return [torch.cat(parts, batch_axes[0]) for parts in zip(*results, strict=True)]


def has_same_bits(result: torch.Tensor, expected: torch.Tensor) -> bool:
    return result.dtype == expected.dtype and torch.equal(as_bits(result), as_bits(expected))


def has_same_values(result: torch.Tensor, expected: torch.Tensor) -> bool:
    """Suits gradients, where the sign of a zero or of a NaN depends on the order of autograd's steps."""
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return False
    return bool(((result == expected) | (result.isnan() & expected.isnan())).all())


def is_close(result: torch.Tensor, expected: torch.Tensor) -> bool:
    """Suits a softmax's results, which may differ by float32's rounding in another order, and by the dtype's own."""
    if not expected.is_floating_point() or (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return has_same_bits(result, expected)
    relative, absolute = (1e-5, 2e-6) if result.element_size() > 2 else (torch.finfo(result.dtype).eps, 2e-7)
    return torch.allclose(result, expected, relative, absolute, equal_nan=True)


def is_within_ulps(result: torch.Tensor, expected: torch.Tensor, ulps: int) -> bool:
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return False
    distance = (as_bits(result).long() - as_bits(expected)).abs_()
    return bool(((distance >= 0) & (distance <= ulps) | (result.isnan() & expected.isnan())).all())


def is_close_in_norm(result: torch.Tensor, expected: torch.Tensor, rounding: torch.dtype) -> bool:
    """Suits sums that cancel, whose terms may each have been rounded either way."""
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return False
    error, size = (torch.linalg.vector_norm(x, dtype=torch.float32) for x in (result - expected, expected))
    return bool(error <= max(torch.finfo(rounding).eps, 1e-5) * size)
