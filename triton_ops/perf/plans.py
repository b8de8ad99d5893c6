"""Which plans a benchmark case runs, and where their configs come from."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from triton_ops.configs import overrides
from triton_ops.configs.lookup import choose
from triton_ops.configs.space import Call, config_text
from triton_ops.ops.tuning import SPACES
from triton_ops.runtime.device import gpu_of


def plan_of(call: Call, device: torch.device) -> dict[str, str]:
    """The call, its config, and as its origin "heuristic", "own entry" or "neighbour"."""
    gpu, space = gpu_of(device), SPACES[call.op]
    problem = call.problem(gpu.multiprocessors)
    plan, stored = choose(space, call.op, gpu.name, problem, lambda plan: plan)
    if stored is None or stored.entry.config is None:
        origin = "heuristic"
    else:
        origin = "own entry" if stored.is_for(call.op, space.key_of(problem)) else "neighbour"
    return {"call": str(call), "config": config_text(plan.config), "origin": origin}


def with_default_configs(function: Callable[..., Any], calls: Sequence[Call]) -> Callable[..., Any]:
    """`function`, with the heuristic's config for the ops of these calls."""

    def run(*inputs: Any) -> Any:
        with contextlib.ExitStack() as pins:
            for call in calls:
                pins.enter_context(overrides.pinned(call.op, None))
            return function(*inputs)

    return run
