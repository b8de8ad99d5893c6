"""From a line of text to calls of the registered ops."""

import contextlib
from collections.abc import Mapping
from typing import Any

from triton_ops.core.device import UNNAMED_GPU
from triton_ops.core.registration import REGISTRY
from triton_ops.tuning import overrides
from triton_ops.tuning.notation import Flags, check_flags, quoted, split_line
from triton_ops.tuning.space import Space


def tunable_ops() -> list[Any]:
    """Without those that only serve another's function."""
    return [op for op in REGISTRY.values() if hasattr(op, "functions") and op.functions()]


def spaces() -> dict[str, Space]:
    """By public function, which is also the name of the op's file."""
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


def calls_of(name: str, flags: Flags, with_plans: bool = True) -> list[Any]:
    """Only a plan shows whether a call is past one of the op's limits."""
    op = op_named(name)
    required, optional = ([each.flag for each in op.words if each.is_required == wanted] for wanted in (True, False))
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
