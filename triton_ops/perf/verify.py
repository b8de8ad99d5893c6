"""Compares results with the reference."""

from collections.abc import Callable, Sequence

import torch

from triton_ops import moe_route, reference

_SORTED_AT_ONCE = 2**26  # the reference's sort needs about 40 bytes an element


def expected_topk(
    input: torch.Tensor,
    k: int,
    dim: int,
    largest: bool,
    sorted: bool,
    by: str = "value",
    lengths: torch.Tensor | None = None,
) -> Sequence[torch.Tensor]:
    """The reference's (values, indices)."""
    cut = [] if lengths is None else [lengths.expand(input.movedim(dim, 0).shape[1:]).unsqueeze(dim)]

    def part(input: torch.Tensor, *lengths: torch.Tensor) -> Sequence[torch.Tensor]:
        return reference.topk(input, k, dim, largest, sorted, by, *(each.squeeze(dim) for each in lengths))

    return in_parts(part, [input, *cut], dim)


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
    return result.dtype == expected.dtype and torch.equal(reference.as_bits(result), reference.as_bits(expected))


def has_same_values(result: torch.Tensor, expected: torch.Tensor) -> bool:
    """For gradients, where the sign of a zero or of a NaN depends on the order of autograd's steps."""
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return False
    return bool(((result == expected) | (result.isnan() & expected.isnan())).all())


def is_close(result: torch.Tensor, expected: torch.Tensor) -> bool:
    """For what a softmax goes into: equal but for float32's rounding in another order, and the dtype's own."""
    if not expected.is_floating_point() or (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return has_same_bits(result, expected)
    relative, absolute = (1e-5, 2e-6) if result.element_size() > 2 else (torch.finfo(result.dtype).eps, 2e-7)
    return torch.allclose(result, expected, relative, absolute, equal_nan=True)


def settled_scores(logits: torch.Tensor, score: str, groups: int) -> torch.Tensor:
    """A router's scores to check its choices by: our own, if they are right. Their last bit can decide a near tie."""
    expected = reference.scores_of(logits, score)
    ours = moe_route(logits, 1, score=score, groups=groups, group_top=1, return_scores=True).scores
    return ours if ours is not None and is_close(ours, expected) else expected


def is_within_ulps(result: torch.Tensor, expected: torch.Tensor, ulps: int) -> bool:
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return False
    distance = (reference.as_bits(result).long() - reference.as_bits(expected)).abs_()
    return bool(((distance >= 0) & (distance <= ulps) | (result.isnan() & expected.isnan())).all())
