"""`triton-ops compare`."""

import collections
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from triton_ops.cli.terminal import new_console, new_table, refusing_bad_input, say
from triton_ops.perf.comparison import Change, changes_between
from triton_ops.perf.results import Run
from triton_ops.perf.results_file import load_run


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD.json", help="Results of `triton-ops bench`.")],
    new: Annotated[Path, typer.Argument(metavar="NEW.json", help="Later ones.")],
    fail_if_slower: Annotated[
        float | None, typer.Option(metavar="PCT", help="Exit with 1 if a case broke, or takes over PCT percent longer.")
    ] = None,
) -> None:
    """Say of each case whether it got faster, slower or stayed the same, given the noise of both runs."""
    with refusing_bad_input():
        if fail_if_slower is not None and not 0 <= fail_if_slower < math.inf:
            raise ValueError(f"--fail-if-slower must be a percentage from 0 up, not {fail_if_slower:g}")
        runs = load_run(old), load_run(new)
        changes = changes_between(*runs)
        ratios = [each.ratio for each in changes if each.ratio]
        if not ratios and not any(each.verdict in ("broken", "mended") for each in changes):
            raise ValueError(f"{old} and {new} have no timed case in common")
    for difference in _differences(*runs):
        say(new_console(stderr=True), f"Warning: {difference}")

    console = new_console()
    console.print(_table(changes))
    counts = collections.Counter(each.verdict for each in changes)
    say(console, ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    if ratios:
        say(console, f"Change in time, geometric mean: {statistics.geometric_mean(ratios) - 1:+.1%}")
    if fail_if_slower is not None and (failures := sum(each.is_regression(fail_if_slower) for each in changes)):
        say(console, f"Broken, or more than {fail_if_slower:g}% slower: {failures}")
        raise typer.Exit(1)


def _differences(old: Run, new: Run) -> Iterator[str]:
    if old.gpu != new.gpu:
        yield f"the GPUs differ: {old.gpu} before, and {new.gpu} now"
    for package in ("torch", "triton"):
        if (before := old.versions.get(package)) != (now := new.versions.get(package)):
            yield f"the versions of {package} differ: {before} before, and {now} now"


def _table(changes: Sequence[Change]) -> Table:
    def row(change: Change) -> list[str]:
        case, timings = change.case, (each and each.timing for each in change)
        verdict = change.verdict + (f": {case.status}" if "broken" in change.verdict else "")
        times = [f"{each.us:.1f} ± {each.noise_us:.1f}" if each else "" for each in timings]
        return [case.name, case.summary, verdict, *times, f"{change.ratio - 1:+.1%}" if change.ratio else ""]

    return new_table(["case", "input", "verdict"], ["old µs", "new µs", "change"], map(row, changes))
