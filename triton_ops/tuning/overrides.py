"""Pinned configs, and listeners to calls.

Both act where a plan is made, so that a call whose plan is cached pays nothing for them. Entering or leaving
either drops the cached plans. The compiled kernels stay.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from triton_ops.core.entry import drop_plans

# For the whole process, because autograd runs a backward pass in threads of its own.
pins: list[tuple[str, Any]] = []  # (op, config); the last one for an op counts
listeners: list[Callable[[Any], None]] = []


def pinned(op: str, config: Any) -> contextlib.AbstractContextManager[None]:
    return _added_to(pins, (op, config))


def listening(listener: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """`listener` hears of each distinct call at least once."""
    return _added_to(listeners, listener)


@contextlib.contextmanager
def _added_to(items: list[Any], item: Any) -> Iterator[None]:
    items.append(item)
    drop_plans()
    try:
        yield
    finally:
        del items[max(at for at, each in enumerate(items) if each is item)]
        drop_plans()
