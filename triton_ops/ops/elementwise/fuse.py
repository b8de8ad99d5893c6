"""The public decorator, and its way through `torch.compile`."""

import functools
import importlib
import itertools
import operator
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from triton_ops.core.compat import break_graph, mark_cacheable, untraced
from triton_ops.ops.elementwise.tracing.survey import Path, Survey, paths_to_numbers, read_values
from triton_ops.ops.elementwise.tracing.traced import TooManyTraces, Traced, is_part_of_another

MAX_OPERATIONS = 256
MAX_TRACES = 16  # for the values that it reads from outside, and for the ways that its numbers send it


class FusedFunction:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._traced = Traced(function, name, MAX_OPERATIONS, MAX_TRACES)
        self._survey: Survey | None = None  # made on the first call, when the function's globals exist
        self._digests: set[str] = set()
        self._obstacle: str | None = None  # to reusing a trace, from now on
        self._has_warned = False

    def survey(self) -> Survey:
        last = self._survey
        if last and last.is_current():
            return last
        survey = self._survey = Survey(self._function)
        if not self._obstacle:
            self._digests.add(survey.digest)
            if last and len(self._digests) > MAX_TRACES:
                self._obstacle = f"reads {', '.join(survey.differences(last))}, which keeps changing"
            self._obstacle = survey.obstacle or self._obstacle
        return survey

    def call(self, arguments: Sequence[Any], keywords: tuple[str, ...] = ()) -> Any:
        digest = None if self._obstacle else self.survey().digest
        if not self._obstacle:
            try:
                return self._traced.call(arguments, keywords, digest)
            except TooManyTraces as steering:
                self._obstacle = f"goes another way for each value of {', '.join(steering.args)}"
        results = self._traced.call_afresh(arguments, keywords)
        if not self._has_warned and not is_part_of_another(arguments):
            self._has_warned = True
            warnings.warn(
                f"fuse: {self._name} is traced again on every call, because it {self._obstacle}. The results are "
                "right, but a call takes the host longer. Work out what changes beforehand, and pass it as an argument",
                stacklevel=3,
            )
        return results


_Parameters = ParamSpec("_Parameters")
_Returned = TypeVar("_Returned")

# A compiled graph names its function by a string. Dynamo guards on that, and would not on what it cannot enter.
_functions: weakref.WeakValueDictionary[str, FusedFunction] = weakref.WeakValueDictionary()
_renamed: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


def fuse(fn: Callable[_Parameters, _Returned]) -> Callable[_Parameters, _Returned]:
    """Runs a function of elementwise ops as one kernel, and its backward pass as another.

    Each step rounds as in eager torch, and a branch that a select did not take adds no NaN to a gradient. `fn` takes
    tensors and Python numbers. It is traced once for each combination of dtypes, whatever the sizes and the numbers,
    and again when something that it reads from outside has changed.
    """
    if not callable(fn):
        raise TypeError(f"fuse: fn must be a function, not {type(fn).__name__}")
    name, handle = getattr(fn, "__name__", type(fn).__name__), str(next(_serial_numbers))
    function = _functions[handle] = FusedFunction(fn, name)
    outside = _digest_holder(function)
    _introduce_to_dynamo()

    def fused(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            digest = outside.digest
            obstacle, paths = _prepare_graph(handle, digest)
            if obstacle is None:
                return _call_in_graph(handle, digest, read_values(fn, paths), *args, **kwargs)
            break_graph(f"fuse: {name} cannot be part of a graph, because it {obstacle}")
            return _call_outside_graph(handle, *args, **kwargs)
        return function.call((*args, *kwargs.values()), tuple(kwargs)) if kwargs else function.call(args)

    fused.__code__ = fused.__code__.replace(co_name=name)  # Dynamo allows each code object only a few compilations
    functools.update_wrapper(fused, fn)
    # pickle finds a function by its name. Unless `fuse` is a decorator, that leads to `fn`, so this one gets its own.
    if isinstance(fn, FunctionType) and _by_name(sys.modules.get(fn.__module__), fn.__qualname__) is fn:
        path = f"{fn.__module__}:{fn.__qualname__}".replace(".", "/")
        fused.__module__, fused.__qualname__ = "triton_ops", f"fuse({path})#{handle}"
        _renamed[fused.__qualname__] = fused
    return fused


def fused_by_name(name: str) -> Callable[..., Any]:
    """The package's `__getattr__`, through which pickle finds `fuse(helper)`. Another process fuses `helper` anew."""
    if not (parts := re.fullmatch(r"fuse\((.+):(.+)\)#\d+", name.replace("/", "."))):
        raise AttributeError(f"module 'triton_ops' has no attribute {name!r}")
    return _renamed.get(name) or fuse(operator.attrgetter(parts[2])(importlib.import_module(parts[1])))


def _by_name(module: ModuleType | None, qualified_name: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), qualified_name.split("."), module)


def _digest_holder(function: FusedFunction) -> ModuleType:
    """Dynamo reads a module's attribute without tracing how it is made, and reads it again before every compiled call.

    So a graph is guarded by the survey itself. The digest also tells graphs apart in AOTAutograd's cache.
    """

    def attribute(name: str) -> str:
        if name != "digest":
            raise AttributeError(name)
        survey = function.survey()
        return survey.obstacle or survey.digest

    holder = ModuleType(f"{__name__}.outside")
    vars(holder)["__getattr__"] = attribute
    return holder


@functools.cache
def _introduce_to_dynamo() -> None:
    """This does not run on import, because importing Dynamo takes a second."""
    torch.compiler.allow_in_graph(_call_in_graph)
    torch.compiler.assume_constant_result(_prepare_graph)


def _prepare_graph(handle: str, digest: str) -> tuple[str | None, tuple[Path, ...]]:
    """An exported program holds the values of its one trace, as it would those of any code."""
    mark_cacheable(_call_in_graph)
    survey = _functions[handle].survey()
    return None if torch.compiler.is_exporting() else survey.obstacle, tuple(paths_to_numbers(survey))


def _call_in_graph(handle: str, digest: str, seen: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """The compiler runs this on fake tensors, and records the registered op that it leads to."""
    current = paths_to_numbers(_functions[handle].survey()).values()
    # Comparing also pins those numbers that the compiler has made symbolic.
    if any(each != actual and actual == actual for each, actual in zip(seen, current, strict=False)):
        raise NotImplementedError("fuse: compiled code changes a value that the function reads; pass it as an argument")
    return _call_outside_graph(handle, *args, **kwargs)


@untraced
def _call_outside_graph(handle: str, /, *args: Any, **kwargs: Any) -> Any:
    return _functions[handle].call((*args, *kwargs.values()), tuple(kwargs))
