"""A copy of a function in which `math` takes symbols, so that `math.sqrt(n)` needs no trace for each value of n.

Patching `math` itself would show in other threads. Where the copy does not reach, the value steers the trace.
"""

import contextlib
import math
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from triton_ops.ops.elementwise.ir.symbol import taking_symbols
from triton_ops.ops.elementwise.tracing.bytecode import summarise

_MAX_DEPTH = 4  # of helpers that call helpers
_MATH = SimpleNamespace(**{name: taking_symbols(x) if callable(x) else x for name, x in vars(math).items()})
_REPLACEMENTS = {id(math): _MATH} | {id(x): getattr(_MATH, name) for name, x in vars(math).items() if callable(x)}


def with_symbolic_math(function: Callable[..., Any], depth: int = _MAX_DEPTH) -> Any:
    """`function` itself if it has no use for a copy. It must not assign to a global, as the copy has its own."""
    if isinstance(function, MethodType):
        return MethodType(with_symbolic_math(function.__func__, depth), function.__self__)
    if not isinstance(function, FunctionType) or depth == 0 or _is_library(function):
        return _REPLACEMENTS.get(id(function), function)
    code, its_globals, cells = function.__code__, function.__globals__, list(function.__closure__ or ())
    read = {each.name for each in summarise(code).reads if each.is_global} & its_globals.keys()
    replaced = {name: with_symbolic_math(its_globals[name], depth - 1) for name in read}
    is_changed = any(each is not its_globals[name] for name, each in replaced.items())
    for position, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # a cell that is still empty
            if (contents := with_symbolic_math(cell.cell_contents, depth - 1)) is not cell.cell_contents:
                cells[position], is_changed = CellType(contents), True
    if not is_changed:
        return function
    copy = FunctionType(code, its_globals | replaced, function.__name__, function.__defaults__, tuple(cells))
    copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
    return copy


def _is_library(function: FunctionType) -> bool:
    package, _, module = str(function.__globals__.get("__name__")).partition(".")
    return package == "torch" or (package == "triton_ops" and module.startswith("ops."))
