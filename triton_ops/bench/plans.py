"""Which plans a benchmark case runs, and where their configs come from."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from triton_ops.core.device import gpu_of
from triton_ops.tuning import overrides
from triton_ops.tuning.lookup import choose
from triton_ops.tuning.space import config_text
from triton_ops.tuning.tunable import Tunable


def plan_of(call: Tunable, device: torch.device) -> dict[str, str]:
    """The call, its config, and as its origin "heuristic", "own entry", "neighbour" or "another GPU"."""
    plan, stored = choose(call, gpu := gpu_of(device))
    if stored is None or stored.entry.config is None:
        origin = "heuristic"
    elif stored.other_gpu:
        origin = "another GPU"
    else:
        origin = "own entry" if stored.is_for(call.function, call.space.key_of(call.problem(gpu))) else "neighbour"
    return {"call": str(call), "config": config_text(plan.config), "origin": origin}


def with_default_configs(function: Callable[..., Any], calls: Sequence[Tunable]) -> Callable[..., Any]:
    """`function`, with the heuristic's config for the ops of these calls."""

    def run(*inputs: Any) -> Any:
        with contextlib.ExitStack() as pins:
            for call in calls:
                pins.enter_context(overrides.pinned(call.function, None))
            return function(*inputs)

    return run
