"""Between a sweep and the store: which calls are still to do, and the entry for each that is done."""

from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import triton

from triton_ops.core.gpu import Gpu
from triton_ops.tuning import store
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.folders import why_no_folder
from triton_ops.tuning.index import point_of, why_outdated
from triton_ops.tuning.space import Key
from triton_ops.tuning.store import Entry
from triton_ops.tuning.sweeps.sweep import Report


class Ledger:
    def __init__(self, folder: Path, gpu: Gpu) -> None:
        self._folder, self._gpu = folder, gpu

    def path_of(self, op: str) -> Path:
        return store.path_in(self._folder, self._gpu.name, op)

    def distinct(self, calls: Iterable[OpCase]) -> list[OpCase]:
        """The first of the calls that would share an entry.

        Those that would borrow from an earlier one at no distance come last, so that a short sweep covers the most.
        """
        firsts: dict[tuple[str, Key], OpCase] = {}
        for call in calls:
            firsts.setdefault((call.function, self.key_of(call)), call)
        leaders: dict[Hashable, OpCase] = {}
        for (op, key), call in firsts.items():
            leaders.setdefault((op, key.family, point_of(call.space, key)), call)
        return list(dict.fromkeys([*leaders.values(), *firsts.values()]))

    def finished(self, calls: Sequence[OpCase]) -> dict[OpCase, Entry]:
        """The calls that have a current entry from a whole search."""
        stored = {op: store.read(self.path_of(op)).entries for op in {call.function for call in calls}}
        return {
            call: entry
            for call in calls
            if (entry := stored[call.function].get(self.key_of(call)))
            and entry.complete
            and entry.revision == call.space.revision
            and not why_outdated(entry.revision, entry.triton, call.space)
        }

    def check_writable(self, calls: Iterable[OpCase]) -> None:
        if fault := why_no_folder(self._folder):
            raise store.StoreError(fault)
        for op in {call.function for call in calls}:
            store.check_writable(self.path_of(op))

    def save(self, report: Report) -> Entry | None:
        """Stores and returns the entry, or gives None where there is no winner."""
        (call, planner, configs, _), outcome = report.job, report.outcome
        if not outcome.timing:
            return None
        entry = Entry(
            call=str(call),
            config=None if outcome.winner == configs[0] else outcome.winner,
            us=_rounded(outcome.timing.us),
            noise_us=_rounded(outcome.timing.noise_us, digits=2),
            default_us=_rounded(outcome.default_timing.us) if outcome.default_timing else None,
            complete=outcome.complete,
            triton=triton.__version__,
            revision=planner.space.revision,
        )
        store.save(self.path_of(call.function), self._gpu, entry)
        return entry

    def key_of(self, call: OpCase) -> Key:
        return call.space.key_of(call.problem(self._gpu))


def _rounded(us: float, digits: int = 4) -> float:
    return float(f"{us:.{digits}g}")
