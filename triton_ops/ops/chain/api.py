"""The public decorator, and its way through `torch.compile`."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from triton_ops.ops.chain.captured import Path, read_values
from triton_ops.ops.chain.chain import Chain
from triton_ops.ops.chain.library import bind

MAX_OPERATIONS = 256

_Parameters = ParamSpec("_Parameters")
_Returned = TypeVar("_Returned")

# A compiled graph names its chain by a string. Dynamo guards on that, and would not on a function that it cannot enter.
_chains: weakref.WeakValueDictionary[str, Chain] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


def fuse(fn: Callable[_Parameters, _Returned]) -> Callable[_Parameters, _Returned]:
    """Runs a function of elementwise ops as one kernel, and its backward pass as another.

    Each step rounds as in eager torch, and a branch that a select did not take adds no NaN to a gradient. `fn` takes
    tensors and Python numbers. It is traced once for each combination of dtypes, whatever the sizes and the numbers.
    """
    if not callable(fn):
        raise TypeError(f"fuse: fn must be a function, not {type(fn).__name__}")
    name, handle = getattr(fn, "__name__", type(fn).__name__), str(next(_serial_numbers))
    chain = _chains[handle] = Chain(fn, name, bind, MAX_OPERATIONS)
    _introduce_to_dynamo()

    def fused(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return _call_in_graph(handle, read_values(fn, _captured_paths(handle)), *args, **kwargs)
        return chain.call((*args, *kwargs.values()), tuple(kwargs)) if kwargs else chain.call(args)

    fused.__code__ = fused.__code__.replace(co_name=name)  # Dynamo allows each code object only a few compilations
    return functools.wraps(fn)(fused)


@functools.cache
def _introduce_to_dynamo() -> None:
    """Not on import, because importing Dynamo takes a second."""
    torch.compiler.allow_in_graph(_call_in_graph)
    torch.compiler.assume_constant_result(_captured_paths)


def _captured_paths(handle: str) -> tuple[Path, ...]:
    """Without NumPy's numbers, which Dynamo would turn into tensors."""
    chain = _chains[handle]
    pairs = zip(chain.captured_paths, chain.captured(), strict=True)
    return tuple(path for path, value in pairs if not isinstance(value, np.generic))


def _call_in_graph(handle: str, captured: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """The compiler runs this on fake tensors, and records the registered op that it leads to."""
    chain = _chains[handle]
    current = [each for each in chain.captured() if not isinstance(each, np.generic)]
    # Comparing also pins those numbers that the compiler has made symbolic.
    if any(seen != actual and actual == actual for seen, actual in zip(captured, current, strict=True)):
        raise NotImplementedError("fuse: compiled code changes a value that the function reads; pass it as an argument")
    return torch.compiler.disable(chain.call)((*args, *kwargs.values()), tuple(kwargs))
