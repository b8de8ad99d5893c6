"""Runs a plan. All that does not change from call to call is worked out once, in `bind`.

On a small input this file is most of a call's time, so it takes the short ways into torch and Triton that
`torch.compile`'s generated code takes. Together they save about 10 µs.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
from triton import knobs
from triton.compiler import CompiledKernel

from triton_ops.runtime.compilation import Variant, check_size, variant_of
from triton_ops.runtime.device import INTERPRETED
from triton_ops.runtime.plan import Launch, Number, Operand, Plan, Step, TorchCall

# Takes the call's operands, with the scratch memory last, and the stream.
_BoundStep = Callable[[Sequence[Any], int], object]

_interpreting = threading.Lock()  # the interpreter keeps the running program in globals


def bind(plan: Plan, device: torch.device, results: Sequence[torch.Tensor] = ()) -> Callable[..., Any]:
    """A function that runs `plan` on the current stream of `device`.

    It takes the call's first operands. It allocates and returns the rest, laid out like the meta tensors in `results`.
    """
    steps = [_bind_step(step, device) for step in plan.steps]
    # Scratch memory is allocated by each call, so streams, threads and graphs never share it.
    scratch = [torch.empty(plan.scratch_bytes, dtype=torch.uint8, device="meta")] if plan.scratch_bytes else []
    allocators = [_allocator(like, device) for like in (*results, *scratch)]
    index, on_gpu, result_count = device.index, device.type == "cuda", len(results)

    def run(*given: Any) -> Any:
        if on_gpu and torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return run(*given)
        stream = torch._C._cuda_getCurrentRawStream(index) if on_gpu else 0
        fresh = tuple([allocate() for allocate in allocators])
        operands = given + fresh
        for step in steps:
            step(operands, stream)
        return fresh[:result_count]

    return run


def bind_single(plan: Plan, device: torch.device, result: torch.Tensor) -> Callable[[Sequence[Any]], torch.Tensor]:
    """`bind` for one grouped launch with one result and no scratch memory. Without the loops it takes 1 µs less."""
    general, (launch,) = bind(plan, device, [result]), plan.launches
    if INTERPRETED:
        return lambda given: general(*given)[0]
    start, settings = _entry_point(_load(variant_of(launch), device))
    readers = [_reader(operand)[:2] for operand in launch.operands[:-1]]
    allocate, index, programs = _allocator(result, device), device.index, launch.programs
    rest, runtime = launch.scalars + launch.constants, knobs.runtime
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def run(given: Sequence[Any]) -> torch.Tensor:
        if current_device() != index or getattr(runtime.launch_enter_hook, "calls", True):
            return general(*given)[0]
        fresh = allocate()
        operands = (*[read(given[at]) for read, at in readers], fresh.data_ptr())
        start(programs, 1, 1, current_stream(index), *settings, operands, *rest)
        return fresh

    return run


def _allocator(like: torch.Tensor, device: torch.device) -> Callable[[], torch.Tensor]:
    empty_strided = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    return functools.partial(empty_strided, tuple(like.shape), like.stride(), like.dtype)


def _bind_step(step: Step, device: torch.device) -> _BoundStep:
    if isinstance(step, TorchCall):
        return lambda given, _: step.function(*_in_python(step.operands, given), *step.scalars)
    return _bind_interpreted(step) if INTERPRETED else _bind_compiled(step, device)


def _bind_interpreted(launch: Launch) -> _BoundStep:
    def step(given: Sequence[Any], stream: int) -> None:
        operands = _in_python(launch.operands, given)
        with (
            _interpreting,
            np.errstate(all="ignore"),
        ):  # NumPy warns of the overflows and NaNs that a GPU takes in silence
            start = launch.kernel[(launch.programs,)]
            start(*((operands,) if launch.grouped else operands), *launch.scalars, *launch.constants)

    return step


def _bind_compiled(launch: Launch, device: torch.device) -> _BoundStep:
    with torch.cuda.device(device):
        check_size(launch, triton.runtime.driver.active.get_current_target())
        kernel = _load(variant_of(launch), device)
        start_observed = kernel[(launch.programs, 1, 1)]
    (start, settings), programs = _entry_point(kernel), launch.programs
    readers = [_reader(operand) for operand in launch.operands]
    rest, grouped, runtime = launch.scalars + launch.constants, launch.grouped, knobs.runtime

    def step(given: Sequence[Any], stream: int) -> None:
        operands: Sequence[Any] = [read(given[at]) + offset for read, at, offset in readers]
        if grouped:
            operands = (tuple(operands),)
        if getattr(runtime.launch_enter_hook, "calls", True):  # a profiler is listening
            start_observed(*operands, *rest, stream=stream)
        else:
            start(programs, 1, 1, stream, *settings, *operands, *rest)

    return step


@functools.cache
def _load(variant: Variant, device: torch.device) -> CompiledKernel:
    """Cached for good and per device: a loaded binary belongs to one GPU, and a CUDA graph may still refer to it."""
    return variant.compile(triton.runtime.driver.active.get_current_target())


def _entry_point(kernel: CompiledKernel) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """What starts the kernel without hooks, and its arguments between the stream and the kernel's own."""
    launcher, without_hooks = kernel.run, (kernel.packed_metadata, None, None, None)
    # The C function behind the launcher saves another µs, but its signature changes between versions.
    known = triton.__version__.startswith("3.6.") and kernel.metadata.target.backend == "cuda"
    if known and not (launcher.global_scratch_size or launcher.profile_scratch_size):
        return launcher.launch, (kernel.function, False, launcher.launch_pdl, None, None, *without_hooks)
    return launcher, (kernel.function, *without_hooks)


def _reader(operand: Operand) -> tuple[Callable[[Any], int], int, int]:
    if operand is None:
        return lambda _: 0, 0, 0
    if isinstance(operand, Number):
        return operand.encode, operand.operand, 0
    return torch.Tensor.data_ptr, -1 if operand.operand is None else operand.operand, operand.offset


def _in_python(operands: Sequence[Operand], given: Sequence[Any]) -> tuple[Any, ...]:
    """Tensors in place of addresses."""

    def value_of(operand: Operand) -> Any:
        if operand is None:
            return None
        if isinstance(operand, Number):
            return operand.encode(given[operand.operand])
        if operand.operand is None:
            return given[-1].narrow(0, operand.offset, operand.numel * operand.dtype.itemsize).view(operand.dtype)
        return given[operand.operand].detach()

    return tuple(map(value_of, operands))
