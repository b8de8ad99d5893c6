"""The public `topk`."""

from collections.abc import Sequence
from functools import partial

import torch

from triton_ops.ops import dispatch
from triton_ops.ops.checks import as_int, check_beside, check_choice
from triton_ops.ops.dispatch import has_dtensor, is_observed, needs_autograd
from triton_ops.ops.memory import is_plain
from triton_ops.ops.out import resize_out
from triton_ops.ops.topk.checks import RANKINGS, check_out, check_types
from triton_ops.ops.topk.eager import Pair, topk_eager
from triton_ops.ops.topk.library import entries


def topk(
    input: torch.Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: Sequence[torch.Tensor] | None = None,
    by: str = "value",
    lengths: torch.Tensor | None = None,
) -> torch.return_types.topk:
    """The `k` largest elements along `dim`, or the smallest, as `(values, indices)`.

    Takes the arguments of `torch.topk`, and fixes what that leaves open. The result is the first k of a stable sort:
    ties go to the lowest index, every NaN ranks above +inf, and -0.0 ties with 0.0. Values keep the input's bits.

    Args:
        input: A dense float or integer tensor of any rank and strides.
        k: How many elements to take, from 0 to the size of `dim`.
        dim: The dimension to select along.
        largest: Whether to take the largest elements rather than the smallest.
        sorted: True puts the best first. False gives the same elements in ascending index order.
        out: Tensors to receive the values and the int64 indices. They are resized if need be.
        by: "value", or "abs" to rank by magnitude. The values keep their signs.
        lengths: An integer for each row, which limits it to its first elements; the rest are not read. The places that
            a short row cannot fill come last, and hold index -1 and the worst value (-inf for the largest floats).
    """
    check_types(input, largest, sorted)
    if type(k) is not int or type(dim) is not int:
        k, dim = as_int("topk", "k", k), as_int("topk", "dim", dim)
    check_choice("topk", "by", by, RANKINGS)
    if lengths is not None:
        check_beside("topk", "lengths", lengths, "input", input)
    if out is not None:
        check_out(out, input)

    if is_observed() or not is_plain(input) or not (lengths is None or is_plain(lengths)):
        enter = partial(dispatch.on_dtensors, "topk") if has_dtensor((input, lengths)) else entries.observed
        result = enter(input, k, dim, largest, sorted, by, lengths)
    elif needs_autograd(input):
        result = entries.with_autograd(input, k, dim, largest, sorted, by, lengths)
    else:
        result = topk_eager(input, k, dim, largest, sorted, by, lengths)
    return torch.return_types.topk(result if out is None else write_out(result, out))


def write_out(result: Pair, out: Sequence[torch.Tensor]) -> Pair:
    """Copying the k winners lets `out` have any strides, and even overlap the input."""
    for target, source in zip(out, result, strict=True):
        resize_out("topk", target, source.shape, source.stride())
        target.copy_(source)
    return out[0], out[1]
