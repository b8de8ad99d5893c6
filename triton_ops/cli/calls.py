"""The options with which a user names calls, for `tune`, `bench` and `explain`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from triton_ops.autotune.suites import suite
from triton_ops.configs.notation import Flags
from triton_ops.configs.shape_list import read_calls
from triton_ops.configs.space import Call
from triton_ops.ops.tuning import calls_of, parse_line, space_of
from triton_ops.perf.subjects import subject_of

_MAX_INTERPRETED_ELEMENTS = 2**16


def _values(flag: str, metavar: str, help: str) -> Any:
    return Annotated[list[str] | None, typer.Option(flag, metavar=metavar, help=help)]


def _switch(flag: str, help: str) -> Any:
    return Annotated[bool | None, typer.Option(flag, help=help)]


_CALL_OPTIONS = {
    "shape": _values("--shape", "SIZES", "Such as 4096x32768: the input, or an elementwise op's result."),
    "k": _values("--k", "K", "How many to take."),
    "dtype": _values("--dtype", "DTYPE", "Such as bf16 or int64. [default: float32]"),
    "dim": _values("--dim", "DIM", "For topk and topk_mask: the dimension. [default: -1]"),
    "by": _values("--by", "WHAT", "For topk and topk_mask: value or abs. [default: value]"),
    "smallest": _switch("--smallest", "For topk: largest=False."),
    "unsorted": _switch("--unsorted", "For topk: sorted=False."),
    "lengths": _switch("--lengths", "For topk: with a length for each row."),
    "score": _values("--score", "NAME", "For moe_route: softmax or sigmoid. [default: softmax]"),
    "bias": _switch("--bias", "For moe_route: with a bias."),
    "groups": _values("--groups", "COUNT", "For moe_route. [default: 1]"),
    "top_groups": _values("--top-groups", "COUNT", "For moe_route. [default: 1]"),
    "group_top": _values("--group-top", "COUNT", "For moe_route. [default: 2, or 1 for groups of one]"),
    "unnormalized": _switch("--unnormalized", "For moe_route: normalize=False."),
    "return_scores": _switch("--return-scores", "For moe_route."),
    "return_counts": _switch("--return-counts", "For moe_route."),
    "keep_ties": _switch("--keep-ties", "For topk_mask."),
    "ties": _values("--ties", "WHICH", "For in_top_k: index, include or exclude. [default: index]"),
    "finite_only": _switch("--finite-only", "For in_top_k."),
    "operand": _values("--operand", "NAME=TEXT", "For elementwise ops: one that differs, such as b=8192 or b=pyfloat."),
}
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
