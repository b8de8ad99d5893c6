"""The numbers and options that a function reads from outside. A trace has them built in, so a change outdates it."""

import contextlib
import dis
import numbers
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

CONSTANT_TYPES = frozenset((type(None), str, torch.dtype))  # each value has a trace of its own

# From a function to a value. A step is an attribute, or else a function's global by name or its cell by position.
Path = tuple[str | int, ...]

_CONSTANT_PACKAGES = ("math", "numpy", "torch", "triton_ops")
_MAX_DEPTH = 5


def paths_to_values(function: Callable[..., Any]) -> tuple[Path, ...]:
    """It may find more than the function reads, because it tries each name in the code on each object."""
    return tuple(_paths(function, (), _MAX_DEPTH))


def read_values(function: Callable[..., Any], paths: Sequence[Path]) -> list[Any]:
    """`torch.compile` traces this, and so comes to watch the same values."""
    values = []
    for path in paths:
        value = function
        for step in path:
            value = _follow(value, step)
        values.append(value)
    return values


def _paths(value: Any, names: Sequence[str], depth: int) -> Iterator[Path]:
    if isinstance(value, numbers.Real) or type(value) in CONSTANT_TYPES:
        yield ()
        return
    if depth == 0 or _is_library(value):
        return
    steps: list[str | int]
    if isinstance(value, MethodType):
        names, steps = _names_read(value.__func__.__code__), ["__func__", "__self__"]
    elif isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
        steps = ["__wrapped__"]
    elif isinstance(value, FunctionType):
        names = _names_read(value.__code__)
        steps = [name for name in names if name in value.__globals__]
        steps += [position for position, name in enumerate(value.__code__.co_freevars) if name in names]
    else:
        steps = [name for name in names if name in getattr(value, "__dict__", ()) or name in vars(type(value))]
    for step in steps:
        with contextlib.suppress(ValueError):  # a cell that is still empty
            yield from ((step, *rest) for rest in _paths(_follow(value, step), names, depth - 1))


def _is_library(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else isinstance(value, FunctionType) and value.__module__
    return str(module).partition(".")[0] in _CONSTANT_PACKAGES


def _follow(value: Any, step: Any) -> Any:
    if not isinstance(value, FunctionType) or step == "__wrapped__":
        return getattr(value, step, None)
    return value.__globals__.get(step) if isinstance(step, str) else value.__closure__[step].cell_contents  # type: ignore[index]


def _names_read(code: CodeType) -> list[str]:
    """Not those that it assigns to: a count of its own calls would outdate every trace."""
    assigned = {each.argval for each in dis.get_instructions(code) if each.opname.startswith("STORE_")}
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names_read(each)]
    return [name for name in dict.fromkeys([*code.co_names, *code.co_freevars, *inner]) if name not in assigned]
