"""Runs a plan. All that does not change from call to call is worked out once, in `bind`.

On a small input this file is most of a call's time, so it takes the short ways into torch and Triton that
`torch.compile`'s generated code takes. Together they save about 10 µs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton import knobs
from triton.compiler import CompiledKernel

from triton_ops.runtime.compilation import Variant, variant_of
from triton_ops.runtime.device import INTERPRETED
from triton_ops.runtime.plan import Buffer, Launch, Plan, Step, TorchCall

# Takes the call's tensors, with the scratch memory last, and the stream.
_BoundStep = Callable[[Sequence[torch.Tensor], int], object]


def bind(plan: Plan, device: torch.device, results: Sequence[torch.Tensor] = ()) -> Callable[..., Any]:
    """A function that runs `plan` on the current stream of `device`.

    It takes the call's first tensors. It allocates and returns the rest, laid out like the meta tensors in `results`.
    """
    steps = [_bind_step(step, device) for step in plan.steps]
    # Scratch memory is allocated by each call, so streams, threads and graphs never share it.
    scratch = [torch.empty(plan.scratch_bytes, dtype=torch.uint8, device="meta")] if plan.scratch_bytes else []
    allocators = [_allocator(like, device) for like in (*results, *scratch)]
    index, on_gpu, result_count = device.index, device.type == "cuda", len(results)

    def run(*given: torch.Tensor) -> Any:
        if on_gpu and torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return run(*given)
        stream = torch._C._cuda_getCurrentRawStream(index) if on_gpu else 0
        fresh = tuple([allocate() for allocate in allocators])
        tensors = given + fresh
        for step in steps:
            step(tensors, stream)
        return fresh[:result_count]

    return run


def _allocator(like: torch.Tensor, device: torch.device) -> Callable[[], torch.Tensor]:
    empty_strided = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    return functools.partial(empty_strided, tuple(like.shape), like.stride(), like.dtype)


def _bind_step(step: Step, device: torch.device) -> _BoundStep:
    if isinstance(step, TorchCall):
        return lambda tensors, _: step.function(*_views(step.buffers, tensors), *step.scalars)
    if INTERPRETED:
        interpret = step.kernel[(step.programs,)]
        return lambda tensors, _: interpret(*_views(step.buffers, tensors), *step.scalars, *step.constants)
    return _bind_compiled(step, device)


def _bind_compiled(launch: Launch, device: torch.device) -> _BoundStep:
    with torch.cuda.device(device):
        kernel = _load(variant_of(launch), device)
        start_observed = kernel[(launch.programs, 1, 1)]
    start, programs, function, metadata = kernel.run, launch.programs, kernel.function, kernel.packed_metadata
    places = [(-1 if buffer.tensor is None else buffer.tensor, buffer.offset) for buffer in launch.buffers]
    rest, runtime = launch.scalars + launch.constants, knobs.runtime

    def step(tensors: Sequence[torch.Tensor], stream: int) -> None:
        pointers = [tensors[at].data_ptr() + offset for at, offset in places]
        if getattr(runtime.launch_enter_hook, "calls", True):  # a profiler is listening
            start_observed(*pointers, *rest, stream=stream)
        else:
            start(programs, 1, 1, stream, function, metadata, None, None, None, *pointers, *rest)

    return step


@functools.cache
def _load(variant: Variant, device: torch.device) -> CompiledKernel:
    """Cached for good and per device: a loaded binary belongs to one GPU, and a CUDA graph may still refer to it."""
    return variant.compile()


def _views(buffers: Sequence[Buffer], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [
        tensors[-1].narrow(0, buffer.offset, buffer.numel * buffer.dtype.itemsize).view(buffer.dtype)
        if buffer.tensor is None
        else tensors[buffer.tensor].detach()
        for buffer in buffers
    ]
