"""`triton-ops explain`."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import typer

from triton_ops.core.gpu import Gpu, gpu_of
from triton_ops.tools.cli import gpus
from triton_ops.tools.cli.calls import describing_calls
from triton_ops.tools.cli.terminal import new_console, refusing_bad_input, say
from triton_ops.tuning.calls import calls_of
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.folders import folders
from triton_ops.tuning.index import Stored
from triton_ops.tuning.lookup import choose
from triton_ops.tuning.notation import FlagValues
from triton_ops.tuning.space import config_text, encode
from triton_ops.tuning.store import folder_name

_MOST_STEPS = 32


@describing_calls
def explain(
    flags: FlagValues, op: Annotated[str, typer.Argument(help="topk, moe_route, add, ...")], gpu: gpus.GpuName = None
) -> None:
    """Print the plan that a call gets, and where its config comes from."""
    with refusing_bad_input():
        calls, device = calls_of(op.strip().lower(), flags), gpus.local_device()
        if gpu is not None:
            target = gpus.named_gpu(gpu)
        elif device:
            target = gpu_of(device)
        else:
            known = ", ".join(repr(each.name) for each in gpus.stored_gpus().values()) or "none"
            raise ValueError(f"there is no GPU here, so name one with --gpu. Those with stored configs: {known}")
    console = new_console()
    for call in calls:
        for line in _explanation(call, target):
            say(console, line)


def _explanation(call: OpCase, gpu: Gpu) -> Iterator[str]:
    space, problem = call.space, call.problem(gpu)
    plan, stored = choose(call, gpu)
    yield str(call)
    yield f"  GPU:     {gpu.name}, planned for {gpu.multiprocessors} multiprocessors"
    yield f"  Config:  {config_text(plan.config)}"
    if stored:
        yield from _origin(stored, is_own=stored.is_for(call.function, space.key_of(problem)))
    elif folder_name(gpu.name) in gpus.stored_gpus():
        yield "  From:    the heuristic, because no usable entry is near"
    else:
        yield "  From:    the heuristic, because nothing is stored for this GPU"
    yield f"  Scratch: {plan.scratch_bytes} bytes"
    lines = list(map(str, plan.steps))
    if len(lines) > _MOST_STEPS:  # a matmul by row chunks or slices repeats the same few
        lines = [f"{line} ({count} times)" if count > 1 else line for line, count in Counter(lines).items()]
    for number, line in enumerate(lines):
        yield f"  {'' if number else 'Steps:':8} {line}"
    yield f"  Pin it:  triton_ops.pin_config({call.function!r}, {encode(plan.config)})"


def _origin(stored: Stored, is_own: bool) -> Iterator[str]:
    entry = stored.entry
    source = next(name for name, folder in folders().items() if stored.path.is_relative_to(folder))
    which = "its own entry" if is_own else f"its nearest neighbour, {entry.call}"
    yield f"  From:    {which}" + ("" if entry.config else ", where nothing beat the heuristic")
    if other := stored.other_gpu:
        model = f"another {other.architecture} model, with {other.multiprocessors} multiprocessors"
        yield f"  Tuned:   on {other.name}, {model}"
    yield f"  File:    {stored.path} ({source})"
    default = f"; the default took {entry.default_us:g} µs" if entry.config and entry.default_us else ""
    yield f"  Entry:   {entry.us:g} ± {entry.noise_us:g} µs with Triton {entry.triton}{default}"
