"""`triton-ops profile`."""

import contextlib
import functools
import io
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, TextIO

import typer
from rich.console import Console
from rich.table import Table

from triton_ops import record_shapes
from triton_ops.tools.cli.run import Arguments, Script, check_script, refusing_a_bad_list, run_as_main
from triton_ops.tools.cli.terminal import new_console, new_table, say
from triton_ops.tools.profile.gains import Gain, gains_in
from triton_ops.tools.profile.steps import Profile, profile_steps

_HOST_BOUND_BELOW = 0.8  # the share of a step in which the GPU works
_LEAST_GAIN = 0.01  # of a step, which varies by as much from run to run
_MOST_ROWS = 30


def profile(
    context: typer.Context,
    script: Script,
    arguments: Arguments = None,
    steps: Annotated[int, typer.Option(min=1, max=100, metavar="N", help="The steps in each measurement.")] = 3,
    skip: Annotated[int, typer.Option(min=1, metavar="N", help="The steps that warm a GPU up first.")] = 3,
    record: Annotated[
        Path, typer.Option(dir_okay=False, metavar="FILE", help="List the calls there, for `tune` and `bench --from`.")
    ] = Path("triton-ops-shapes.txt"),
) -> None:
    """Run a few steps of an unchanged script, and show what triton-ops could replace in them and gain.

    The steps are counted by the script's optimiser, and the script is stopped after the last.
    """
    check_script(script, record)
    with refusing_a_bad_list(), contextlib.ExitStack() as recording:
        recording.enter_context(record_shapes(record))
        context.obj.append(
            functools.partial(_profile, script, arguments or [], skip, steps, record, recording.pop_all())
        )


def _profile(
    script: str, arguments: list[str], skip: int, steps: int, record: Path, recording: contextlib.ExitStack
) -> None:
    shown = record.expanduser().absolute()  # the script may change the folder
    output, errors = _own_copy(sys.stdout), _own_copy(sys.stderr)

    def report(found: Profile) -> str | None:
        """Prints the profile, or returns why there is none."""
        for stream in (sys.stdout, sys.__stdout__):
            with contextlib.suppress(AttributeError, ValueError, OSError):  # the script may have done anything to it
                stream.flush()  # type: ignore[union-attr]
        if fault := _why_unusable(found, skip, steps):
            return f"Error: {script} {fault}."
        gains = gains_in(found.nodes)
        for call in (each for gain in gains for each in (gain.call, gain.leaner) if each):
            call.announce()
        if os.environ.get("RANK", "0") == "0":
            print_profile(found, gains, console := new_console(file=output))
            if gains:
                say(console, f"The calls are in {shown}, for `triton-ops bench --from` and `tune --from`.")
        return None

    def report_before_exit(found: Profile) -> int:
        if error := report(found):
            print(error, file=errors, flush=True)
        return int(bool(error))

    with recording:
        error = report(
            profile_steps(functools.partial(run_as_main, script, arguments), skip, steps, report_before_exit)
        )
    if error:
        sys.stderr = errors
        sys.exit(error)


def _own_copy(stream: TextIO) -> TextIO:
    """Duplicates a standard stream, which the script may replace or close. One in memory has no descriptor."""
    with contextlib.suppress(io.UnsupportedOperation):
        return open(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors="replace")
    return stream


def _why_unusable(found: Profile, skip: int, steps: int) -> str | None:
    needed = 2 if found.wall_us is None else skip + 3 * steps
    if found.obstacle or found.seen_steps >= needed:
        return found.obstacle
    advice = "Lower --skip or --steps" if needed > 2 else "A step is a torch optimiser's `step()` in this process"
    return f"ended after {found.seen_steps} of the {needed} steps that a profile needs. {advice}"


def print_profile(found: Profile, gains: Sequence[Gain], console: Console) -> None:
    console.print()
    for line in _about_the_step(found):
        console.print(line)
    if not gains:
        console.print("No call in these steps is one that triton-ops replaces, so it has nothing to gain here.")
        return
    console.print(_table(found, gains[:_MOST_ROWS]))
    for line in _remarks(found, gains):
        console.print(line)


def _about_the_step(found: Profile) -> Iterator[str]:
    if found.wall_us is None:
        yield "Nothing was timed, because the script used no GPU."
        return
    if not found.is_timed:
        yield "Nothing was timed, because torch's profiler saw no work on the GPU."
        return
    busy = min(found.busy_us / found.wall_us, 1)
    yield f"A step takes {found.wall_us / 1000:.2f} ms, and the GPU works for {busy:.0%} of it."
    if busy < _HOST_BOUND_BELOW:
        yield (
            "It is bound by the host: the GPU waits for Python or for data. Saved GPU time may then gain nothing until"
            " the step gets a larger batch or is replayed from a CUDA graph. Replacing many of its ops still helps."
        )
    else:
        yield "It is bound by the GPU."
    if found.is_compiled:
        yield "The script uses torch.compile. The shares are those of eager steps, so its own gains will differ."


def _most_gain(found: Profile, saved_us: float) -> str:
    saved_us = saved_us / found.recorded_us * found.busy_us
    share = min(saved_us / (found.wall_us or math.inf), 1)
    return f"{saved_us / 1000:.2f} ms, {share:.0%} of the step" if share >= _LEAST_GAIN else "nothing"


def _table(found: Profile, gains: Sequence[Gain]) -> Table:
    def row(gain: Gain) -> list[str]:
        counts = [f"{gain.count / found.recorded_steps:.3g}", f"{gain.ops / len(found.nodes):.0%}"]
        timed = [f"{gain.gpu_us / found.recorded_us:.1%}", _most_gain(found, gain.saved_us)] if found.is_timed else []
        return [gain.replaces, str(gain.call), *counts, *timed]

    figures = ["calls a step", "of its ops", *(("of GPU time", "gains at most") if found.is_timed else ())]
    return new_table(["torch's", "ours"], figures, map(row, gains))


def _remarks(found: Profile, gains: Sequence[Gain]) -> Iterator[str]:
    if rest := gains[_MOST_ROWS:]:
        yield f"{len(rest)} more calls are not shown."
    if found.is_timed:
        yield f"All of them together gain at most: {_most_gain(found, sum(each.saved_us for each in gains))}."
    for leaner in dict.fromkeys(each.leaner.function for each in gains if each.leaner):
        yield f"{leaner} also takes in the linear layer before it. That saves the logits' memory, and seldom more time."
    if any(each.is_in_transformers for each in gains):
        yield (
            "These calls are in a model of transformers, so one line may switch them: triton_ops.patch(model). "
            "`triton-ops run --patch` does that for an unchanged script."
        )
