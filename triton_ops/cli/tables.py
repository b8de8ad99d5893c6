"""A benchmark run, for the terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from triton_ops.cli.terminal import new_table, say
from triton_ops.perf.case import OURS, Result
from triton_ops.perf.results import Run


def print_run(run: Run, console: Console) -> None:
    for op in dict.fromkeys(result.op for result in run.results):
        console.print(_table(op, [result for result in run.results if result.op == op]))
        for result in run.results:
            if result.op == op and result.error:
                say(console, f"{result.name} failed with {result.error.splitlines()[0]}")
        if speedup := run.mean_speedup(op):
            console.print(f"Speed-up over torch, geometric mean: {speedup:.2f}x")
        if losses := [result for result in run.results if result.op == op and (result.speedup or 1) < 1]:
            console.print(f"Slower than torch in {len(losses)} of these")
        if wall := run.wall_us.get(op):
            others = " and ".join(f"{time:.1f} µs for {name}" for name, time in wall.items() if name != OURS)
            console.print(f"Wall time on a tiny input: {wall[OURS]:.1f} µs, against {others}")
        console.print()
    if run.gpu:
        console.print(f"Times are GPU time per call, on {run.gpu}.")
    else:
        console.print("Nothing was timed: the kernels ran in Triton's interpreter, not on a GPU.")


def _table(op: str, results: list[Result]) -> Table:
    timed = list(dict.fromkeys(name for result in results for name in result.gpu_us))
    figures = [*(f"{name} µs" for name in timed), "speed-up", "TB/s"] if timed else []
    measured = list(dict.fromkeys(name for result in results for name in result.peak_bytes))
    figures += [f"{name} MB" for name in measured]
    rows: list[list[str | Text]] = []
    for result in results:
        cells = []
        if result.gpu_us:
            cells = [f"{result.gpu_us[name]:.1f}" for name in timed]
            cells += [f"{result.speedup:.2f}x", f"{result.tb_per_s:.2f}" if result.tb_per_s else ""]
            cells += [f"{result.peak_bytes[name] / 1e6:.1f}" for name in measured if result.peak_bytes]
        status = Text(result.status, style="" if result.status == "exact" else "bold red")
        rows.append([result.name, result.summary, status, *cells])
    return new_table([op, "input", "result"], figures, rows)
