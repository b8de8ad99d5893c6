"""From a line of text to calls of the registered ops, and to their keys in the store."""

import contextlib
import functools
import importlib
import math
import re
from collections.abc import Hashable, Mapping
from typing import Any

from triton_ops.core.gpu import UNNAMED_GPU
from triton_ops.core.op import Op
from triton_ops.core.registration import REGISTRY
from triton_ops.core.tensors import VECTOR_BYTES
from triton_ops.tuning import overrides
from triton_ops.tuning.notation import FlagValues, check_flags, quoted, split_line
from triton_ops.tuning.space import Key, Space


def tunable_ops() -> list[Any]:
    """Leaves out the ops that only serve another's function."""
    return [op for op in REGISTRY.values() if hasattr(op, "functions") and op.functions()]


def spaces() -> dict[str, Space]:
    """Returns the spaces by public function, which is also the name of the op's file of configs."""
    return dict(sorted({function: op.space for op in tunable_ops() for function in op.functions().values()}.items()))


def op_named(name: str) -> Any:
    """`name` may also be one form of a function, such as `select_ge`."""
    for op in tunable_ops():
        if name in op.functions():
            return op
    raise ValueError(f"op must be one of {', '.join(spaces())}, not {quoted(name)}")


def space_of(function: str) -> Space:
    op = op_named(function)
    if op.functions()[function] != function:
        raise ValueError(f"op must be a function, such as {op.functions()[function]}, not {quoted(function)}")
    return op.space


def case_type(op: type[Op]) -> Any:
    """Finds the op's `OpCase`. Its module is imported only now, when a line of text is read or written."""
    cases = importlib.import_module(op.__module__.rpartition(".")[0] + ".cases")
    return next(filter(None, (getattr(cases, f"{each.__name__}Case", None) for each in op.__mro__)))


def case_of(call: Op) -> Any:
    return case_type(type(call))(
        **{each.name: getattr(call, each.name) for each in call.parameters if each.is_described}
    )


def calls_of(name: str, flags: FlagValues, with_plans: bool = True) -> list[Any]:
    """Only a plan shows whether a call is past one of the op's limits."""
    op = case_type(op_named(name))
    required, optional = ([each.name for each in op.flags if each.is_required == wanted] for wanted in (True, False))
    check_flags(name, flags, ("shape", *required), ("dtype", *optional))
    try:
        calls = op.from_flags(name, flags)
        for call in calls:
            call.outputs()
            if with_plans:
                call.plan(call.problem(UNNAMED_GPU), None)
    except (RuntimeError, IndexError, TypeError) as error:
        raise ValueError(str(error)) from None
    return calls


def parse_line(line: str) -> list[Any]:
    return calls_of(*split_line(line))


_SIZE = "[1-9][0-9]{0,11}"
_FLAG = " --[a-z-]+(?: [a-z0-9]+(?:=[a-z0-9:]+)?)?"
_AS_WRITTEN = re.compile(rf"(\w+) --shape ({_SIZE}(?:x{_SIZE})*)(?: --k ({_SIZE}))?((?:{_FLAG})*)")


class KeyReader:
    """Gives the key of a call's line of text, quickly enough for a file of thousands.

    Parsing a line in full takes a tenth of a millisecond. But most lines of a large file differ only in their sizes,
    and then their families and details agree too. So one line of each pattern is parsed, and the others need only their
    sizes.

    A space's `outline` takes a line's shape, its k and its other flags. It gives the key's sizes, and as the family all
    else in them that can change the real one. It gives None for a line that must be parsed in full.
    """

    def __init__(self, op: str) -> None:
        self._op, self._space = op, space_of(op)
        self._by_pattern: dict[Hashable, Key] = {}

    def __call__(self, line: str) -> Key:
        """Raises a ValueError for most bad lines. Only `problem_of` finds them all."""
        if match := _AS_WRITTEN.fullmatch(line):
            name, sizes, k, other_flags = match.groups()
            shape = tuple(map(int, sizes.split("x")))
            if outline := self._space.outline(shape, int(k or 0), other_flags):
                alignments = tuple([size > 1 and math.gcd(size, VECTOR_BYTES) for size in shape])
                pattern = (name, alignments, k is None, outline.family)
                if not (alike := self._by_pattern.get(pattern)):
                    alike = self._by_pattern[pattern] = self._in_full(line)
                return Key(alike.family, outline.sizes, alike.detail)
        return self._in_full(line)

    def _in_full(self, line: str) -> Key:
        return self._space.key_of(problem_of(line, self._op))


@functools.cache
def problem_of(line: str, op: str) -> Any:
    calls = calls_of(*split_line(line), with_plans=False)
    if len(calls) != 1 or calls[0].function != op:
        raise ValueError(f"{quoted(line)} is not one call of {op}")
    return calls[0].problem(UNNAMED_GPU)


def pin_config(op: str, config: Mapping[str, Any] | None) -> contextlib.AbstractContextManager[None]:
    """Runs every call of `op` inside the block with `config`, whatever is stored. It holds for all threads.

    Args:
        op: The name of a public function, such as "topk" or "add".
        config: As in a stored entry, such as `{"algorithm": "block", "warps": 4}`, or None for the heuristic.
            A call for which it is illegal raises ValueError.
    """
    try:
        return overrides.pinned(op, space_of(str(op)).decode(config))
    except ValueError as error:
        raise ValueError(f"pin_config: {error}") from None
