"""`triton-ops report` and `triton-ops compare`, which read results files."""

import collections
import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from triton_ops.tools.bench.comparison import VERDICTS, Change, changes_between
from triton_ops.tools.bench.report.beside import shared_workloads
from triton_ops.tools.bench.results import Run
from triton_ops.tools.bench.results_file import load_run, load_training
from triton_ops.tools.cli.terminal import new_console, new_table, refusing_bad_input, say


def report(
    results: Annotated[Path, typer.Argument(metavar="RESULTS.json", help="Results of `triton-ops bench`.")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .html or a .md file. [default: RESULTS.html]")
    ] = None,
    training: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Results of `python bench/training`, to open the report with.")
    ] = None,
    beside: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Results from another GPU, to show beside the same workloads.")
    ] = None,
) -> None:
    """Write a benchmark run as one HTML page, or as Markdown with SVG charts. Needs no GPU."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # its notes on fonts and caches, which begin on import
    from triton_ops.tools.bench.report import content, pages

    with refusing_bad_input():
        run, output = load_run(results), output or results.with_suffix(".html")
        write = {".html": pages.write_html, ".md": pages.write_markdown}.get(output.suffix.lower())
        if write is None:
            raise ValueError(f"--output must end in .html or .md, which {output} does not")
        loops, other = load_training(training) if training else None, load_run(beside) if beside else None
        if other and not shared_workloads(run, other):
            raise ValueError(f"--beside {beside} has none of the workloads that {results} timed")
        if output.exists() and any(map(output.samefile, filter(None, (results, training, beside)))):
            raise ValueError(f"--output {output} is the results file")
        try:
            write(pages.TITLE.format(run.gpu or "no GPU"), content.sections_of(run, loops, other), output)
        except OSError as error:
            raise ValueError(f"cannot write {error.filename}: {error.strerror}") from None
    say(new_console(), f"The report is in {output}")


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
