"""Runs a plan. All that does not change from call to call is worked out once, in `bind`.

On a small input this is most of a call's time. So for a GPU, `bind` writes a function with a line for each launch, in
which nothing is left to loop over or to decide:

    def run(*given):
        ...
        v5(v6, v7, v8, stream, v9, operands[0].data_ptr(), scratch + v10, v11(operands[1]), v12)
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from triton_ops.core import compat
from triton_ops.core.compilation import Variant, check_size, compile_side_by_side, variant_of
from triton_ops.core.gpu import INTERPRETED
from triton_ops.core.plan import Buffer, Launch, Number, Plan, Step, TorchCall, View
from triton_ops.core.tensors import TensorSpec, contiguous

_interpreting = threading.Lock()  # the interpreter keeps the running program in globals
# Kept for good and per device: a loaded binary belongs to one GPU, and a CUDA graph may still refer to it.
_binaries: dict[tuple[Variant, torch.device], Any] = {}

_TEMPLATE = """
def run(*given):
    if current_device() != index or {has_hooks}:
        return stepwise(*given)
    stream = current_stream(index)
    results = ({results})
    operands = given + results{scratch}
    {steps}
    return results
"""


def bind(plan: Plan, device: torch.device, results: Sequence[Any] = ()) -> Callable[..., Any]:
    """A function that runs `plan` on the current stream of `device`.

    It takes the call's first operands. It allocates and returns the rest: a tensor for each `TensorSpec` in `results`,
    and None for anything else. It allocates scratch memory too, so that streams, threads and graphs never share any.
    A plan that asks for none, but uses some, takes it as its last operand.
    """
    allocators = [
        compat.allocator(*each[:3], device) if isinstance(each, TensorSpec) else lambda: None
        for each in (*results, *[contiguous([plan.scratch_bytes], torch.uint8)] * bool(plan.scratch_bytes))
    ]

    def stepwise(*given: Any) -> tuple[Any, ...]:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            if device.type == "cuda":
                compat.make_context_current(device.index)
            fresh = tuple([allocate() for allocate in allocators])
            for step in plan.steps:
                _perform(step, device, given + fresh)
        return fresh[: len(results)]

    if INTERPRETED:
        compat.keep_interpreted_masks_boolean()
        return stepwise
    with torch.cuda.device(device):
        return _written_out(plan, device, allocators, len(results), stepwise)


def _written_out(
    plan: Plan, device: torch.device, allocators: Sequence[Any], result_count: int, stepwise: Callable[..., Any]
) -> Callable[..., Any]:
    names: dict[str, Any] = dict(
        zip(("current_device", "current_stream"), compat.device_and_stream_readers(), strict=True)
    )
    names |= {"index": device.index, "launch_settings": compat.launch_settings, "stepwise": stepwise}

    def text_of(value: Any) -> str:
        if isinstance(value, Buffer) and value.operand is None:
            return f"scratch + {text_of(value.offset)}"
        if isinstance(value, Buffer):
            return f"operands[{value.operand}].data_ptr()" + (f" + {text_of(value.offset)}" if value.offset else "")
        if isinstance(value, View):
            return f"{text_of(_tma_descriptors(value))}({text_of(value.buffer)})"
        if isinstance(value, Number):
            return f"{text_of(value.encode)}(operands[{value.operand}])"
        if _has_operands(value):
            return f"({', '.join(map(text_of, value))},)"
        names[name := f"v{len(names)}"] = value
        return name

    binaries = iter(_load(plan.launches, device))

    def line_of(step: Step) -> str:
        if isinstance(step, TorchCall):
            return f"{text_of(functools.partial(_perform, step, device))}(operands)"
        start, settings = compat.entry_point(next(binaries))
        arguments = [*map(text_of, step.grid), "stream", *map(text_of, (*settings, *step.arguments))]
        return f"{text_of(start)}({', '.join(arguments)})"

    fresh, lines = [f"{text_of(each)}(), " for each in allocators], list(map(line_of, plan.steps))
    if any(isinstance(argument, View) for each in plan.launches for argument in each.arguments):
        lines.insert(0, f"{text_of(compat.make_context_current)}(index)")
    if any("scratch" in line for line in lines):
        lines.insert(0, "scratch = operands[-1].data_ptr()")
    scratch = f" + ({fresh.pop()})" if len(fresh) > result_count else ""
    parts = {"results": "".join(fresh), "scratch": scratch, "steps": "\n    ".join(lines)}
    exec(_compiled(_TEMPLATE.format(has_hooks=compat.HAS_LAUNCH_HOOKS, **parts)), names)
    return names.pop("run")


@dataclass(frozen=True)
class _Address:
    """All that a TMA descriptor asks of its tensor. It keeps no memory alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def _tma_descriptors(view: View) -> Callable[[int], TensorDescriptor]:
    """Caches them by address. Making one costs several launches, and torch's allocator hands out few addresses."""
    layout = [list(each or ()) for each in (view.shape, view.strides, view.tile)]
    return functools.lru_cache(16)(lambda address: TensorDescriptor(_Address(address, view.buffer.dtype), *layout))


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    """The source holds no sizes, so one text serves many plans."""
    return compile(source, "<a plan of triton_ops>", "exec")


def _load(launches: Sequence[Launch], device: torch.device) -> list[Any]:
    """Returns each launch's binary. `device` must be the current one."""
    variants, target = list(map(variant_of, launches)), compat.current_target()
    for launch in launches:
        check_size(launch, target)
    missing = [each for each in dict.fromkeys(variants) if (each, device) not in _binaries]
    for variant, binary in compile_side_by_side(missing, target, compat.build_launcher).items():
        _binaries.setdefault((variant, device), binary)
    return [_binaries[each, device] for each in variants]


def _perform(step: Step, device: torch.device, operands: Sequence[Any]) -> None:
    """Runs a step by Triton's usual way in, which also calls a profiler's hooks."""
    arguments = [_in_python(each, operands) for each in step.arguments]
    if isinstance(step, TorchCall):
        step.function(*arguments)
    elif INTERPRETED:
        with _interpreting, np.errstate(all="ignore"):  # NumPy warns of overflows and NaNs that a GPU takes in silence
            step.kernel[step.grid](*arguments)
    else:
        _binaries[variant_of(step), device][step.grid](*arguments)  # `bind` has loaded it


def _has_operands(value: Any) -> bool:
    """Whether it is a tuple that changes from call to call."""
    return isinstance(value, tuple) and any(isinstance(each, Buffer | Number) for each in value)


def _in_python(value: Any, operands: Sequence[Any]) -> Any:
    """Tensors in place of addresses."""
    if _has_operands(value):
        return getattr(value, "_make", tuple)(_in_python(each, operands) for each in value)
    if isinstance(value, Number):
        return value.encode(operands[value.operand])
    if isinstance(value, View):
        start = _in_python(value.buffer, operands)
        if value.tile:
            return TensorDescriptor(start, list(value.shape), list(value.strides), list(value.tile))
        return start.as_strided(value.shape, value.strides, start.storage_offset())
    if not isinstance(value, Buffer):
        return value
    if value.operand is None:
        return operands[-1].narrow(0, value.offset, value.numel * value.dtype.itemsize).view(value.dtype)
    tensor = operands[value.operand].detach()
    tensor = tensor if tensor.dtype == value.dtype else tensor.view(value.dtype)
    start = tensor.storage_offset() + value.offset // value.dtype.itemsize
    return tensor.as_strided((1,), (1,), start) if value.offset else tensor
