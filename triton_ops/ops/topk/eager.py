"""Check, plan and launch for real tensors. All but the launch is cached by what the plan depends on."""

from collections.abc import Callable, Sequence

import torch

from triton_ops import reference
from triton_ops.configs import overrides
from triton_ops.configs.lookup import choose
from triton_ops.configs.notation import TensorSpec
from triton_ops.ops.checks import check_device
from triton_ops.ops.tensors import spec_of
from triton_ops.ops.topk.checks import check_lengths, result_shape
from triton_ops.ops.topk.tuning import TOPK, TopkCall
from triton_ops.runtime.device import gpu_of, runs_kernels
from triton_ops.runtime.execution import bind
from triton_ops.runtime.rows import VECTOR_BYTES

Pair = tuple[torch.Tensor, torch.Tensor]


def topk_eager(
    input: torch.Tensor,
    k: int,
    dim: int,
    largest: bool,
    sorted: bool,
    by: str = "value",
    lengths: torch.Tensor | None = None,
) -> Pair:
    layout = input.shape, input.stride(), input.dtype, input.data_ptr() % VECTOR_BYTES == 0
    if lengths is None:
        return _prepare(layout, input.device, k, dim, largest, sorted, by, None)(input)
    lengths_spec = spec_of(lengths.shape, lengths.stride(), lengths.dtype)
    return _prepare(layout, input.device, k, dim, largest, sorted, by, lengths_spec)(input, lengths)


def prepare(input: torch.Tensor, k: int, dim: int, largest: bool, sorted: bool) -> None:
    """All of a call but its launch. Listeners hear of it here."""
    layout = input.shape, input.stride(), input.dtype, input.data_ptr() % VECTOR_BYTES == 0
    _prepare(layout, input.device, k, dim, largest, sorted, "value", None)


def empty_result(input: torch.Tensor, size: Sequence[int]) -> Pair:
    return input.new_empty(size), input.new_empty(size, dtype=torch.int64)


@overrides.plan_cache
def _prepare(
    layout: tuple[torch.Size, tuple[int, ...], torch.dtype, bool],
    device: torch.device,
    k: int,
    dim: int,
    largest: bool,
    sorted: bool,
    by: str,
    lengths: TensorSpec | None,
) -> Callable[..., Pair]:
    shape, strides, dtype, aligned = layout
    check_device("topk", "input", device)
    size = result_shape(shape, dtype, k, dim)
    if lengths:
        check_lengths(lengths.shape, lengths.dtype, shape, dim)
    if 0 in size:
        return lambda input, *_: empty_result(input, size)
    # A 0-d input is one row of one element. Only it gets here with k = 0, and torch gives it back whole.
    call = TopkCall(
        spec_of(shape or (1,), strides or (1,), dtype, aligned), max(k, 1), dim, largest, sorted, by, lengths
    )
    for listener in overrides.listeners:
        listener(call)
    if device.type == "meta":
        return lambda input, *_: empty_result(input, size)
    if not runs_kernels(device):
        return lambda input, *lengths: reference.topk(input, k, dim, largest, sorted, by, *lengths)
    gpu, results = gpu_of(device), empty_result(torch.empty((), dtype=dtype, device="meta"), size)
    run, _ = choose(TOPK, "topk", gpu.name, call.problem(gpu.multiprocessors), lambda plan: bind(plan, device, results))
    return run
