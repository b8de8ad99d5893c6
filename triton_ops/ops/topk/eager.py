"""Check, plan and launch for real tensors. All but the launch is cached by what the plan depends on."""

import functools
from collections.abc import Callable, Sequence

import torch

from triton_ops import reference
from triton_ops.ops.checks import check_device
from triton_ops.ops.topk.checks import result_shape
from triton_ops.ops.topk.configs import Problem
from triton_ops.ops.topk.planning import plan_topk
from triton_ops.runtime.device import multiprocessors, runs_kernels
from triton_ops.runtime.execution import bind
from triton_ops.runtime.rows import VECTOR_BYTES, pair_rows

Pair = tuple[torch.Tensor, torch.Tensor]


def topk_eager(input: torch.Tensor, k: int, dim: int, largest: bool, sorted: bool) -> Pair:
    aligned = input.data_ptr() % VECTOR_BYTES == 0
    return _prepare(input.shape, input.stride(), input.dtype, input.device, aligned, k, dim, largest, sorted)(input)


def empty_result(input: torch.Tensor, size: Sequence[int]) -> Pair:
    return input.new_empty(size), input.new_empty(size, dtype=torch.int64)


def describe(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    aligned: bool,
    k: int,
    dim: int,
    largest: bool,
    sorted: bool,
) -> Problem:
    """The problem behind checked arguments that select something. A 0-d tensor is one row of one element."""
    shape, strides = shape or (1,), strides or (1,)
    vector = VECTOR_BYTES // dtype.itemsize if aligned else 1
    src, dst = pair_rows(shape, strides, dim % len(shape), k, vector)
    return Problem(dtype, src, dst, largest, sorted, multiprocessors(device))


def problem_of(input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Problem:
    aligned = input.data_ptr() % VECTOR_BYTES == 0
    return describe(input.shape, input.stride(), input.dtype, input.device, aligned, k, dim, largest, sorted)


@functools.lru_cache(maxsize=4096)
def _prepare(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    aligned: bool,
    k: int,
    dim: int,
    largest: bool,
    sorted: bool,
) -> Callable[[torch.Tensor], Pair]:
    check_device("topk", "input", device)
    size = result_shape(shape, dtype, k, dim)
    if 0 in size or device.type == "meta":
        return lambda input: empty_result(input, size)
    if not runs_kernels(device):
        return lambda input: reference.topk(input, k, dim, largest, sorted)
    # Only a 0-d input gets here with k = 0, and torch gives it back whole.
    problem = describe(shape, strides, dtype, device, aligned, max(k, 1), dim, largest, sorted)
    return bind(plan_topk(problem), device, empty_result(torch.empty((), dtype=dtype, device="meta"), size))
