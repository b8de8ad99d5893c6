"""Checks a case, and then finds what it costs."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from triton_ops.core.gpu import gpu_of
from triton_ops.core.integers import clamp
from triton_ops.tools.bench.case import Case
from triton_ops.tools.bench.peers import WAITING_PEERS
from triton_ops.tools.bench.results import OURS, Result
from triton_ops.tools.bench.runner import Runner, StepError
from triton_ops.tuning import overrides
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.data import without_repeats
from triton_ops.tuning.lookup import choose
from triton_ops.tuning.space import config_text
from triton_ops.tuning.timing import Eager, gpu_timings, rotating_copies, wall_microseconds


def plan_of(call: OpCase, device: torch.device) -> dict[str, str]:
    """The call, its config, and as its origin "heuristic", "own entry", "neighbour" or "another GPU"."""
    plan, stored = choose(call, gpu := gpu_of(device))
    if stored is None or stored.entry.config is None:
        origin = "heuristic"
    elif stored.other_gpu:
        origin = "another GPU"
    else:
        origin = "own entry" if stored.is_for(call.function, call.space.key_of(call.problem(gpu))) else "neighbour"
    return {"call": str(call), "config": config_text(plan.config), "origin": origin}


def with_default_configs(function: Callable[..., Any], calls: Sequence[OpCase]) -> Callable[..., Any]:
    """`function`, with the heuristic's config for the ops of these calls."""

    def run(*inputs: Any) -> Any:
        with contextlib.ExitStack() as pins:
            for call in calls:
                pins.enter_context(overrides.pinned(call.function, None))
            return function(*inputs)

    return run


_WALL_ROUND_US = 5000


def measure(case: Case, device: torch.device, timed: bool, runner: Runner | None = None) -> Result:
    """A wrong result is not timed. An error is recorded, so that the other cases may still run."""
    runner = runner or Runner()
    try:
        result: Result = runner.run(_check, case, device)
        return _timed(result, case, device, runner) if timed and result.status == "exact" else result
    except StepError as error:
        if str(error).startswith(torch.OutOfMemoryError.__name__):
            return Result(*case.about, "out of memory")
        return Result(*case.about, "failed", error=str(error))


def _timed(result: Result, case: Case, device: torch.device, runner: Runner) -> Result:
    errors: dict[str, str] = {}

    def costs_beside(*baselines: str) -> dict[str, Any]:
        costs: dict[str, Any] = runner.run(_costs, case, device, baselines, result.plans)
        return costs

    def passing(step: Callable[[str], object], baselines: Sequence[str]) -> list[str]:
        for name in baselines:
            try:
                step(name)
            except StepError as error:
                errors[name] = str(error)
        return [name for name in baselines if name not in errors]

    wanted = [name for name in case.implementations() if name != OURS]
    working = passing(lambda name: runner.run(_try_baseline, case, device, name, baseline=name), wanted)
    try:
        return replace(result, **costs_beside(*working), baseline_errors=errors)
    except StepError as error:
        first_error = str(error)
    # Any of them may be at fault, or they may not fit in memory together. If ours fails alone, so does the case.
    costs = costs_beside()

    def add_costs_of(name: str) -> None:
        for field, figures in costs_beside(name).items():
            if isinstance(figures, dict):
                costs[field][name] = figures[name]

    unexplained = first_error if passing(add_costs_of, working) == working else ""
    return replace(result, **costs, baseline_errors=errors, error=unexplained)


class _Prepared:
    """A case's inputs and implementations, which the runner's process keeps from one step to the next."""

    current: "_Prepared | None" = None

    def __init__(self, case: Case, device: torch.device) -> None:
        self.inputs, self.functions, self.calls = case.make_inputs(device), case.implementations(), list[OpCase]()

    def run_ours(self) -> Sequence[Any]:
        with overrides.listening(self.calls.append):
            return self.functions[OURS](*self.inputs)

    @classmethod
    def of(cls, case: Case, device: torch.device) -> "_Prepared":
        """Returns the inputs and functions that `_check` left, unless the process has been replaced since."""
        if cls.current is None:
            cls.current = cls(case, device)
            cls.current.run_ours()
        return cls.current


def _check(case: Case, device: torch.device) -> Result:
    _Prepared.current = None  # the last case's memory goes first
    prepared = _Prepared.current = _Prepared(case, device)
    inputs, ours = prepared.inputs, prepared.run_ours()
    nbytes = sum(without_repeats(each).nbytes for each in (*inputs, *ours) if isinstance(each, torch.Tensor))
    status = "exact" if case.is_right(ours, inputs) else "wrong"
    return Result(*case.about, status, nbytes, plans=[plan_of(call, device) for call in prepared.calls])


def _try_baseline(case: Case, device: torch.device, name: str) -> None:
    """It may need too much memory, refuse operands that we take, or wait for the GPU, as no graph can."""
    prepared = _Prepared.of(case, device)
    call = partial(prepared.functions[name], *prepared.inputs)
    call()
    torch.cuda.synchronize()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("default" if name in WAITING_PEERS else "error")
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()  # or its hang would be taken for the next one's


def _costs(case: Case, device: torch.device, baselines: Sequence[str], plans: Sequence[Any]) -> dict[str, Any]:
    """Returns the result's fields for what a call costs."""
    prepared = _Prepared.of(case, device)
    inputs, functions = prepared.inputs, {name: prepared.functions[name] for name in (OURS, *baselines)}
    is_tuned = any(plan["origin"] != "heuristic" for plan in plans)
    default = [with_default_configs(functions[OURS], prepared.calls)] if is_tuned else []
    timed: list[Any] = [Eager(each) if name in WAITING_PEERS else each for name, each in functions.items()]
    timings = gpu_timings([*timed, *default], rotating_copies(inputs))
    by_name = dict(zip(functions, timings, strict=False))
    peaks = {name: _peak_bytes(each, inputs) for name, each in functions.items()}  # this also plans them again
    repeats = clamp(round(_WALL_ROUND_US / max(each.us for each in timings)), 1, 50)
    walls = wall_microseconds([partial(each, *inputs) for each in functions.values()], rounds=3, repeats=repeats)
    return {
        "gpu_us": {name: each.us for name, each in by_name.items()},
        "noise_us": {name: each.noise_us for name, each in by_name.items()},
        "peak_bytes": peaks,
        "wall_us": dict(zip(functions, walls, strict=True)),
        "default_us": timings[-1].us if default else None,
    }


def _peak_bytes(function: Callable[..., Any], inputs: Sequence[Any]) -> int:
    """The most that a call has allocated at once, with its results and without its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*inputs)
    return torch.cuda.max_memory_allocated() - before
