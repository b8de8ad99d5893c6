"""Two runs of the benchmark, case by case."""

import json
from typing import NamedTuple

from triton_ops.tools.bench.results import Result, Run

VERDICTS = ("broken", "slower", "faster", "mended", "still broken", "missing", "new", "not timed", "same")


class Change(NamedTuple):
    old: Result | None
    new: Result | None

    @property
    def case(self) -> Result:
        return next(each for each in (self.new, self.old) if each)

    @property
    def ratio(self) -> float | None:
        """The new time over the old."""
        old, new = (each and each.timing for each in self)
        return new.us / old.us if old and new else None

    @property
    def verdict(self) -> str:
        if self.old is None or self.new is None:
            return "new" if self.old is None else "missing"
        if self.new.status != "exact":
            return "broken" if self.old.status == "exact" else "still broken"
        if self.old.status != "exact":
            return "mended"
        old, new = self.old.timing, self.new.timing
        if old is None or new is None:
            return "not timed"
        return "faster" if new.beats(old) else "slower" if old.beats(new) else "same"

    def is_regression(self, percent: float) -> bool:
        return self.verdict == "broken" or (self.verdict == "slower" and (self.ratio or 0) > 1 + percent / 100)


def changes_between(old: Run, new: Run) -> list[Change]:
    """In the new run's order. Cases match by op, name and parameters."""
    before, after = (
        {(each.op, each.name, json.dumps(each.parameters, sort_keys=True)): each for each in run.results}
        for run in (old, new)
    )
    return [Change(before.get(key), after.get(key)) for key in after | before]
