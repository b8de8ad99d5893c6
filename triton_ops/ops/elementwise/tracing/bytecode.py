"""What a function's code reads from outside and changes there, from its bytecode alone."""

import dis
import functools
import hashlib
import marshal
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

Step = tuple[str, Any]  # ("attribute", name) or ("item", key)

_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF")
_UNWATCHABLE = {
    "IMPORT_NAME": "imports {}",
    "LOAD_BUILD_CLASS": "defines a class",
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "changes the global {}"),
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), "changes the attribute {}"),
}
_CHANGING_ITEMS = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")


class Read(NamedTuple):
    """A variable with the attributes and constant keys that follow it, as in `self.config["scale"]`."""

    name: str
    is_global: bool
    steps: tuple[Step, ...]


class Summary(NamedTuple):
    """What a function does, with the functions that it defines."""

    reads: tuple[Read, ...]
    attributes: frozenset[str]  # all that it asks of any object
    counters: frozenset[str]  # closure variables that it adds a constant to
    obstacle: str | None  # something it does that a trace cannot stand in for
    compared_type: str | None  # a variable whose `type()` it compares, which would be that of a stand-in
    digest: str  # the same in every process


class _Op(NamedTuple):
    name: str
    argument: Any


@functools.lru_cache(maxsize=1024)
def summarise(code: CodeType) -> Summary:
    reads, attributes, counters, obstacles, compared = [], set(), set(), [], None
    for each in _with_inner(code):
        ops, at = list(_ops(each)), 0
        while at < len(ops):
            (name, argument), compared = ops[at], compared or _compared_type(ops, at)
            if _is_count(ops[at : at + 4]) and argument in code.co_freevars:
                counters.add(argument)
                at += 3
            elif name in (*_VARIABLES, "LOAD_GLOBAL"):
                reads.append(Read(argument, name == "LOAD_GLOBAL", tuple(_steps(ops, at + 1))))
            elif name == "LOAD_ATTR" or name in _CHANGING_ITEMS:
                attributes.add(argument if name == "LOAD_ATTR" else "__setitem__")
            elif name in _UNWATCHABLE:
                obstacles.append(_UNWATCHABLE[name].format(argument))
            elif name in ("STORE_DEREF", "DELETE_DEREF") and argument in code.co_freevars:
                obstacles.append(f"changes {argument}")
            elif name == "IS_OP" and ops[at - 1].name in (*_CONSTANTS, *_VARIABLES) and ops[at - 1][1] is not None:
                obstacles.append(f"asks whether something `is {ops[at - 1].argument}`")
            at += 1
    digest = hashlib.sha256(marshal.dumps(code, 2)).hexdigest()  # later formats depend on reference counts
    unique = tuple(dict.fromkeys(reads))
    return Summary(unique, frozenset(attributes), frozenset(counters), next(iter(obstacles), None), compared, digest)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _with_inner(each)


def _ops(code: CodeType) -> Iterator[_Op]:
    """Yields the instructions under names that hold for every version of Python."""
    for each in dis.get_instructions(code):
        name = each.opname.replace("_BORROW", "").replace("_CHECK", "").replace("LOAD_METHOD", "LOAD_ATTR")
        if name in ("LOAD_FAST_LOAD_FAST", "STORE_FAST_LOAD_FAST"):
            yield from (_Op(name.removesuffix("_LOAD_FAST"), each.argval[0]), _Op("LOAD_FAST", each.argval[1]))
        elif name == "BINARY_OP":
            yield _Op({"[]": "BINARY_SUBSCR", "+=": "INPLACE_ADD"}.get(each.argrepr, name), None)
        elif name != "EXTENDED_ARG":
            yield _Op(name, each.argval)


def _steps(ops: Sequence[_Op], at: int) -> Iterator[Step]:
    while True:
        if ops[at].name == "LOAD_ATTR":
            yield "attribute", ops[at].argument
            at += 1
        elif ops[at].name in _CONSTANTS and ops[at + 1].name == "BINARY_SUBSCR" and type(ops[at][1]) is not slice:
            yield "item", ops[at].argument
            at += 2
        else:
            return


def _compared_type(ops: Sequence[_Op], at: int) -> str | None:
    """The variable in `type(x) is float`, or in the same with `==` or `in`."""
    if ops[at] != ("LOAD_GLOBAL", "type") or ops[at + 1].name not in _VARIABLES or "CALL" not in ops[at + 2].name:
        return None
    use = next(each.name for each in ops[at + 2 :] if not each.name.startswith(("PRECALL", "CALL", "LOAD_", "BUILD_")))
    return ops[at + 1].argument if use in ("IS_OP", "COMPARE_OP", "CONTAINS_OP") else None


def _is_count(ops: Sequence[_Op]) -> bool:
    """`calls += 1`"""
    if len(ops) < 4 or ops[0].name != "LOAD_DEREF" or ops[1].name not in _CONSTANTS:
        return False
    return ops[2].name == "INPLACE_ADD" and ops[3] == ("STORE_DEREF", ops[0].argument)
