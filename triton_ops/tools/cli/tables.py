"""A benchmark run, for the terminal."""

from collections.abc import Iterator
from dataclasses import replace

from rich.console import Console
from rich.table import Table
from rich.text import Text

from triton_ops.tools.bench.results import Result, Run, mean_lead
from triton_ops.tools.cli.terminal import new_table, say


def print_run(run: Run, console: Console) -> None:
    for op in dict.fromkeys(result.op for result in run.results):
        results = [result for result in run.results if result.op == op]
        console.print(_table(op, results))
        for line in _remarks(replace(run, results=results), op):
            say(console, line)
        console.print()
    if run.gpu:
        console.print(f"Times are GPU time per call, on {run.gpu}. Speed-ups are over the fastest baseline.")
    else:
        console.print("Nothing was timed: the kernels ran in Triton's interpreter, not on a GPU.")


def _remarks(run: Run, op: str) -> Iterator[str]:
    for result in run.results:
        if result.error:
            again = " in a first timing, which passed when it was repeated" * (result.status == "exact")
            yield f"{result.name} failed with {result.error}{again}"
        for name, error in result.baseline_errors.items():
            yield f"{result.name} has no time for {name}, which failed with {error}"
    for group, results in run.compared().items():
        losses = sum(result.lead < 1 for result in results)
        yield f"{group}: {mean_lead(results):.2f}x in geometric mean, slower in {losses} of {len(results)}"
    for title, wall in run.wall_us.items():
        if title.partition(",")[0] == op:
            times = ", ".join(f"{us:.1f} µs for {name}" for name, us in wall.items())
            yield f"{title}: wall time on a tiny input is {times}"


def _table(op: str, results: list[Result]) -> Table:
    figures = [_figures(result) for result in results]
    headings = list(dict.fromkeys(heading for each in sorted(figures, key=len, reverse=True) for heading in each))
    rows: list[list[str | Text]] = []
    for result, cells in zip(results, figures, strict=True):
        status = Text(result.status, style="" if result.status == "exact" else "bold red")
        rows.append([result.name, result.summary, status, *(cells.get(heading, "") for heading in headings)])
    return new_table([op, "input", "result"], headings, rows)


def _figures(result: Result) -> dict[str, str]:
    """Gives a result's figures by their heading."""
    if not result.gpu_us:
        return {}
    return {
        **{f"{name} µs": f"{us:.1f}" for name, us in result.gpu_us.items()},
        "speed-up": f"{result.lead:.2f}x" if len(result.gpu_us) > 1 else "",
        "TB/s": f"{result.tb_per_s:.2f}" if result.tb_per_s else "",
        **{f"{name} MB": f"{nbytes / 1e6:.1f}" for name, nbytes in result.peak_bytes.items()},
    }
