"""Pinned configs, and listeners to calls.

Both act where a plan is made, so that a call whose plan is cached pays nothing for them. Entering or leaving
either drops the cached plans. The compiled kernels stay.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from triton_ops.configs.space import Call

_Result = TypeVar("_Result")

# For the whole process, because autograd runs a backward pass in threads of its own.
pins: list[tuple[str, Any]] = []  # (op, config); the last one for an op counts
listeners: list[Callable[[Call], None]] = []
_clearers: list[Callable[[], None]] = []


def plan_cache(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Caches a function whose result depends on the store or the pins."""
    cached = functools.lru_cache(maxsize=4096)(function)
    _clearers.append(cached.cache_clear)
    return cached


def drop_plans() -> None:
    for clear in _clearers:
        clear()


def pinned(op: str, config: Any) -> contextlib.AbstractContextManager[None]:
    return _added_to(pins, (op, config))


def listening(listener: Callable[[Call], None]) -> contextlib.AbstractContextManager[None]:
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
