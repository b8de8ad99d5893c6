"""One thing to measure, whatever the op, and its measurement."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from triton_ops.perf.timing import LEAST_NOISE, Timing, gpu_timings, rotating_copies

OURS = "triton_ops"
TORCH = "torch"
COMPILED = "torch.compile"


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    parameters: Mapping[str, Any]  # stored with the result, so plain JSON values
    summary: str  # the parameters, for a table
    make_inputs: Callable[[torch.device], Sequence[torch.Tensor]]
    calls: Mapping[str, Callable[..., Any]]  # OURS and the baselines; each takes the inputs
    is_exact: Callable[..., bool]  # takes our result, then the inputs
    measures_memory: bool = False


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

    @property
    def timing(self) -> Timing | None:
        """Ours."""
        us = self.gpu_us.get(OURS)
        return Timing(us, self.noise_us.get(OURS, LEAST_NOISE * us)) if us else None

    @property
    def speedup(self) -> float | None:
        return self.gpu_us[TORCH] / self.gpu_us[OURS] if self.gpu_us else None


def with_gradients(function: Callable[..., Sequence[torch.Tensor]], count: int, *inputs: Any) -> Sequence[torch.Tensor]:
    """The results, and the gradients of the first `count` inputs. The last input is the first result's gradient."""
    leaves = [each.detach().requires_grad_() for each in inputs[:count]]
    results = function(*leaves, *inputs[count:-1])
    return *(each.detach() for each in results), *torch.autograd.grad(results[0], leaves, inputs[-1])


def measure(case: Case, device: torch.device, timed: bool) -> Result:
    """Checks the result first: a wrong one is not timed."""
    about = (case.op, case.name, case.parameters, case.summary)
    try:
        inputs = case.make_inputs(device)
        result = case.calls[OURS](*inputs)
        nbytes = sum(tensor.nbytes for tensor in (*inputs, *(result if isinstance(result, Sequence) else [result])))
        if not case.is_exact(result, *inputs):
            return Result(*about, "wrong", nbytes)
        if not timed:
            return Result(*about, "exact", nbytes)
        timings = gpu_timings(list(case.calls.values()), rotating_copies(inputs))
        times, noises = (dict(zip(case.calls, each, strict=True)) for each in zip(*timings, strict=True))
        peaks = {name: _peak_bytes(call, inputs) for name, call in case.calls.items() if case.measures_memory}
        return Result(*about, "exact", nbytes, times, peaks, noises)
    except torch.OutOfMemoryError:
        return Result(*about, "out of memory")
    except Exception as error:  # whatever it was, the other cases may still run
        return Result(*about, "failed", error=f"{type(error).__name__}: {error}")


def _peak_bytes(call: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> int:
    """The most that a call has allocated at once, with its results and without its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(*inputs)
    return torch.cuda.max_memory_allocated() - before
