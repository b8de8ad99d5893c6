"""Checks of `topk`'s arguments. Each raises the kind of exception that `torch.topk` does."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from triton_ops.ops.checks import REAL_DTYPES, check_dense, check_dtype
from triton_ops.ops.out import check_writable, refuse_autograd


def as_int(name: str, value: Any) -> Any:
    """An int, from anything that torch takes for one; a symbolic size stays symbolic."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"topk: {name} must be an int, not {type(value).__name__}")
    return value if isinstance(value, int | torch.SymInt) else operator.index(value)


def check_types(input: object, largest: object, sorted: object) -> None:
    if not isinstance(input, torch.Tensor):
        raise TypeError(f"topk: input must be a Tensor, not {type(input).__name__}")
    if not isinstance(largest, bool):
        raise TypeError(f"topk: largest must be a bool, not {type(largest).__name__}")
    if not isinstance(sorted, bool):
        raise TypeError(f"topk: sorted must be a bool, not {type(sorted).__name__}")
    check_dense("topk", "input", input)


def result_shape(shape: Sequence[int], dtype: torch.dtype, k: int, dim: int) -> list[int]:
    """The shape of the values and the indices, once the arguments have passed."""
    check_dtype("topk", "input", dtype, REAL_DTYPES)
    rank = max(len(shape), 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"topk: dim = {dim} is out of range for a {len(shape)}-d input: expected {-rank} to {rank - 1}"
        )
    n = shape[dim] if shape else 1

    def k_out_of_range() -> str:
        return f"topk: k = {k} is out of range: expected 0 <= k <= n, and input has n = {n} elements along dim {dim}"

    torch._check(k >= 0, k_out_of_range)
    torch._check(k <= n, k_out_of_range)
    return [k if axis == dim % rank else size for axis, size in enumerate(shape)]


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
