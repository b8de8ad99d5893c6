"""The plans that a sweep tries for a call."""

import contextlib
import math
from typing import Any

from triton_ops.core.device import Gpu
from triton_ops.core.plan import Plan
from triton_ops.tuning.tunable import Tunable


class Planner:
    def __init__(self, call: Tunable, gpu: Gpu) -> None:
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
