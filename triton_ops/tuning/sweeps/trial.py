"""What the workers do: compile a kernel, check a config, time configs."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from triton_ops.core.compat import current_target
from triton_ops.core.compilation import variant_of
from triton_ops.core.execution import bind
from triton_ops.core.gpu import Gpu, gpu_of
from triton_ops.core.op import Output
from triton_ops.core.plan import Plan
from triton_ops.core.tensors import TensorSpec, as_bits, contiguous
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.timing import capture, replay_microseconds, rotating_copies


class Planner:
    def __init__(self, call: OpCase, gpu: Gpu) -> None:
        self.call, self.space, self.problem = call, call.space, call.problem(gpu)

    def plan(self, config: Any) -> Plan:
        return self.call.plan(self.problem, config)

    def candidates(self, *also: Any) -> list[Any]:
        """The heuristic's config, then `also`, then those most like the first. All are legal, and no two alike."""
        default = self.plan(None)
        proposed = sorted(self.space.candidates(self.problem), key=lambda config: _difference(config, default.config))
        by_steps = {default.steps: default.config}
        for config in (*also, *proposed):
            if not self.space.why_illegal(config, self.problem):
                with contextlib.suppress(RuntimeError):  # it needs more programs than a launch has
                    by_steps.setdefault(self.plan(config).steps, config)
        return list(by_steps.values())


def _difference(config: Any, other: Any) -> float:
    if type(config) is not type(other):
        return 2
    pairs = zip(vars(config).values(), vars(other).values(), strict=True)
    return sum(a != b if isinstance(a, bool) else abs(math.log2(a / b)) for a, b in pairs)


_GUARD_BYTES = 512
_POISON = 0x5A


class Setting(NamedTuple):
    """A call on one kind of data."""

    call: OpCase
    kind: str
    device: torch.device


def describe_gpu(device: torch.device) -> tuple[Any, str]:
    """The target to compile for, and a name that tells this GPU from all others."""
    with torch.cuda.device(device):
        return current_target(), str(torch.cuda.get_device_properties(device).uuid)


def compile_launch(call: OpCase, gpu: Gpu, config: Any, position: int, target: Any) -> None:
    """Compiles it into Triton's cache on disk."""
    variant_of(Planner(call, gpu).plan(config).launches[position]).compile(target)


def prepare(setting: Setting) -> None:
    _trial_for(setting)


def find_fault(setting: Setting, config: Any) -> str | None:
    return _trial_for(setting).find_fault(config)


def time_configs(setting: Setting, configs: Sequence[Any], replays: int) -> list[list[float]]:
    return _trial_for(setting).time(configs, replays)


class Trial:
    """The inputs and the reference's results for one setting."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self._device = setting, setting.device
        self._subject = setting.call
        self._planner = Planner(setting.call, gpu_of(setting.device))
        inputs = self._subject.make_inputs(setting.kind, setting.device)
        self._expected = self._subject.expected(*inputs)
        self._copies = rotating_copies(inputs)

    def find_fault(self, config: Any) -> str | None:
        """Every element of the results starts out wrong, scratch memory holds junk, and guard bands surround both."""
        run, results, memory = self._bind(config)
        pairs = [each for each in zip(results, self._expected, strict=True) if each[1] is not None]
        for result, expected in pairs:
            pattern = int.from_bytes(bytes([_POISON] * result.element_size()), "little")
            as_bits(result).copy_(as_bits(expected) ^ pattern)
        run(*self._copies[0])
        if not all(bool((band == _POISON).all()) for each in memory for band in _bands(each)):
            return "wrote outside its results"
        if not all(self._subject.is_right(result, expected) for result, expected in pairs):
            return f"gave a wrong result on {self.setting.kind} data"
        return None

    def time(self, configs: Sequence[Any], replays: int) -> list[list[float]]:
        """Gives each config's µs a call in each replay."""
        if self._device.type != "cuda":
            return [[_interpreted_microseconds(self._bind(config)[0], self._copies[0])] for config in configs]
        plans = [self._planner.plan(config) for config in configs]
        results = [self._allocate(spec)[0] for spec in self._subject.outputs()]
        scratch = torch.empty(max(plan.scratch_bytes for plan in plans), dtype=torch.uint8, device=self._device)
        copies = [(*inputs, *results, scratch) for inputs in self._copies]
        runs = [bind(dataclasses.replace(plan, scratch_bytes=0), self._device) for plan in plans]
        return replay_microseconds([capture(run, copies) for run in runs], len(copies), replays)

    def _bind(self, config: Any) -> tuple[Callable[..., Any], Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        """A function of the inputs, the results that it writes, and all of its memory."""
        plan = self._planner.plan(config)
        scratch = contiguous([plan.scratch_bytes], torch.uint8)
        tensors, memory = zip(*map(self._allocate, [*self._subject.outputs(), scratch]), strict=True)
        run = bind(dataclasses.replace(plan, scratch_bytes=0), self._device)
        return lambda *inputs: run(*inputs, *tensors), tensors[:-1], memory

    def _allocate(self, output: Output) -> tuple[torch.Tensor, torch.Tensor]:
        spec = output if isinstance(output, TensorSpec) else contiguous([0], output)
        nbytes = spec.extent * spec.dtype.itemsize + 2 * _GUARD_BYTES
        memory = torch.full((nbytes,), _POISON, dtype=torch.uint8, device=self._device)
        start = _GUARD_BYTES // spec.dtype.itemsize + spec.offset
        return memory.view(spec.dtype).as_strided(spec.shape, spec.strides, start), memory


def _bands(memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return memory[:_GUARD_BYTES], memory[-_GUARD_BYTES:]


def _interpreted_microseconds(run: Callable[..., Any], inputs: Sequence[Any]) -> float:
    start = time.perf_counter()
    run(*inputs)
    return (time.perf_counter() - start) * 1e6


_current: list[Trial] = []


def _trial_for(setting: Setting) -> Trial:
    """Only the latest is kept, and it is dropped before the next takes its memory."""
    if not _current or _current[0].setting != setting:
        _current.clear()
        if setting.device.type == "cuda":
            torch.cuda.set_device(setting.device)
        _current.append(Trial(setting))
    return _current[0]
