"""`triton-ops compare`."""

import collections
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from triton_ops.tools.bench.comparison import VERDICTS, Change, changes_between
from triton_ops.tools.bench.results import Run
from triton_ops.tools.bench.results_file import load_run
from triton_ops.tools.cli.terminal import new_console, new_table, refusing_bad_input, say

_SHOWN_WHOLE, _SHOWN_OF_EACH = 20, 10


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD.json", help="Results of `triton-ops bench`.")],
    new: Annotated[Path, typer.Argument(metavar="NEW.json", help="Later ones.")],
    fail_if_slower: Annotated[
        float | None, typer.Option(metavar="PCT", help="Exit with 1 if a case broke, or takes over PCT percent longer.")
    ] = None,
    show_all: Annotated[bool, typer.Option("--all", help="List every case, not only the largest changes.")] = False,
) -> None:
    """Say how many cases got faster or slower, given the noise of both runs, and list the largest changes."""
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
    counts = collections.Counter(each.verdict for each in changes)
    say(console, ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict]))
    if ratios:
        say(console, f"Change in time, geometric mean: {statistics.geometric_mean(ratios) - 1:+.1%}")
    failures = 0 if fail_if_slower is None else sum(each.is_regression(fail_if_slower) for each in changes)
    if failures:
        say(console, f"Broken, or more than {fail_if_slower:g}% slower: {failures}")
    shown = changes if show_all else _worth_showing(changes)
    if shown:
        console.print(_table(shown))
    if len(shown) < len(changes):
        say(console, f"--all lists the other {len(changes) - len(shown)} cases too.")
    raise typer.Exit(1 if failures else 0)


def _worth_showing(changes: Sequence[Change]) -> list[Change]:
    """The worst verdicts first, and of each the largest changes."""
    shown, by_size = [], sorted(changes, key=lambda each: -abs(math.log(each.ratio or 1)))
    for verdict in VERDICTS:
        most = None if len(changes) <= _SHOWN_WHOLE else _SHOWN_OF_EACH * (verdict not in ("same", "not timed"))
        shown += [each for each in by_size if each.verdict == verdict][:most]
    return shown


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
