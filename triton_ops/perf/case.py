"""One thing to measure, whatever the op, and its measurement."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch

from triton_ops.configs import overrides
from triton_ops.configs.space import Call
from triton_ops.perf.plans import plan_of, with_default_configs
from triton_ops.perf.timing import LEAST_NOISE, Timing, gpu_timings, rotating_copies, wall_microseconds
from triton_ops.runtime.integers import clamp

OURS = "triton_ops"
TORCH = "torch"
COMPILED = "torch.compile"
_WALL_ROUND_US = 5000


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    parameters: Mapping[str, Any]  # stored with the result, so plain JSON values
    summary: str  # the parameters, for a table
    make_inputs: Callable[[torch.device], Sequence[torch.Tensor]]
    calls: Mapping[str, Callable[..., Any]]  # OURS and the baselines; each takes the inputs
    is_exact: Callable[..., bool]  # takes our result, then the inputs


@dataclass(frozen=True)
class Result:
    op: str
    name: str
    parameters: Mapping[str, Any]
    summary: str
    status: str  # "exact", "wrong", "out of memory" or "failed"
    nbytes: int = 0  # in the inputs and the results
    gpu_us: Mapping[str, float] = field(default_factory=dict)
    peak_bytes: Mapping[str, int] = field(default_factory=dict)
    noise_us: Mapping[str, float] = field(default_factory=dict)
    error: str = ""  # why it failed
    wall_us: Mapping[str, float] = field(default_factory=dict)
    plans: Sequence[Mapping[str, str]] = field(default_factory=list)  # of the calls that take a config
    default_us: float | None = None  # ours with the heuristic's configs, where it ran with stored ones

    def timing_of(self, name: str) -> Timing:
        return Timing(self.gpu_us[name], self.noise_us.get(name, LEAST_NOISE * self.gpu_us[name]))

    @property
    def timing(self) -> Timing | None:
        """Ours."""
        return self.timing_of(OURS) if OURS in self.gpu_us else None

    @property
    def fastest_baseline(self) -> str:
        return min((name for name in self.gpu_us if name != OURS), key=self.gpu_us.__getitem__)

    @property
    def lead(self) -> float:
        """The speed-up over the fastest baseline."""
        return self.gpu_us[self.fastest_baseline] / self.gpu_us[OURS]

    @property
    def tb_per_s(self) -> float | None:
        """A backward pass reads the inputs again, so `nbytes` says too little there."""
        return None if self.parameters.get("backward") else self.nbytes / self.gpu_us[OURS] / 1e6

    @property
    def speedup(self) -> float | None:
        """Over eager torch."""
        return self.gpu_us[TORCH] / self.gpu_us[OURS] if self.gpu_us else None


def lazily_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Listing the cases should not import the compiler."""
    compiled = cache(lambda: torch.compile(function, dynamic=False, fullgraph=True))
    return lambda *arguments: compiled()(*arguments)


def with_gradients(function: Callable[..., Sequence[torch.Tensor]], count: int, *inputs: Any) -> Sequence[torch.Tensor]:
    """The results, and the gradients of the first `count` inputs. The last input is the first result's gradient."""
    leaves = [each.detach().requires_grad_() for each in inputs[:count]]
    results = function(*leaves, *inputs[count:-1])
    return *(each.detach() for each in results), *torch.autograd.grad(results[0], leaves, inputs[-1])


def measure(case: Case, device: torch.device, timed: bool) -> Result:
    """Checks the result first: a wrong one is not timed."""
    about = (case.op, case.name, case.parameters, case.summary)
    try:
        inputs, calls = case.make_inputs(device), list[Call]()
        with overrides.listening(calls.append):
            ours = case.calls[OURS](*inputs)
        nbytes = sum(tensor.nbytes for tensor in (*inputs, *(ours if isinstance(ours, Sequence) else [ours])))
        status = "exact" if case.is_exact(ours, *inputs) else "wrong"
        result = Result(*about, status, nbytes, plans=[plan_of(call, device) for call in calls])
        return _with_costs(result, case, inputs, calls) if timed and status == "exact" else result
    except torch.OutOfMemoryError:
        return Result(*about, "out of memory")
    except Exception as error:  # whatever it was, the other cases may still run
        return Result(*about, "failed", error=f"{type(error).__name__}: {error}")


def _with_costs(result: Result, case: Case, inputs: Sequence[torch.Tensor], calls: Sequence[Call]) -> Result:
    is_tuned = any(plan["origin"] != "heuristic" for plan in result.plans)
    default = [with_default_configs(case.calls[OURS], calls)] if is_tuned else []
    timings = gpu_timings([*case.calls.values(), *default], rotating_copies(inputs))
    by_name = dict(zip(case.calls, timings, strict=False))
    peaks = {name: _peak_bytes(call, inputs) for name, call in case.calls.items()}  # this also plans them again
    repeats = clamp(round(_WALL_ROUND_US / max(each.us for each in timings)), 1, 50)
    walls = wall_microseconds([partial(call, *inputs) for call in case.calls.values()], rounds=3, repeats=repeats)
    return replace(
        result,
        gpu_us={name: each.us for name, each in by_name.items()},
        noise_us={name: each.noise_us for name, each in by_name.items()},
        peak_bytes=peaks,
        wall_us=dict(zip(case.calls, walls, strict=True)),
        default_us=timings[-1].us if default else None,
    )


def _peak_bytes(call: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> int:
    """The most that a call has allocated at once, with its results and without its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(*inputs)
    return torch.cuda.max_memory_allocated() - before
