"""Checks of `topk`'s arguments. Each raises the kind of exception that `torch.topk` does."""

from collections.abc import Sequence
from typing import Any

import torch

from triton_ops.ops.checks import INTEGER_DTYPES, REAL_DTYPES, check_bool, check_dtype, check_tensor
from triton_ops.ops.out import check_writable, refuse_autograd
from triton_ops.ops.sizes import can_be_equal, is_known

RANKINGS = ("value", "abs")


def check_types(input: object, largest: object, sorted: object) -> None:
    check_tensor("topk", "input", input)
    if type(largest) is not bool or type(sorted) is not bool:
        check_bool("topk", "largest", largest)
        check_bool("topk", "sorted", sorted)


def result_shape(
    shape: Sequence[int], dtype: torch.dtype, k: int, dim: int, function: str = "topk", name: str = "input"
) -> list[int]:
    """The shape of the values and the indices, once the arguments have passed."""
    check_dtype(function, name, dtype, REAL_DTYPES)
    rank = max(len(shape), 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"{function}: dim = {dim} is out of range for a {len(shape)}-d {name}: expected {-rank} to {rank - 1}"
        )
    n = shape[dim] if shape else 1

    def k_out_of_range() -> str:
        expected = f"expected 0 <= k <= n, and {name} has n = {n} elements along dim {dim}"
        return f"{function}: k = {k} is out of range: {expected}"

    torch._check(k >= 0, k_out_of_range)
    torch._check(k <= n, k_out_of_range)
    return [k if axis == dim % rank else size for axis, size in enumerate(shape)]


def check_lengths(shape: Sequence[int], dtype: torch.dtype, input_shape: Sequence[int], dim: int) -> None:
    check_dtype("topk", "lengths", dtype, INTEGER_DTYPES)
    rows = [size for axis, size in enumerate(input_shape) if axis != dim % len(input_shape)]
    pairs = zip(reversed(shape), reversed(rows), strict=False)
    if len(shape) > len(rows) or not all(is_known(size == 1) or can_be_equal(size, wanted) for size, wanted in pairs):
        raise RuntimeError(
            f"topk: lengths has shape {list(shape)}, which does not broadcast to {rows}, the shape of input's rows"
        )


def check_out(out: Any, input: torch.Tensor) -> None:
    if not (isinstance(out, tuple | list) and len(out) == 2 and all(isinstance(item, torch.Tensor) for item in out)):
        raise TypeError("topk: out must be a tuple of two tensors, (values, indices)")
    for name, tensor, dtype in (("out[0] (values)", out[0], input.dtype), ("out[1] (indices)", out[1], torch.int64)):
        if tensor.dtype != dtype:
            raise RuntimeError(f"topk: {name} must have dtype {dtype}, but it has {tensor.dtype}")
        check_writable("topk", name, tensor, input.device)
    if out[0] is out[1]:
        raise RuntimeError("topk: out[0] (values) and out[1] (indices) are the same tensor")
    refuse_autograd("topk", (input, *out))
