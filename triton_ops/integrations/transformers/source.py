"""Recognises a function of transformers by its source code, and runs that code with some of its globals replaced.

So each model keeps its own projections, norms, rotary embeddings and cache, and none of them is written again here.
"""

import ast
import hashlib
import inspect
import textwrap
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from triton_ops.integrations.transformers.replacing import Unsupported

_WITHOUT_MEANING = ("annotation", "returns", "decorator_list", "type_comment", "kind", "ctx")


def fingerprint(functions: Iterable[Callable[..., Any]]) -> str:
    """Is the same whatever their layout, comments, docstrings and annotations, and on any version of Python."""
    try:
        trees = [ast.parse(textwrap.dedent(inspect.getsource(each))) for each in functions]
    except (OSError, TypeError, SyntaxError) as error:
        raise Unsupported("its source code cannot be read") from error
    return hashlib.sha256(" ".join(_words(trees)).encode()).hexdigest()[:12]


def _words(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for each in node:
            yield from _words(each)
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        yield f"({type(node).__name__}"
        for name, value in ast.iter_fields(node):
            if name not in _WITHOUT_MEANING and value not in (None, []):
                yield from (name, *_words(value))
        yield ")"


def globals_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Returns those that the function names, behind any decorators."""
    inner = inspect.unwrap(function)
    return {name: inner.__globals__[name] for name in inner.__code__.co_names if name in inner.__globals__}


def with_globals(function: Any, changes: dict[str, Any]) -> Callable[..., Any]:
    """Returns a copy of the function and of its decorators. No other caller sees the changes."""
    scope, cells = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is wrapped for cell in cells or ()):
            raise Unsupported("its code is behind a decorator that cannot be copied")
        inner = types.CellType(with_globals(wrapped, changes))
        cells = tuple([inner if cell.cell_contents is wrapped else cell for cell in cells])
    else:  # given a `__name__`, `torch.compile` would read the globals of that module instead
        scope = {name: x for name, x in (scope | changes).items() if name != "__name__"}
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class Overridden:
    """Stands for `self` in such a function, or for a Python module, with some attributes replaced."""

    def __init__(self, original: Any, **changes: Any) -> None:
        self.original = original
        for name, value in changes.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)
