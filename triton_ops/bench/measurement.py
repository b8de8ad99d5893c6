"""Checks a case, and then finds what it costs."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from triton_ops.bench.case import Case
from triton_ops.bench.plans import plan_of, with_default_configs
from triton_ops.bench.results import OURS, Result
from triton_ops.core.integers import clamp
from triton_ops.tuning import overrides
from triton_ops.tuning.data import without_repeats
from triton_ops.tuning.timing import gpu_timings, rotating_copies, wall_microseconds
from triton_ops.tuning.tunable import Tunable

_WALL_ROUND_US = 5000


def measure(case: Case, device: torch.device, timed: bool) -> Result:
    """A wrong result is not timed. An error is recorded, so that the other cases may still run."""
    about = (case.op, case.name, case.parameters, case.summary)
    try:
        inputs, functions, calls = case.make_inputs(device), case.implementations(), list[Tunable]()
        with overrides.listening(calls.append):
            ours = functions[OURS](*inputs)
        nbytes = sum(without_repeats(each).nbytes for each in (*inputs, *ours) if isinstance(each, torch.Tensor))
        status = "exact" if case.is_right(ours, inputs) else "wrong"
        result = Result(*about, status, nbytes, plans=[plan_of(call, device) for call in calls])
        if not timed or status != "exact":
            return result
        errors = {name: error for name in functions if name != OURS and (error := _error_of(functions[name], inputs))}
        working = {name: function for name, function in functions.items() if name not in errors}
        return _with_costs(replace(result, baseline_errors=errors), working, inputs, calls)
    except torch.OutOfMemoryError:
        return Result(*about, "out of memory")
    except Exception as error:
        return Result(*about, "failed", error=_described(error))


def _error_of(function: Callable[..., Any], inputs: Sequence[Any]) -> str:
    """A baseline may need too much memory, refuse operands that we take, or wait for the GPU, as no graph can."""
    try:
        function(*inputs)
        torch.cuda.synchronize()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        function(*inputs)
    except Exception as error:
        return _described(error)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return ""


def _described(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _with_costs(
    result: Result, functions: dict[str, Callable[..., Any]], inputs: Sequence[Any], calls: Sequence[Tunable]
) -> Result:
    is_tuned = any(plan["origin"] != "heuristic" for plan in result.plans)
    default = [with_default_configs(functions[OURS], calls)] if is_tuned else []
    timings = gpu_timings([*functions.values(), *default], rotating_copies(inputs))
    by_name = dict(zip(functions, timings, strict=False))
    peaks = {name: _peak_bytes(each, inputs) for name, each in functions.items()}  # this also plans them again
    repeats = clamp(round(_WALL_ROUND_US / max(each.us for each in timings)), 1, 50)
    walls = wall_microseconds([partial(each, *inputs) for each in functions.values()], rounds=3, repeats=repeats)
    return replace(
        result,
        gpu_us={name: each.us for name, each in by_name.items()},
        noise_us={name: each.noise_us for name, each in by_name.items()},
        peak_bytes=peaks,
        wall_us=dict(zip(functions, walls, strict=True)),
        default_us=timings[-1].us if default else None,
    )


def _peak_bytes(function: Callable[..., Any], inputs: Sequence[Any]) -> int:
    """The most that a call has allocated at once, with its results and without its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*inputs)
    return torch.cuda.max_memory_allocated() - before
