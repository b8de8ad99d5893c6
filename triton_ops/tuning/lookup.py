"""Finds the config for a problem: a pin, a stored entry, the nearest neighbour, another model's, or the heuristic."""

import contextlib
import functools
import heapq
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from triton import OutOfResources

from triton_ops.core.entry import drop_plans
from triton_ops.core.gpu import Gpu
from triton_ops.core.plan import Plan
from triton_ops.tuning import overrides
from triton_ops.tuning.folders import folders, stored_files, stray_files, why_no_folder, why_stray
from triton_ops.tuning.index import Index, Stored
from triton_ops.tuning.space import Key, Space, config_text
from triton_ops.tuning.store import StoreError, folder_name, path_in, read_gpu

_warned: set[Path] = set()


class ConfigWarning(UserWarning):
    """A file of stored configs has entries that cannot be used. Results are not affected."""


def choose(call: Any, gpu: Gpu, build: Callable[[Plan], Any] = lambda plan: plan) -> tuple[Any, Stored | None]:
    """What `build` makes of the plan for a `Tunable` call, and the entry that decided it, if one did."""
    op, space, problem = call.function, call.space, call.problem(gpu)
    for name, config in reversed(overrides.pins):
        if name == op:
            if config and (reason := space.why_illegal(config, problem)):
                raise ValueError(f"{op}: the pinned config, {config_text(config)}, is illegal here: {reason}")
            try:
                return (build(call.plan(problem, config)) if config else by_heuristic(call, problem, build)), None
            except OutOfResources as error:
                cause = f"it needs {error.required} of {error.name}, and this GPU has {error.limit}"
                raise ValueError(f"{op}: the pinned config, {config_text(config)}, is illegal here: {cause}") from None
    key = space.key_of(problem)
    for stored in _nearest_first(space, op, gpu, key):
        config = stored.entry.config
        if config is None:
            return by_heuristic(call, problem, build), stored
        if space.why_illegal(config, problem):
            continue
        if stored.has_same_load(key, gpu) or space.may_borrow(config, problem):
            try:
                return build(call.plan(problem, config)), stored
            except Exception as error:  # whatever the compiler or the driver makes of it, there is another config
                _warn(stored.path, f"{stored.path}: {config_text(config)} failed with {type(error).__name__}")
    return by_heuristic(call, problem, build), None


def by_heuristic(call: Any, problem: Any, build: Callable[[Plan], Any]) -> Any:
    """Only the compiler knows how much shared memory a config takes, so one that does not fit gives way to another."""
    plan = call.plan(problem, None)
    try:
        return build(plan)
    except OutOfResources:
        legal = (each for each in call.space.candidates(problem) if not call.space.why_illegal(each, problem))
        for config in sorted(dict.fromkeys(legal), key=functools.partial(_distance, plan.config)):
            with contextlib.suppress(OutOfResources):
                return build(call.plan(problem, config))
        raise


def _distance(config: Any, other: Any) -> tuple[bool, bool, float]:
    """Nearest are those of the same algorithm, with no field that is larger, that differ the least."""
    if type(other) is not type(config):
        return True, True, 0
    ratios = [(getattr(other, name) + 1) / (value + 1) for name, value in vars(config).items()]
    return False, max(ratios) > 1, sum(abs(math.log(each)) for each in ratios)


def reload() -> None:
    """Forgets what was read. Each file is otherwise read once in a process."""
    _index.cache_clear()
    _of_other_models.cache_clear()
    _warned.clear()
    drop_plans()


def _nearest_first(space: Space, op: str, gpu: Gpu, key: Key) -> Iterator[Stored]:
    """This model's entries, and then the others'. Ties go to the op's own, and then to the folder that comes first."""

    def merged(indexes: Iterable[Index]) -> Iterator[Stored]:
        by_file = [each.nearest_first(key, gpu) for each in indexes]
        return (stored for _, stored in heapq.merge(*by_file, key=operator.itemgetter(0)))

    owners, searched = dict.fromkeys([op, space.lender or op]), tuple(folders().values())
    yield from merged(_index(folder, gpu.name, owner, space) for owner in owners for folder in searched)
    yield from merged(each for owner in owners for each in _of_other_models(searched, gpu, owner, space))


@functools.cache
def _index(folder: Path, gpu_name: str, op: str, space: Space) -> Index:
    path = path_in(folder, gpu_name, op)
    if fault := why_no_folder(folder):
        _warn(folder, fault)
    for stray in stray_files(folder, gpu_name, op):
        _warn(stray, f"{stray} is ignored: {why_stray(stray)}")
    return Index(path, space, functools.partial(_warn, path))


@functools.cache
def _of_other_models(searched: tuple[Path, ...], gpu: Gpu, op: str, space: Space) -> list[Index]:
    """Finds the files of this architecture. Their faults pass in silence, as no sweep on this GPU could mend them."""
    indexes = []
    for path in stored_files(searched) if gpu.architecture else ():
        if path.stem == op and not why_stray(path) and path.parent.name != folder_name(gpu.name):
            with contextlib.suppress(StoreError):
                if (other := read_gpu(path)) and other.architecture == gpu.architecture:
                    indexes.append(Index(path, space, lambda fault: None, other))
    return indexes


def _warn(path: Path, message: str) -> None:
    if path not in _warned:
        _warned.add(path)
        advice = "Other configs are used, with the same results; `triton-ops configs list` shows every fault."
        warnings.warn(f"{message}. {advice}", ConfigWarning, stacklevel=2)
