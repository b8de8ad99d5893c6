"""Finds the config for a problem: a pin, a stored entry, the nearest neighbour, or else the heuristic."""

import functools
import math
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import triton

from triton_ops.configs import overrides
from triton_ops.configs.files import Entry, StoreError, path_in, read
from triton_ops.configs.folders import folders, is_shipped
from triton_ops.configs.notation import quoted
from triton_ops.configs.space import Key, Space, config_text
from triton_ops.runtime.plan import Plan

MAX_DISTANCE = 1.75  # a little more than one step in each of three sizes

_Built = TypeVar("_Built")
_warned: set[Path] = set()


class ConfigWarning(UserWarning):
    """A file of stored configs has entries that cannot be used. Results are not affected."""


class Stored(NamedTuple):
    path: Path
    key: Key
    entry: Entry
    point: tuple[float, ...]
    logs: tuple[float, ...]

    def is_for(self, op: str, key: Key) -> bool:
        """Rather than for a neighbour."""
        return (self.path.stem, self.key) == (op, key)


def choose(
    space: Space, op: str, gpu_name: str, problem: Any, build: Callable[[Plan], _Built]
) -> tuple[_Built, Stored | None]:
    """What `build` makes of the plan, and the entry that decided it, if one did."""
    for name, config in reversed(overrides.pins):
        if name == op:
            if config and (objection := space.objection(config, problem)):
                raise ValueError(f"{op}: the pinned config, {config_text(config)}, is illegal here: {objection}")
            return build(space.plan(problem, config)), None
    key = space.key_of(problem)
    for stored in _nearest_first(space, op, gpu_name, key):
        config = stored.entry.config
        if config is None:
            return build(space.plan(problem, None)), stored
        if not space.objection(config, problem) and (stored.key == key or space.may_borrow(config, problem)):
            try:
                return build(space.plan(problem, config)), stored
            except Exception as error:  # whatever the compiler or the driver makes of it, there is another config
                _warn(stored.path, f"{stored.path}: {config_text(config)} failed with {type(error).__name__}")
    return build(space.plan(problem, None)), None


def why_outdated(entry: Entry, space: Space, shipped: bool = False) -> str | None:
    """The shipped entries refine the heuristic, which has the same origin, so they serve under any Triton."""
    if entry.revision != space.revision:
        return f"it was measured on revision {entry.revision} of the kernels, and these are revision {space.revision}"
    if entry.triton.split(".")[:2] != triton.__version__.split(".")[:2] and not shipped:
        return f"it was measured with Triton {quoted(entry.triton)}, and this is {quoted(triton.__version__)}"
    return None


def reload() -> None:
    """Each file is otherwise read once in a process."""
    _families.cache_clear()
    _warned.clear()
    overrides.drop_plans()


def _nearest_first(space: Space, op: str, gpu_name: str, key: Key) -> list[Stored]:
    """The sort is stable, so ties go to the op's own entries, and then to the folder that comes first."""
    point, logs = point_of(space, key), _logs(key)
    near = [
        stored
        for owner, its_space in filter(None, [(op, space), space.lender])
        for folder in folders().values()
        for stored in _families(path_in(folder, gpu_name, owner), its_space).get(key.family, ())
        if math.dist(stored.point, point) <= MAX_DISTANCE
    ]

    def remoteness(stored: Stored) -> tuple[float, float, bool]:
        return math.dist(stored.point, point), math.dist(stored.logs, logs), stored.key.detail != key.detail

    return sorted(near, key=remoteness)


def point_of(space: Space, key: Key) -> tuple[float, ...]:
    """Sizes count as the next power of two, because that is what a kernel is compiled for and holds in registers."""
    return tuple(weight * (size - 1).bit_length() for weight, size in zip(space.weights, key.sizes, strict=True))


def _logs(key: Key) -> tuple[float, ...]:
    return tuple(map(math.log2, key.sizes))


@functools.cache
def _families(path: Path, space: Space) -> dict[Hashable, list[Stored]]:
    try:
        contents = read(path, space)
    except StoreError as error:
        _warn(path, str(error))
        return {}
    families: dict[Hashable, list[Stored]] = {}
    faults = list(contents.faults)
    for key, entry in contents.entries.items():
        if reason := why_outdated(entry, space, is_shipped(path)):
            faults.append(f"the entry for {entry.call!r} is outdated and should be tuned again: {reason}")
        else:
            families.setdefault(key.family, []).append(Stored(path, key, entry, point_of(space, key), _logs(key)))
    if faults:
        _warn(path, f"{path}: {faults[0]}" + (f" (and {len(faults) - 1} more entries)" if faults[1:] else ""))
    return families


def _warn(path: Path, message: str) -> None:
    if path not in _warned:
        _warned.add(path)
        advice = "Other configs are used, with the same results; `triton-ops configs list` shows every fault."
        warnings.warn(f"{message}. {advice}", ConfigWarning, stacklevel=2)
