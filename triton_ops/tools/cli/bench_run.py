"""Takes `triton-ops bench` through its cases, from where an interrupted run of them stopped."""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from triton_ops.tools.bench.case import Case
from triton_ops.tools.bench.measurement import measure
from triton_ops.tools.bench.peers import imported_versions
from triton_ops.tools.bench.results import OURS, Run, printable
from triton_ops.tools.bench.results_file import keep_earlier_results, load_run, save_run
from triton_ops.tools.bench.resuming import identity_of, interrupted
from triton_ops.tools.bench.runner import Runner, StepError
from triton_ops.tools.cli.bench_cases import tiny_calls
from triton_ops.tools.cli.terminal import new_console, refusing_bad_input, say
from triton_ops.tuning.timing import copy_tb_per_s, wall_microseconds


def run_cases(cases: Sequence[Case], device: torch.device, output: Path, timeout: float, input: Path | None) -> Run:
    """With no GPU no baseline runs, so nothing needs a worker."""
    timed, log = device.type == "cuda", new_console(stderr=True)
    run = Run(torch.cuda.get_device_name(device) if timed else None)
    tensor = input and (str(input), input.stat().st_size, input.stat().st_mtime_ns)
    run.unfinished = identity_of(run, tensor, [(case.about, sorted(case.baselines)) for case in cases])
    if earlier := interrupted(output, run, load_run):
        run = earlier
        say(log, f"Resuming after {len(run.results)} of {len(cases)} cases. To start again, delete {output}")
    else:
        with refusing_bad_input():
            if copy := keep_earlier_results(output, load_run):
                say(log, f"The earlier results of {output} are kept in {copy}")
    with contextlib.closing(Runner(timeout if timed else 0)) as runner:
        with contextlib.suppress(StepError):  # each case will then say what is wrong
            run.copy_tb_per_s = run.copy_tb_per_s or (runner.run(copy_tb_per_s, device) if timed else None)
        _measure_the_rest(run, cases, device, runner, output)
        implementations = {OURS, *(name for case in cases for name in case.baselines)}
        for op in dict.fromkeys(case.op for case in cases) if timed else ():
            try:
                run.wall_us |= runner.run(_host_times, op, implementations, device)
            except StepError as error:
                say(log, f"The tiny calls of {op} have no times, because they failed with {error}")
    run.unfinished = None
    save_run(run, output)
    return run


def _measure_the_rest(run: Run, cases: Sequence[Case], device: torch.device, runner: Runner, output: Path) -> None:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # No refresh thread, because it would disturb the wall times.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as progress:
        task = progress.add_task("", total=len(cases), completed=len(run.results))
        for case in cases[len(run.results) :]:
            progress.update(task, description=escape(printable(case.name)), refresh=True)
            run.results.append(measure(case, device, run.gpu is not None, runner))
            with contextlib.suppress(StepError):
                run.versions.update(runner.run(imported_versions))
            save_run(run, output)
            progress.advance(task)
        progress.update(task, description="done")


def _host_times(op: str, implementations: Collection[str], device: torch.device) -> dict[str, dict[str, float]]:
    times = {}
    for title, calls in tiny_calls(op, device).items():
        wanted = {name: call for name, call in calls.items() if name in implementations}
        times[title] = dict(zip(wanted, wall_microseconds(list(wanted.values())), strict=True))
    return times
