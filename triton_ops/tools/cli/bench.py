"""`triton-ops bench`."""

import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from triton_ops.tools.bench.case import BASELINES
from triton_ops.tools.bench.results import Result, Run, mean_lead
from triton_ops.tools.bench.results_file import check_writable
from triton_ops.tools.cli import gpus
from triton_ops.tools.cli.bench_cases import built_in_cases, own_cases, saved_cases, with_baselines
from triton_ops.tools.cli.bench_run import run_cases
from triton_ops.tools.cli.calls import Lists, describing_calls
from triton_ops.tools.cli.terminal import new_console, new_table, refusing_bad_input, say
from triton_ops.tuning.data import CHOICE_KINDS, DATA_KINDS, IGNORED_LABELS
from triton_ops.tuning.notation import FlagValues
from triton_ops.tuning.sweeps.worker import MAX_TIMEOUT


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
            again = " in a first timing, so each baseline was timed apart" * (result.status == "exact")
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


@describing_calls
def bench(
    flags: FlagValues,
    op: Annotated[
        str | None, typer.Argument(help="For your own calls: topk, moe_route, add, ... With --from it keeps that op's.")
    ] = None,
    lists: Lists = None,
    input: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Top-k of a tensor that torch.save wrote. Its --k is 50."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Run a few workloads. With no GPU, only check.")] = False,
    suite: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="workloads, hard-data, grid (of many sizes), or all. [default: workloads]"),
    ] = None,
    families: Annotated[
        list[str] | None,
        typer.Option(
            "--op",
            metavar="NAME",
            help="Run only topk, thresholds, fused (the training ops), products, head, experts, attention, "
            "elementwise or fuse.",
        ),
    ] = None,
    workload: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run only this one. Repeatable.")] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND",
            help=f"{', '.join(DATA_KINDS)}; for attention {' or '.join(CHOICE_KINDS)}; "
            f"for the cross-entropy {IGNORED_LABELS}; or all. Repeatable.",
        ),
    ] = None,
    backward: Annotated[
        bool, typer.Option("--backward", help="Time every workload, or the --input, with its backward pass too.")
    ] = False,
    baselines: Annotated[
        list[str] | None,
        typer.Option("--baseline", metavar="NAME", help=f"Time only this one of {', '.join(BASELINES)}. Repeatable."),
    ] = None,
    output: Annotated[Path, typer.Option(dir_okay=False, help="The JSON file.")] = Path("triton-ops-bench.json"),
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For one check, baseline or timing. 0 runs all in this process.")
    ] = 600,
) -> None:
    """Check each result against the reference, then time it beside torch, torch.compile and installed peers.

    It runs the built-in workloads, or your own calls: an op and its --shape, a list --from FILE, or an --input. After
    an interruption, the same command goes on where it stopped. Exits with 1 if a result is wrong, or a case failed or
    ran out of memory.
    """
    if (device := gpus.local_device()) is None:
        # Triton reads this variable when it is imported, which has already happened in this process.
        restart = [sys.executable, "-m", "triton_ops", *sys.argv[1:]]
        raise typer.Exit(subprocess.run(restart, env={**os.environ, "TRITON_INTERPRET": "1"}, check=False).returncode)

    with refusing_bad_input():
        if not 0 <= timeout <= MAX_TIMEOUT:
            raise ValueError(f"--timeout must be from 0 to {MAX_TIMEOUT} seconds, not {timeout:g}")
        if input:
            others = {"an op": op, "--from": lists, "--suite": suite, "--op": families, "--workload": workload}
            _refuse_with("--input", {**others, "--data": data})
            cases = saved_cases(input, flags, backward)
        elif op or flags or lists:
            if not op and families and len(families) == 1:
                op = families.pop()
            _refuse_with("a call of your own", {"--suite": suite, "--op": families, "--workload": workload})
            cases = own_cases(op, flags, lists or [], data or [], device)
        else:
            cases = built_in_cases(suite or [], families or [], workload or [], data or [], quick, backward)
        cases = with_baselines(cases, baselines or [])
        _check_output(output, {"--input": [input] if input else [], "--from": lists or []})

    try:
        run = run_cases(cases, device, output, timeout, input)
    except KeyboardInterrupt:
        say(new_console(stderr=True), "Interrupted. The same command goes on where this one stopped.")
        raise typer.Exit(130) from None
    console = new_console()
    print_run(run, console)
    say(console, f"Results are in {output}")
    raise typer.Exit(any(result.status != "exact" for result in run.results))


def _refuse_with(chosen: str, others: dict[str, object]) -> None:
    for name in filter(others.get, others):
        raise ValueError(f"{chosen} and {name} both say what to run, so give one or the other")


def _check_output(output: Path, sources: dict[str, list[Path]]) -> None:
    """Fails now rather than after the run."""
    for option, paths in sources.items():
        if output.exists() and any(map(output.samefile, paths)):
            raise ValueError(f"--output {output} is the {option} file")
    check_writable(output)
