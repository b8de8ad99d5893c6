"""The entries of one file, nearest first. Only those that a lookup reaches are checked in full."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import triton

from triton_ops.core.gpu import Gpu
from triton_ops.tuning.calls import KeyReader
from triton_ops.tuning.folders import is_shipped
from triton_ops.tuning.notation import quoted
from triton_ops.tuning.space import Key, Space
from triton_ops.tuning.store import Entry, StoreError, check_fields, decode, read_document

MAX_DISTANCE = 1.75  # a little more than one step in each of three sizes

# Entries rank by their distance, then by that of their exact sizes, and last by their details.
_DISTANCE_WEIGHT, _DETAIL_WEIGHT = 4096, 1e-11

_Numbered = tuple[int, dict[str, Any]]  # an entry's place in the file, and its fields


class Stored(NamedTuple):
    path: Path
    key: Key
    entry: Entry
    other_gpu: Gpu | None = None  # the model that it was tuned on, if that is not the caller's

    def is_for(self, op: str, key: Key) -> bool:
        """Whether it is this call's own entry, and not a neighbour's."""
        return (self.path.stem, self.key) == (op, key)

    def has_same_load(self, key: Key, gpu: Gpu) -> bool:
        """Whether it was measured on these very sizes, with as many multiprocessors."""
        return self.key == key and (self.other_gpu or gpu).multiprocessors == gpu.multiprocessors


def point_of(space: Space, key: Key) -> tuple[float, ...]:
    """Sizes count as the next power of two, because that is what a kernel is compiled for and holds in registers."""
    return tuple([weight * (size - 1).bit_length() for weight, size in zip(space.weights, key.sizes, strict=True)])


@functools.lru_cache(maxsize=64)
def why_outdated(revision: int, version: str, space: Space, shipped: bool = False) -> str | None:
    """The shipped entries refine the heuristic, which has the same origin, so they serve under any Triton."""
    if revision not in (space.revision, *space.still_serving):
        return f"it was measured on revision {revision} of the kernels, and these are revision {space.revision}"
    if version.split(".")[:2] != triton.__version__.split(".")[:2] and not shipped:
        return f"it was measured with Triton {quoted(version)}, and this is {quoted(triton.__version__)}"
    return None


class _Family:
    """Its arrays have a column for each entry."""

    def __init__(self, space: Space, entries: Mapping[Key, _Numbered]) -> None:
        self.entries = list(entries.values())
        sizes = np.array([key.sizes for key in entries], dtype=np.float64).T.copy()
        self._space, self._logs = space, np.log2(sizes)
        self._points = np.frexp(sizes - 1)[1] * np.array(space.weights)[:, None]
        self._detail_ids, self._details = _numbered([key.detail for key in entries])
        _, self.configs = _numbered([repr(fields["config"]) for _, fields in self.entries])

    def remoteness(self, key: Key, scale: float) -> Any:
        """Ranks the entries, with infinity for one that is too far away. The key's first size counts `scale` times."""
        shift = np.log2([scale, *[1] * (len(key.sizes) - 1)])
        point = np.array(point_of(self._space, key)) + shift * self._space.weights
        logs = np.log2(np.array(key.sizes, dtype=np.float64)) + shift
        squared = np.square(self._points - point[:, None]).sum(0)
        exact = np.sqrt(np.square(self._logs - logs[:, None]).sum(0))
        differs = self._details != self._detail_ids.get(key.detail, -1)
        ranks = _DISTANCE_WEIGHT * squared + exact + _DETAIL_WEIGHT * differs
        return np.where(squared <= MAX_DISTANCE**2, ranks, np.inf)


def _numbered(values: list[Hashable]) -> tuple[dict[Hashable, int], Any]:
    ids: dict[Hashable, int] = {}
    return ids, np.array([ids.setdefault(each, len(ids)) for each in values])


class Index:
    """`report` hears of the file's faults. `other_gpu` is the file's model, where it serves another."""

    def __init__(self, path: Path, space: Space, report: Callable[[str], None], other_gpu: Gpu | None = None) -> None:
        self._path, self._space, self._report, self._other_gpu = path, space, report, other_gpu
        self._decoded: dict[int, Stored | None] = {}
        try:
            self._families = {family: _Family(space, entries) for family, entries in self._read().items()}
        except StoreError as error:
            self._families = {}
            report(str(error))

    def nearest_first(self, key: Key, gpu: Gpu) -> Iterator[tuple[float, Stored]]:
        """Yields only the nearest of the entries with one config: a call that cannot take it cannot take theirs."""
        if (family := self._families.get(key.family)) is None:
            return
        # So many rows would give each of the file's multiprocessors as much work as this GPU's have.
        ranks = family.remoteness(key, (self._other_gpu or gpu).multiprocessors / gpu.multiprocessors)
        while ranks[at := int(ranks.argmin())] < np.inf:
            if stored := self._stored(*family.entries[at]):
                yield float(ranks[at]), stored
            ranks[family.configs == family.configs[at] if stored else at] = np.inf

    def _stored(self, number: int, fields: dict[str, Any]) -> Stored | None:
        if number not in self._decoded:
            try:
                self._decoded[number] = Stored(self._path, *decode(fields, self._path.stem), self._other_gpu)
            except ValueError as error:
                self._decoded[number] = None
                self._report(f"{self._path}: entry {number}: {error}")
        return self._decoded[number]

    def _read(self) -> dict[Hashable, dict[Key, _Numbered]]:
        document, key_of = read_document(self._path), KeyReader(self._path.stem)
        families: dict[Hashable, dict[Key, _Numbered]] = {}
        faults, shipped = ["the file is empty"] * (document == {}), is_shipped(self._path)
        for number, fields in enumerate(document["entries"] if document else (), 1):
            try:
                check_fields(fields)
                key = key_of(fields["call"])
            except ValueError as error:
                faults.append(f"entry {number}: {error}")
                continue
            if reason := why_outdated(fields["revision"], fields["triton"], self._space, shipped):
                faults.append(f"the entry for {fields['call']!r} is outdated and should be tuned again: {reason}")
            else:
                families.setdefault(key.family, {})[key] = number, fields
        if faults:
            self._report(
                f"{self._path}: {faults[0]}" + (f" (and {len(faults) - 1} more entries)" if faults[1:] else "")
            )
        return families
