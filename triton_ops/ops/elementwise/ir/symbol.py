"""The base of the stand-ins that a function gets while it is traced."""

import functools
from collections.abc import Callable
from typing import Any


class Symbol:
    """Stands for a tensor or a number while a function is traced. See `tracing/symbols.py`."""

    node: Any
    tracer: Any


def taking_symbols(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function written in C, such as `math.log`, which would otherwise ask a symbol for its value."""

    @functools.wraps(function)
    def recorded(*arguments: Any, **keywords: Any) -> Any:
        for each in arguments:
            if isinstance(each, Symbol):
                return each.tracer.apply(function, arguments, keywords)
        return function(*arguments, **keywords)

    return recorded
