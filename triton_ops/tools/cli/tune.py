"""`triton-ops tune`."""

import contextlib
import math
import os
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import torch
import typer

from triton_ops.core.gpu import UNNAMED_GPU, Gpu, gpu_of
from triton_ops.tools.cli import gpus
from triton_ops.tools.cli.calls import Lists, check_interpretable, chosen_calls, describing_calls
from triton_ops.tools.cli.terminal import refusing_bad_input
from triton_ops.tools.cli.tune_output import TuneOutput, print_dry_run
from triton_ops.tuning.folders import FOLDER_VARIABLE, writable_folder
from triton_ops.tuning.notation import FlagValues, parse_int
from triton_ops.tuning.store import StoreError
from triton_ops.tuning.sweeps.ledger import Ledger
from triton_ops.tuning.sweeps.sweep import Report, sweep
from triton_ops.tuning.sweeps.worker import MAX_TIMEOUT, Failure


class _Place(NamedTuple):
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


@describing_calls
def tune(
    flags: FlagValues,
    op: Annotated[
        str | None,
        typer.Argument(help="topk, moe_route, add, ... With --suite or --from it keeps that op's calls only."),
    ] = None,
    suite: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="workloads, thresholds, products, head, experts, attention, common, or one workload of the benchmark.",
        ),
    ] = None,
    lists: Lists = None,
    budget: Annotated[float | None, typer.Option(metavar="SECONDS", help="Start nothing new after this long.")] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For one compilation or one run.")] = 60,
    force: Annotated[bool, typer.Option("--force", help="Tune again what is already stored.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be tuned. Needs no GPU.")] = False,
    gpu: gpus.GpuName = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Print every candidate.")] = False,
) -> None:
    """Find the fastest config for each call, and store it for later runs.

    Repeat --shape, --k, --dtype or --dim to tune every combination. Each result is saved at once, and the same command
    goes on where it stopped. Exits with 1 if a call could not be tuned.
    """
    with refusing_bad_input():
        _check_seconds(budget, timeout)
        if not (op or suite or lists):
            raise ValueError("say what to tune: an op and its --shape, a --suite NAME, or a list --from FILE")
        calls = chosen_calls(op, flags, lists or [], suite or [])
        for call in (each for each in calls if not each.takes_config()):
            raise ValueError(f"{call} takes no config, so there is nothing to tune")
        place = _place_in_torchrun()
        device = gpus.local_device(place.local_rank)
        target = _target(device, gpu, dry_run)
        ledger = Ledger(writable_folder(), target)
        # Shared out first, because a rank that starts later sees more in the store.
        calls = ledger.distinct(calls)[place.rank :: place.ranks]
        try:
            finished = {} if force else ledger.finished(calls)
            remaining = [call for call in calls if call not in finished]
            if device is None or dry_run:
                return print_dry_run(calls, finished, target, verbose)
            check_interpretable(remaining, device)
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
        return gpus.named_gpu(name)
    return gpu_of(device) if device else UNNAMED_GPU


def _check_seconds(budget: float | None, timeout: float) -> None:
    if budget is not None and not budget > 0:
        raise ValueError(f"--budget must be above 0 seconds, not {budget:g}")
    if not 0 < timeout <= MAX_TIMEOUT:
        raise ValueError(f"--timeout must be above 0 and at most {MAX_TIMEOUT} seconds, not {timeout:g}")


def _place_in_torchrun() -> _Place:
    """The ranks meet only in the store."""
    alone = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    place = _Place(*(parse_int(name, os.environ.get(name, value)) for name, value in alone.items()))
    if not 0 <= place.rank < place.ranks:
        raise ValueError(f"the environment has RANK={place.rank}, which is no rank of WORLD_SIZE={place.ranks}")
    return place
