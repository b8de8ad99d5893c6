"""`triton-ops bench`."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from triton_ops.cli.saved_tensor import load_tensor
from triton_ops.cli.tables import print_run
from triton_ops.cli.terminal import new_console, say
from triton_ops.ops.topk.checks import check_types, result_shape
from triton_ops.perf import chain_workloads, elementwise_workloads, fused_workloads, topk_grid, topk_workloads
from triton_ops.perf.case import Case, measure
from triton_ops.perf.data import DATA_KINDS
from triton_ops.perf.results import Run
from triton_ops.perf.timing import copy_tb_per_s, wall_microseconds
from triton_ops.runtime.device import INTERPRETED

_TINY_CALLS = {
    "topk": topk_workloads.tiny_calls,
    "fused": fused_workloads.tiny_calls,
    "elementwise": elementwise_workloads.tiny_calls,
    "fuse": chain_workloads.tiny_calls,
}

# What the interpreter gets through in about a minute.
_MAX_INTERPRETED_ROWS = 128
_MAX_INTERPRETED_ELEMENTS = 2**20


def bench(
    quick: Annotated[bool, typer.Option("--quick", help="Run a few workloads. With no GPU, only check.")] = False,
    suite: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="workloads, or the grid of top-k sizes. [default: workloads]"),
    ] = None,
    op: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run only topk, fused (the training ops), elementwise or fuse."),
    ] = None,
    workload: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run only this one. Repeatable.")] = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="KIND", help=f"For topk: {', '.join(DATA_KINDS)}, or all. Repeatable.")
    ] = None,
    input: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Time a tensor that torch.save wrote.")
    ] = None,
    k: Annotated[int | None, typer.Option("--k", min=1, help="With --input: how many to take. [default: 50]")] = None,
    dim: Annotated[int | None, typer.Option(help="With --input: the dimension. [default: -1]")] = None,
    smallest: Annotated[bool, typer.Option("--smallest", help="With --input: largest=False.")] = False,
    unsorted: Annotated[bool, typer.Option("--unsorted", help="With --input: sorted=False.")] = False,
    output: Annotated[Path, typer.Option(dir_okay=False, help="The JSON file.")] = Path("triton-ops-bench.json"),
) -> None:
    """Check each result against the reference, then time it beside torch.

    Exits with 1 if a result is wrong, or a case failed or ran out of memory.
    """
    if not INTERPRETED and not torch.cuda.is_available():
        # Triton reads this variable when it is imported, which has already happened in this process.
        restart = [sys.executable, "-m", "triton_ops", *sys.argv[1:]]
        raise typer.Exit(subprocess.run(restart, env={**os.environ, "TRITON_INTERPRET": "1"}, check=False).returncode)

    device = torch.device("cpu" if INTERPRETED else "cuda")
    if input is None:
        if k is not None or dim is not None or smallest or unsorted:
            raise typer.BadParameter("--k, --dim, --smallest and --unsorted describe an --input, and none was given")
        cases = _built_in_cases(quick, suite, op, workload, data)
    elif suite or op or workload or data:
        raise typer.BadParameter(
            "it replaces --suite, --op, --workload and --data, so give one or the other", param_hint="--input"
        )
    else:
        cases = [_own_case(input, device, k, -1 if dim is None else dim, not smallest, not unsorted)]
    _check_output(output, input)

    run = _run(cases, device, output)
    console = new_console()
    print_run(run, console)
    say(console, f"Results are in {output}")
    raise typer.Exit(any(result.status != "exact" for result in run.results))


def _built_in_cases(
    quick: bool, suites: list[str] | None, ops: list[str] | None, names: list[str] | None, data: list[str] | None
) -> list[Case]:
    if INTERPRETED and not quick:
        raise typer.BadParameter("there is no GPU to time on; --quick checks the kernels without one")
    few, timed, kinds = quick and not names, not INTERPRETED, _chosen("--data", data or ["randn"], DATA_KINDS)
    wanted_ops = _chosen("--op", ops or ["all"], list(_TINY_CALLS))
    by_suite = {
        "workloads": [
            *topk_workloads.cases(few, timed, kinds),
            *fused_workloads.cases(few, timed),
            *elementwise_workloads.cases(few, timed),
            *chain_workloads.cases(few, timed),
        ],
        "grid": topk_grid.cases(quick, timed, kinds),
    }
    wanted_suites = _chosen("--suite", suites or ["workloads"], list(by_suite))
    cases = [case for name in wanted_suites for case in by_suite[name] if case.op in wanted_ops]
    if not cases:
        raise typer.BadParameter("the grid has only topk", param_hint="--op")
    wanted = _chosen("--workload", names or ["all"], list(dict.fromkeys(case.name for case in cases)))
    return [case for case in cases if case.name in wanted]


def _chosen(option: str, typed: list[str], known: Sequence[str]) -> Sequence[str]:
    names = [name.strip().lower() for name in typed]
    for name in names:
        if name not in (*known, "all"):
            raise typer.BadParameter(f"{name!r} is not one of {', '.join(known)}, or all", param_hint=option)
    return known if "all" in names else list(dict.fromkeys(names))


def _own_case(path: Path, device: torch.device, k: int | None, dim: int, largest: bool, sorted: bool) -> Case:
    tensor = load_tensor(path, device)
    try:
        check_types(tensor, largest, sorted)
        result_shape(tensor.shape, tensor.dtype, k or 1, dim)
    except (RuntimeError, IndexError) as error:
        raise typer.BadParameter(f"{path}: {error}") from None
    n = tensor.shape[dim]
    if INTERPRETED and (tensor.numel() > _MAX_INTERPRETED_ELEMENTS or tensor.numel() // n > _MAX_INTERPRETED_ROWS):
        limit = f"{_MAX_INTERPRETED_ROWS} rows and {_MAX_INTERPRETED_ELEMENTS} elements"
        raise typer.BadParameter(f"with no GPU the limit is {limit}, and {path} has shape {list(tensor.shape)}")
    return topk_workloads.Workload(
        path.name, tuple(tensor.shape), k or min(50, n), tensor.dtype, sorted, dim, largest
    ).case(tensor)


def _check_output(output: Path, input: Path | None) -> None:
    """Fails now rather than after the run."""
    if input and output.exists() and output.samefile(input):
        raise typer.BadParameter(f"{output} is the --input file", param_hint="--output")
    try:
        output.open("a").close()
    except OSError as error:
        raise typer.BadParameter(f"cannot write {output}: {error.strerror}", param_hint="--output") from None


def _run(cases: Sequence[Case], device: torch.device, output: Path) -> Run:
    run = Run(gpu=None if INTERPRETED else torch.cuda.get_device_name(device))
    run.copy_tb_per_s = copy_tb_per_s(device) if run.gpu else None
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # No refresh thread, because it would disturb the wall times.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as progress:
        task = progress.add_task("", total=len(cases))
        for case in cases:
            progress.update(task, description=escape(case.name), refresh=True)
            run.results.append(measure(case, device, timed=not INTERPRETED))
            run.save(output)
            progress.advance(task)
        progress.update(task, description="done")
    if run.gpu:
        for op in dict.fromkeys(case.op for case in cases):
            calls = _TINY_CALLS[op](device)
            run.wall_us[op] = dict(zip(calls, wall_microseconds(list(calls.values())), strict=True))
        run.save(output)
    return run
