"""Between a sweep and the store: which calls are still to do, and the entry for each that is done."""

from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import triton

from triton_ops.core.device import Gpu
from triton_ops.tuning import files
from triton_ops.tuning.files import Entry
from triton_ops.tuning.folders import why_no_folder
from triton_ops.tuning.neighbours import point_of, why_outdated
from triton_ops.tuning.space import Key
from triton_ops.tuning.sweeps.sweep import Report
from triton_ops.tuning.tunable import Tunable


class Ledger:
    def __init__(self, folder: Path, gpu: Gpu) -> None:
        self._folder, self._gpu = folder, gpu

    def path_of(self, op: str) -> Path:
        return files.path_in(self._folder, self._gpu.name, op)

    def distinct(self, calls: Iterable[Tunable]) -> list[Tunable]:
        """The first of the calls that would share an entry.

        Those that would borrow from an earlier one at no distance come last, so that a short sweep covers the most.
        """
        firsts: dict[tuple[str, Key], Tunable] = {}
        for call in calls:
            firsts.setdefault((call.function, self.key_of(call)), call)
        leaders: dict[Hashable, Tunable] = {}
        for (op, key), call in firsts.items():
            leaders.setdefault((op, key.family, point_of(call.space, key)), call)
        return list(dict.fromkeys([*leaders.values(), *firsts.values()]))

    def finished(self, calls: Sequence[Tunable]) -> dict[Tunable, Entry]:
        """The calls that have a current entry from a whole search."""
        stored = {op: files.read(self.path_of(op)).entries for op in {call.function for call in calls}}
        return {
            call: entry
            for call in calls
            if (entry := stored[call.function].get(self.key_of(call)))
            and entry.complete
            and entry.revision == call.space.revision
            and not why_outdated(entry.revision, entry.triton, call.space)
        }

    def check_writable(self, calls: Iterable[Tunable]) -> None:
        if fault := why_no_folder(self._folder):
            raise files.StoreError(fault)
        for op in {call.function for call in calls}:
            files.check_writable(self.path_of(op))

    def save(self, report: Report) -> Entry | None:
        """None where there is no winner."""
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
        files.save(self.path_of(call.function), self._gpu, entry)
        return entry

    def key_of(self, call: Tunable) -> Key:
        return call.space.key_of(call.problem(self._gpu))


def _rounded(us: float, digits: int = 4) -> float:
    return float(f"{us:.{digits}g}")
