"""The same workloads in a second run, which is usually on another GPU."""

import statistics
from collections.abc import Iterator

from triton_ops.tools.bench.comparison import changes_between
from triton_ops.tools.bench.report.blocks import Block, Table
from triton_ops.tools.bench.results import OURS, TORCH, Result, Run, label_of


def shared_workloads(run: Run, other: Run) -> list[tuple[Result, Result]]:
    """Lists the workloads that `run` timed and `other` has too, whatever became of them there."""
    pairs = changes_between(other, run)
    return [(own, theirs) for theirs, own in pairs if own and theirs and own.timing and own.name != "grid"]


def side_by_side(run: Run, other: Run) -> Iterator[Block]:
    pairs = shared_workloads(run, other)
    here, there = (label_of(each.gpu or "no GPU") for each in (run, other))
    if ratios := [own.gpu_us[OURS] / theirs.gpu_us[OURS] for own, theirs in pairs if theirs.timing]:
        yield (
            f"On {there}, triton-ops is {statistics.geometric_mean(ratios):.2f} times as fast as on {here}, in"
            f" geometric mean, and from {min(ratios):.2f} to {max(ratios):.2f} times."
        )
    versions = ", ".join(f"{name} {version}" for name, version in other.versions.items())
    yield f"The second run was with {versions}. Each speed-up is over torch on the same GPU."
    figures = [f"{here}, µs", "Speed-up", f"{there}, µs", "Speed-up"]
    yield Table(["Case"], figures, [[own.title, *_cells(own), *_cells(theirs)] for own, theirs in pairs])


def _cells(result: Result) -> list[str]:
    if not result.timing:
        return ["not timed" if result.status == "exact" else result.status, ""]
    lead = result.lead_over(TORCH) if TORCH in result.gpu_us else None
    return [f"{result.gpu_us[OURS]:.1f}", f"{lead:.2f}x" + " (slower)" * (lead < 1) if lead else ""]
