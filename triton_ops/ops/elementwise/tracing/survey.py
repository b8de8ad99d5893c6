"""All that a function depends on besides its arguments. A trace has it built in, so a change outdates the trace.

The survey follows each read in the function's code to the value that it gives, and goes on into the functions that it
finds. It accepts only what it knows to be safe. Anything else, such as a clock or a generator, is an *obstacle*: no
trace of that function can be used twice.
"""

import builtins
import contextlib
import enum
import functools
import hashlib
import inspect
import math
import numbers
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from triton_ops.core.compat import DECORATOR_MODULE, MODULE_HOOKS
from triton_ops.ops.elementwise import binary
from triton_ops.ops.elementwise.tracing.bytecode import Step, summarise
from triton_ops.ops.elementwise.tracing.spellings import SPELLED_NAMES

_IMMUTABLE = (type(None), bool, int, float, str, bytes, range, np.number, np.bool_, enum.Enum)
_IMMUTABLE_IN_TORCH = (torch.dtype, torch.device, torch.finfo, torch.iinfo)
# As they are on import, because `torch.export` puts wrappers in the place of `max` and `min` while it traces.
BUILTINS = dict(vars(builtins))
_PURE_BUILTINS = (
    "abs all any bool dict divmod enumerate float frozenset int isinstance len list map max min pow range reversed "
    "round set sorted str sum tuple zip"
)
# Those of torch's settings among them are part of a trace's key.
_IN_TORCH = "Tensor dtype finfo get_default_dtype iinfo is_grad_enabled is_tensor no_grad promote_types"


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    return isinstance(value, _IMMUTABLE + _IMMUTABLE_IN_TORCH)


def is_pure(value: Any) -> bool:
    if isinstance(value, type) and value not in (tuple, object):
        is_named_tuple = issubclass(value, tuple) and hasattr(value, "_fields")
        if is_named_tuple or issubclass(value, BaseException | np.number | enum.Enum):
            return True
    return isinstance(value, np.ufunc) or id(value) in _PURE_FUNCTIONS


def _pure_functions() -> dict[int, Any]:
    spelled = [name + suffix for name in SPELLED_NAMES for suffix in ("", "_")]
    found = [
        *(
            getattr(owner, name, None)
            for owner in (torch, torch.nn.functional, torch.Tensor, binary)
            for name in spelled
        ),
        *(getattr(torch, name) for name in _IN_TORCH.split()),
        *(BUILTINS[name] for name in _PURE_BUILTINS.split()),
        *(getattr(operator, name) for name in operator.__all__ if name not in ("attrgetter", "methodcaller")),
        *(getattr(numbers, name) for name in numbers.__all__),
        *vars(math).values(),
        *(binary.binary, binary.select, functools.reduce),
    ]
    changing = (operator.setitem, operator.delitem)
    return {id(each): each for each in found if callable(each) and each not in changing}


_PURE_FUNCTIONS = _pure_functions()


Path = tuple[Step, ...]  # from the function to a value

_MAX_ITEMS = 64  # of a list or a dict that is read by keys that vary
_MAX_WATCHED = 512
_CONTAINERS = (dict, OrderedDict, list, tuple)
_READING_METHODS = frozenset(("copy", "count", "get", "index", "items", "keys", "values"))
# The modules whose decorators we know to pass a call on.
_WRAPPING_MODULES = ("triton_ops.ops.elementwise.fuse", DECORATOR_MODULE)
# By these, Python runs an object's code where the function names no attribute.
_PROTOCOLS = "bool len iter next getitem contains float int index enter lt gt le ge neg add radd sub mul rmul truediv"
_MISSING = "<missing>"


def _cell(function: Any, position: int) -> Any:
    try:
        return function.__closure__[position].cell_contents
    except ValueError:  # it is still empty
        return _MISSING


_READERS: dict[str, Callable[[Any, Any], Any]] = {
    "attribute": lambda owner, name: getattr(owner, name, _MISSING),
    "item": operator.getitem,
    "global": lambda function, name: function.__globals__.get(name, _MISSING),
    "cell": _cell,
    "length": lambda container, _: len(container),
}


class _Obstacle(Exception):
    """Its text goes on from "it"."""


class _Found(NamedTuple):
    value: Any
    name: str  # as the user would write it
    path: Path | None  # None where `torch.compile` could not follow it


class Survey:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.obstacle: str | None = None
        self.constants: list[_Found] = []
        self._module = getattr(function, "__module__", None)
        self._labels: list[tuple[str, str]] = []
        self._watched: dict[Any, tuple[Callable[[Any, Any], Any], Any, Any, Any]] = {}
        self._seen: set[Any] = set()
        self._objects: list[_Found] = []  # those that the code holds in variables, and so may ask for any attribute
        self._attributes: set[str] = set()
        self._counters: dict[int, str] = {}
        self._cells_read: set[int] = set()
        try:
            self._visit(_Found(function, getattr(function, "__name__", type(function).__name__), ()))
            self._visit_attributes()
            for cell in self._counters.keys() & self._cells_read:
                raise _Obstacle(f"changes {self._counters[cell]}")
        except _Obstacle as obstacle:
            self.obstacle = str(obstacle)
        self.digest = hashlib.sha256(repr(self._labels).encode()).hexdigest()  # the same in every process
        self._checks = tuple(self._watched.values())

    def is_current(self) -> bool:
        try:
            for read, owner, key, known in self._checks:
                value = read(owner, key)
                if value is not known and not (type(value) is MethodType and value == known):
                    return False
        except LookupError:
            return False
        return True

    def differences(self, other: "Survey") -> list[str]:
        """The names of what has changed."""
        return list(dict.fromkeys(name for name, label in self._labels if (name, label) not in other._labels))

    def _read(self, owner: _Found, kind: str, key: Any, name: str | None = None) -> _Found:
        if len(self._watched) >= _MAX_WATCHED:
            raise _Obstacle(f"reads more than {_MAX_WATCHED} values from outside")
        value = _READERS[kind](owner.value, key)
        if not (isinstance(owner.value, ModuleType) and is_pure(value)):
            self._watched[id(owner.value), kind, key] = (_READERS[kind], owner.value, key, value)
        name = name or (f"{owner.name}.{key}" if kind == "attribute" else f"{owner.name}[{key!r}]")
        return _Found(value, name, None if owner.path is None else (*owner.path, (kind, key)))

    def _visit(self, found: _Found) -> None:
        """The code may do anything with this value."""
        value = found.value
        if is_constant(value):
            self.constants.append(found)
            self._labels.append((found.name, f"{type(value).__name__} {value!r}"))
            return
        self._labels.append((found.name, _label(value)))
        identity = (id(value.__func__), id(value.__self__)) if isinstance(value, MethodType) else id(value)
        if identity in self._seen or is_pure(value):
            return
        self._seen.add(identity)
        if isinstance(value, MethodType):
            owner = self._read(found, "attribute", "__self__", found.name.rpartition(".")[0] or "self")
            self._visit_function(self._read(found, "attribute", "__func__", found.name), owner)
        elif isinstance(value, functools.partial):
            for part in ("func", "args", "keywords"):
                self._visit(self._read(found, "attribute", part))
        elif isinstance(value, FunctionType):
            self._objects.append(found)
            self._visit_function(found)
        else:
            self._objects.append(found)
            (self._visit_items if _is_container(value) else self._visit_object)(found)

    def _visit_function(self, found: _Found, instance: _Found | None = None) -> None:
        function = found.value
        if not isinstance(function, FunctionType):
            for each in filter(None, (found, instance)):
                self._visit(each)
            return
        if hasattr(function, "__wrapped__") and function.__globals__.get("__name__") in _WRAPPING_MODULES:
            return self._visit_function(self._read(found, "attribute", "__wrapped__", found.name), instance)
        code = self._read(found, "attribute", "__code__").value
        summary, given, cells = summarise(code), self._defaults(found), function.__closure__ or ()
        # A library's function may well compare the type of something else, and so may a method that of `self`.
        is_users = function.__module__ == self._module
        if is_users and summary.compared_type in code.co_varnames[bool(instance) : code.co_argcount]:
            raise NotImplementedError(
                f"fuse: {found.name} compares type({summary.compared_type}), which while it is traced is that of a "
                "stand-in for a tensor or a number. Use isinstance"
            )
        if summary.obstacle:
            raise _Obstacle(f"calls {found.name}, which {summary.obstacle}" if found.path != () else summary.obstacle)
        self._labels.append((found.name, summary.digest))
        self._attributes |= summary.attributes
        self._counters |= {id(cells[code.co_freevars.index(name)]): name for name in summary.counters}
        if instance and code.co_argcount:
            given[code.co_varnames[0]] = instance
        elif instance:
            self._visit(instance)
        for name, is_global, steps in summary.reads:
            if is_global and name not in function.__globals__ and name in BUILTINS:
                self._follow(_Found(BUILTINS[name], name, None), steps)
            elif is_global:
                self._follow(self._read(found, "global", name, name), steps)
            elif name in code.co_freevars:
                self._cells_read.add(id(cells[code.co_freevars.index(name)]))
                self._follow(self._read(found, "cell", code.co_freevars.index(name), name), steps)
            elif name in given:
                self._follow(given[name], steps)

    def _defaults(self, found: _Found) -> dict[str, _Found]:
        function, given = found.value, {}
        if function.__defaults__:
            defaults = self._read(found._replace(path=None), "attribute", "__defaults__")
            names = function.__code__.co_varnames[: function.__code__.co_argcount]
            for name, value in zip(reversed(names), reversed(defaults.value), strict=False):
                given[name] = _Found(value, name, None)
        if function.__kwdefaults__:
            defaults = self._read(found._replace(path=None), "attribute", "__kwdefaults__")
            given |= {name: self._read(defaults, "item", name, name) for name in defaults.value}
        return given

    def _follow(self, found: _Found, steps: Iterable[Step]) -> None:
        for kind, key in steps:
            value = found.value
            if kind == "item" and not (_is_container(value) and _has_item(value, key)):
                break
            if kind == "attribute" and (is_constant(value) or (_is_container(value) and key in _READING_METHODS)):
                break
            if kind == "attribute" and isinstance(member := getattr(type(value), key, None), property):
                return self._visit_function(_Found(member.fget, f"{found.name}.{key}", None), found)
            found = self._read(found, kind, key)
        self._visit(found)

    def _visit_items(self, found: _Found) -> None:
        container = found.value
        if self._read(found, "length", None).value > _MAX_ITEMS:
            raise _Obstacle(f"reads {found.name}, which has more than {_MAX_ITEMS} items")
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            if not is_constant(key):
                _refuse(found)
            self._visit(self._read(found, "item", key))

    def _visit_object(self, found: _Found) -> None:
        value, kind = found.value, type(found.value)
        members = {name for each in kind.__mro__[:-1] for name in vars(each)}
        if any(f"__{name}__" in members for name in _PROTOCOLS.split()):
            _refuse(found)
        if isinstance(value, torch.nn.Module) and kind.__call__ is torch.nn.Module.__call__:
            for name in MODULE_HOOKS:
                if self._read(self._read(found, "attribute", name), "length", None).value:
                    raise _Obstacle(f"calls {found.name}, which has hooks")
            self._visit(self._read(found, "attribute", "forward"))
        elif isinstance(kind.__call__, FunctionType):
            self._visit_function(_Found(kind.__call__, found.name, None), found)
        elif callable(value):
            _refuse(found)

    def _visit_attributes(self) -> None:
        """Visits each object's attributes that any of the code names. Each may lead to more objects and code."""
        done: set[tuple[int, str]] = set()
        while pairs := sorted({(at, name) for at in range(len(self._objects)) for name in self._attributes} - done):
            done.update(pairs)
            for at, name in pairs:
                if _has_own(self._objects[at].value, name):
                    self._follow(self._objects[at], [("attribute", name)])


def read_values(function: Callable[..., Any], paths: Sequence[Path]) -> list[Any]:
    """`torch.compile` traces this, and so sees what the compiled code has assigned to them."""
    values = []
    for path in paths:
        value: Any = function
        for kind, key in path:
            if kind == "attribute":
                value = getattr(value, key)
            elif kind == "cell":
                value = value.__closure__[key].cell_contents
            else:
                value = value.__globals__[key] if kind == "global" else value[key]
        values.append(value)
    return values


def paths_to_numbers(survey: Survey) -> dict[Path, Any]:
    """Finds the numbers and options that it reads, but not NumPy's, which `torch.compile` would turn into tensors."""
    kinds = (type(None), bool, int, float, str, torch.dtype)
    found = (each for each in survey.constants if type(each.value) in kinds and each.value is not _MISSING)
    return {each.path: each.value for each in found if each.path is not None}


def _refuse(found: _Found) -> NoReturn:
    kind = "tensor" if isinstance(found.value, torch.Tensor) else type(found.value).__name__
    raise _Obstacle(f"calls {found.name}" if callable(found.value) else f"reads the {kind} {found.name}")


def _label(value: Any) -> str:
    named = value if inspect.isroutine(value) or isinstance(value, type | ModuleType) else type(value)
    return f"{getattr(named, '__module__', '')} {getattr(named, '__name__', '')} {getattr(value, 'nin', '')}"


def _is_container(value: Any) -> bool:
    return type(value) in _CONTAINERS or (isinstance(value, tuple) and hasattr(value, "_fields"))


def _has_item(container: Any, key: Any) -> bool:
    with contextlib.suppress(LookupError, TypeError):
        return operator.getitem(container, key) is container[key]
    return False


def _has_own(value: Any, name: str) -> bool:
    """A module's `float` and `to` do not count, as the code will mean a tensor's."""
    if isinstance(value, torch.nn.Module) and name in vars(torch.nn.Module):
        return False
    return isinstance(getattr(type(value), name, None), property) or hasattr(value, name)
