"""The calls that a user names, for `tune` and `bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from triton_ops.autotune.suites import suite
from triton_ops.configs.notation import Flags
from triton_ops.configs.shape_list import read_calls
from triton_ops.configs.space import Call
from triton_ops.ops.tuning import calls_of, parse_line, space_of
from triton_ops.perf.subjects import subject_of

_MAX_INTERPRETED_ELEMENTS = 2**16

Lists = Annotated[
    list[Path] | None, typer.Option("--from", metavar="FILE", help="A list of calls, as record_shapes writes it.")
]


def chosen_calls(op: str | None, flags: Flags, lists: Sequence[Path], suites: Sequence[str] = ()) -> list[Call]:
    """Those that the flags describe, then the listed ones. Of these, an op keeps only its own."""
    op = op and op.strip().lower()
    if flags and not op:
        raise ValueError(f"--{next(iter(flags))} needs an op before it, such as topk")
    listed = [call for name in suites for call in suite(name.strip().lower())]
    listed += [call for path in lists for call in read_calls(path, parse_line)]
    if op and listed:
        space_of(op)
        if not (listed := [call for call in listed if call.op == op]):
            raise ValueError(f"{'--suite and --from give' if suites else '--from gives'} no call of {op}")
    return [*(calls_of(op, flags) if op and (flags or not listed) else ()), *listed]


def check_interpretable(calls: Sequence[Call], device: torch.device) -> None:
    for call in calls if device.type == "cpu" else ():
        if subject_of(call).elements > _MAX_INTERPRETED_ELEMENTS:
            raise ValueError(f"in Triton's interpreter the limit is {_MAX_INTERPRETED_ELEMENTS} elements: {call}")
