"""`triton-ops tune`."""

import contextlib
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer

from triton_ops.autotune.ledger import Ledger
from triton_ops.autotune.subjects import subject_of
from triton_ops.autotune.suites import suite as suite_named
from triton_ops.autotune.sweep import Report, sweep
from triton_ops.autotune.worker import Failure
from triton_ops.cli import options
from triton_ops.cli.tune_output import TuneOutput, print_dry_run
from triton_ops.configs.files import StoreError
from triton_ops.configs.folders import FOLDER_VARIABLE, writable_folder
from triton_ops.configs.notation import Flags, parse_int
from triton_ops.configs.shape_list import read_calls
from triton_ops.configs.space import Call
from triton_ops.ops.tuning import calls_of, parse_line, space_of
from triton_ops.runtime.device import DEFAULT_MULTIPROCESSORS, Gpu, gpu_of

_MAX_INTERPRETED_ELEMENTS = 2**16
_MAX_TIMEOUT = 86400


class _Place(NamedTuple):
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


@options.describing_calls
def tune(
    flags: Flags,
    op: Annotated[
        str | None,
        typer.Argument(help="topk, moe_route, add, ... With --suite or --from it keeps that op's calls only."),
    ] = None,
    suite: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="workloads, common, or one workload of the benchmark.")
    ] = None,
    lists: Annotated[
        list[Path] | None, typer.Option("--from", metavar="FILE", help="A list of calls, as record_shapes writes it.")
    ] = None,
    budget: Annotated[float | None, typer.Option(metavar="SECONDS", help="Start nothing new after this long.")] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For one compilation or one run.")] = 60,
    force: Annotated[bool, typer.Option("--force", help="Tune again what is already stored.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be tuned. Needs no GPU.")] = False,
    gpu: options.GpuName = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Print every candidate.")] = False,
) -> None:
    """Find the fastest config for each call, and store it for later runs.

    Repeat --shape, --k, --dtype or --dim to tune every combination. Each result is saved at once, and the same command
    goes on where it stopped. Exits with 1 if a call could not be tuned.
    """
    with options.refusing_bad_input():
        _check_seconds(budget, timeout)
        calls = _chosen_calls(op and op.strip().lower(), flags, suite or [], lists or [])
        place = _place_in_torchrun()
        device = options.local_device(place.local_rank)
        target = _target(device, gpu, dry_run)
        ledger = Ledger(writable_folder(), target)
        # Shared out first, because a rank that starts later sees more in the store.
        calls = ledger.distinct(calls)[place.rank :: place.ranks]
        try:
            finished = {} if force else ledger.finished(calls)
            remaining = [call for call in calls if call not in finished]
            if device is None or dry_run:
                return print_dry_run(calls, finished, target, verbose)
            _check_interpretable(remaining, device)
            ledger.check_writable(remaining)
        except StoreError as error:
            raise StoreError(f"{error}. Nothing was changed; mend it, or set {FOLDER_VARIABLE} elsewhere") from None

    output = TuneOutput(calls, finished, ledger, verbose, place.rank, place.ranks)
    cores = len(os.sched_getaffinity(0)) // max(place.local_ranks, 1)
    seconds = budget or math.inf
    reports = sweep(remaining, device, budget=seconds, timeout=timeout, cores=cores, on_progress=output.progress)
    with output.running(seconds), contextlib.closing(reports):
        status = _save_all(reports if remaining else (), ledger, output)
    output.print_summary()
    # torchrun would answer one rank's failure by stopping the others.
    raise typer.Exit(status or (output.has_failures and place.ranks == 1))


def _save_all(reports: Iterable[Report], ledger: Ledger, output: TuneOutput) -> int:
    """The exit status."""
    try:
        for report in reports:
            output.add(report, ledger.save(report))
    except KeyboardInterrupt:
        return 130
    except (StoreError, Failure) as error:
        output.note(f"Error: {error}" if isinstance(error, StoreError) else f"Error: starting on the GPU {error}")
        return 1
    return 0


def _target(device: torch.device | None, name: str | None, dry_run: bool) -> Gpu:
    if name is not None and not dry_run:
        raise ValueError("--gpu goes with --dry-run: a sweep measures the GPU that is here")
    if device is None and not dry_run:
        raise ValueError("there is no GPU to measure; --dry-run needs none")
    if name is not None:
        return options.named_gpu(name)
    return gpu_of(device) if device else Gpu("an unnamed GPU", DEFAULT_MULTIPROCESSORS)


def _check_seconds(budget: float | None, timeout: float) -> None:
    if budget is not None and not budget > 0:
        raise ValueError(f"--budget must be above 0 seconds, not {budget:g}")
    if not 0 < timeout <= _MAX_TIMEOUT:
        raise ValueError(f"--timeout must be above 0 and at most {_MAX_TIMEOUT} seconds, not {timeout:g}")


def _chosen_calls(op: str | None, flags: Flags, suites: Sequence[str], lists: Sequence[Path]) -> list[Call]:
    if not (op or suites or lists):
        raise ValueError("say what to tune: an op and its --shape, a --suite NAME, or a list --from FILE")
    if flags and not op:
        raise ValueError(f"--{next(iter(flags))} needs an op before it, such as topk")
    listed = [call for name in suites for call in suite_named(name.strip().lower())]
    listed += [call for path in lists for call in read_calls(path, parse_line)]
    if op and listed:
        space_of(op)
        if not (listed := [call for call in listed if call.op == op]):
            raise ValueError(f"--suite and --from give no call of {op}")
    return [*(calls_of(op, flags) if op and (flags or not listed) else ()), *listed]


def _place_in_torchrun() -> _Place:
    """The ranks meet only in the store."""
    alone = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    place = _Place(*(parse_int(name, os.environ.get(name, value)) for name, value in alone.items()))
    if not 0 <= place.rank < place.ranks:
        raise ValueError(f"the environment has RANK={place.rank}, which is no rank of WORLD_SIZE={place.ranks}")
    return place


def _check_interpretable(calls: Sequence[Call], device: torch.device) -> None:
    for call in calls if device.type == "cpu" else ():
        if subject_of(call, DEFAULT_MULTIPROCESSORS).elements > _MAX_INTERPRETED_ELEMENTS:
            raise ValueError(f"with TRITON_INTERPRET=1 the limit is {_MAX_INTERPRETED_ELEMENTS} elements: {call}")
