"""Check, plan and launch for real tensors. All but the launch is cached by what the plan depends on."""

from collections.abc import Callable, Sequence

import torch

from triton_ops import reference
from triton_ops.configs import overrides
from triton_ops.configs.lookup import choose
from triton_ops.configs.notation import TensorSpec
from triton_ops.ops.checks import check_device
from triton_ops.ops.topk.checks import result_shape
from triton_ops.ops.topk.configs import Problem
from triton_ops.ops.topk.tuning import TOPK, TopkCall
from triton_ops.runtime.device import gpu_of, runs_kernels
from triton_ops.runtime.execution import bind
from triton_ops.runtime.rows import VECTOR_BYTES

Pair = tuple[torch.Tensor, torch.Tensor]


def topk_eager(input: torch.Tensor, k: int, dim: int, largest: bool, sorted: bool) -> Pair:
    aligned = input.data_ptr() % VECTOR_BYTES == 0
    return _prepare(input.shape, input.stride(), input.dtype, input.device, aligned, k, dim, largest, sorted)(input)


def empty_result(input: torch.Tensor, size: Sequence[int]) -> Pair:
    return input.new_empty(size), input.new_empty(size, dtype=torch.int64)


def problem_of(input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Problem:
    spec = _spec(input.shape, input.stride(), input.dtype, input.data_ptr() % VECTOR_BYTES == 0)
    return TopkCall(spec, k, dim, largest, sorted).problem(gpu_of(input.device).multiprocessors)


def _spec(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, aligned: bool) -> TensorSpec:
    """A 0-d tensor is one row of one element, and all misalignments have the same plan."""
    return TensorSpec(tuple(shape) or (1,), tuple(strides) or (1,), dtype, offset=0 if aligned else 1)


@overrides.plan_cache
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
    if 0 in size:
        return lambda input: empty_result(input, size)
    # Only a 0-d input gets here with k = 0, and torch gives it back whole.
    call = TopkCall(_spec(shape, strides, dtype, aligned), max(k, 1), dim, largest, sorted)
    for listener in overrides.listeners:
        listener(call)
    if device.type == "meta":
        return lambda input: empty_result(input, size)
    if not runs_kernels(device):
        return lambda input: reference.topk(input, k, dim, largest, sorted)
    gpu, results = gpu_of(device), empty_result(torch.empty((), dtype=dtype, device="meta"), size)
    return choose(TOPK, "topk", gpu.name, call.problem(gpu.multiprocessors), lambda plan: bind(plan, device, results))[
        0
    ]
