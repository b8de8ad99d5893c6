"""Questions about sizes that may be symbolic, or even depend on the data, as those of `x[mask]` do.

A compiler cannot branch on the latter. The ops check each real call again, so a fake one may assume the best.
"""

from collections.abc import Sequence
from typing import Any

import torch

_LARGE = 2**20


def is_known(condition: Any) -> bool:
    """False where only the data can tell."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # it imports SymPy, which takes a while

    return guard_or_false(condition)


def can_be_equal(size: Any, other: Any) -> bool:
    """Where only the data can tell, the compiled code asserts it."""
    if is_known(size != other):
        return False
    torch._check(size == other)
    return True


def is_same_shape(shape: Sequence[int], other: Sequence[int]) -> bool:
    return len(shape) == len(other) and all(is_known(a == b) for a, b in zip(shape, other, strict=True))


def depends_on_data(sizes: Sequence[Any]) -> bool:
    if not any(isinstance(each, torch.SymInt) for each in sizes):
        return False
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols(list(sizes)))


def typical(sizes: Sequence[Any]) -> tuple[int, ...]:
    """With every unknown large, which orders strides as any values above 1 would."""
    expressions = [each.node.expr if isinstance(each, torch.SymInt) else each for each in sizes]
    return tuple(x if isinstance(x, int) else int(x.subs(dict.fromkeys(x.free_symbols, _LARGE))) for x in expressions)
