"""The options with which a user names calls, for `tune`, `bench` and `explain`."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from triton_ops.tools.bench.suites import suite
from triton_ops.tuning.calls import calls_of, case_type, parse_line, space_of, tunable_ops
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.notation import Flag, FlagValues
from triton_ops.tuning.shape_list import read_calls

_MAX_INTERPRETED_ELEMENTS = 2**16


def _option(flag: str, help: str, is_switch: bool = False) -> Any:
    if is_switch:
        return Annotated[bool | None, typer.Option(f"--{flag}", help=help)]
    return Annotated[list[str] | None, typer.Option(f"--{flag}", metavar=flag.upper(), help=help)]


def _help(declared: Flag) -> str:
    users = [
        op.name if len(op.functions()) == 1 else f"{op.family} ops"
        for op in map(case_type, tunable_ops())
        if declared in op.flags
    ]
    default = declared.default[0] if isinstance(declared.default, tuple) else declared.default
    shown = "" if default is None or isinstance(default, bool | type) else f" [default: {default}]"
    return f"For {', '.join(sorted(users))}: {declared.help}{shown}"


def _call_options() -> dict[str, Any]:
    """Gives the options by the name of their parameter. The ops' own come from their descriptions."""
    options = {
        "shape": _option("shape", "Such as 4096x32768: the input, or an elementwise op's result."),
        "dtype": _option("dtype", "Such as bf16 or int64. [default: float32]"),
    }
    every_flag = sorted(
        dict.fromkeys(declared for op in map(case_type, tunable_ops()) for declared in op.flags),
        key=lambda declared: declared.name,
    )
    for flag, (*alike,) in itertools.groupby(every_flag, lambda declared: declared.name):
        options[flag.replace("-", "_")] = _option(flag, " ".join(map(_help, alike)), isinstance(alike[0].default, bool))
    return options


_CALL_OPTIONS = _call_options()
Lists = Annotated[
    list[Path] | None, typer.Option("--from", metavar="FILE", help="A list of calls, as record_shapes writes it.")
]


def describing_calls(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options that describe calls, and hands them to it as its parameter `flags`."""

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        given = {name.replace("_", "-"): arguments.pop(name) for name in _CALL_OPTIONS}
        flags = {
            name: [""] if values is True else [value.strip().lower() for value in values]
            for name, values in given.items()
            if values
        }
        command(flags=flags, **arguments)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "flags"]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _CALL_OPTIONS.items()
    ]
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (own[0], *added, *own[1:])]
    vars(with_options)["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


def chosen_calls(op: str | None, flags: FlagValues, lists: Sequence[Path], suites: Sequence[str] = ()) -> list[OpCase]:
    """Returns the calls that the flags describe, then the listed ones. Of these, an op keeps only its own."""
    op = op and op.strip().lower()
    if flags and not op:
        raise ValueError(f"--{next(iter(flags))} needs an op before it, such as topk")
    listed = [call for name in suites for call in suite(name.strip().lower())]
    listed += [call for path in lists for call in read_calls(path, parse_line)]
    if op and listed:
        space_of(op)
        if not (listed := [call for call in listed if call.function == op]):
            raise ValueError(f"{'--suite and --from give' if suites else '--from gives'} no call of {op}")
    return [*(calls_of(op, flags) if op and (flags or not listed) else ()), *listed]


def check_interpretable(calls: Sequence[OpCase], device: torch.device) -> None:
    for call in calls if device.type == "cpu" else ():
        if call.elements > _MAX_INTERPRETED_ELEMENTS:
            raise ValueError(f"in Triton's interpreter the limit is {_MAX_INTERPRETED_ELEMENTS} elements: {call}")
