"""The ops that have block configs, by name."""

import contextlib
from collections.abc import Mapping
from typing import Any

from triton_ops.configs import overrides
from triton_ops.configs.notation import Flags, quoted, split_line
from triton_ops.configs.space import Call, Space
from triton_ops.ops.fused.tuning import FUSED
from triton_ops.ops.pointwise.table import OPS
from triton_ops.ops.pointwise.tuning import POINTWISE
from triton_ops.ops.topk.tuning import TOPK
from triton_ops.runtime.device import DEFAULT_MULTIPROCESSORS

# By public function, which is also the name of the op's file.
SPACES: dict[str, Space] = {"topk": TOPK, **FUSED, **{op.function: POINTWISE for op in OPS.values()}}


def space_of(op: str) -> Space:
    if op not in SPACES:
        raise ValueError(f"op must be one of {', '.join(SPACES)}, not {quoted(op)}")
    return SPACES[op]


def calls_of(name: str, flags: Flags) -> list[Call]:
    """`name` may also be one form of an op, such as `select_ge`."""
    space = space_of(OPS[name].function if name in OPS else name)
    calls = space.calls_of(name, flags)
    for call in calls:
        try:
            space.plan(call.problem(DEFAULT_MULTIPROCESSORS), None)
        except RuntimeError as error:  # past one of the op's limits
            raise ValueError(str(error)) from None
    return calls


def parse_line(line: str) -> list[Call]:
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
