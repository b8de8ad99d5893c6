"""What `triton-ops tune` prints: progress on stderr, and the closing table on stdout."""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence

from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from triton_ops.core.gpu import Gpu
from triton_ops.tools.cli.terminal import new_console, new_table, say
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.space import config_text
from triton_ops.tuning.store import Entry
from triton_ops.tuning.sweeps.ledger import Ledger
from triton_ops.tuning.sweeps.sweep import Report, job_for

FIGURES = ("default µs", "tuned µs", "speed-up")


def config_of(entry: Entry) -> str:
    return config_text(entry.config) + ("" if entry.complete else " (cut short)")


def figures_of(entry: Entry) -> list[str]:
    tuned = f"{entry.us:g} ± {entry.noise_us:g}"
    if entry.default_us is None:
        return ["failed", tuned, ""]
    return [f"{entry.default_us:g}", tuned, f"{entry.default_us / entry.us:.2f}x"]


def print_dry_run(calls: Sequence[OpCase], finished: Mapping[OpCase, Entry], gpu: Gpu, verbose: bool) -> None:
    console, rows = new_console(), []
    for call in calls:
        configs = job_for(call, gpu).configs
        rows.append([str(call), config_text(configs[0]), "stored" if call in finished else str(len(configs))])
        if verbose and call not in finished:
            rows += [["", config_text(config), ""] for config in configs[1:]]
    console.print(new_table(["call", "default config"], ["candidates"], rows))
    say(console, f"{len(calls) - len(finished)} of {len(calls)} calls would be tuned for {gpu.name}. Nothing was run.")


class TuneOutput:
    """Of several ranks, only the first draws a bar, and each labels its lines."""

    def __init__(
        self,
        calls: Sequence[OpCase],
        finished: Mapping[OpCase, Entry],
        ledger: Ledger,
        verbose: bool,
        rank: int,
        ranks: int,
    ) -> None:
        self._calls, self._ledger, self._verbose = calls, ledger, verbose
        self._label = f"rank {rank} of {ranks}: " if ranks > 1 else ""
        self._entries, self._resumed = dict(finished), len(finished)
        self._errors: dict[OpCase, str] = {}
        self._log, self._total = new_console(stderr=True), len(calls) - len(finished)
        self._start = self._last_report = time.monotonic()
        self._budget = math.inf
        call_column = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.fields[status]}"),
            call_column,
            console=self._log,
            expand=True,
            transient=True,
            disable=rank > 0 or not self._log.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=self._total, status=f"0/{self._total}")

    @property
    def has_failures(self) -> bool:
        return bool(self._errors)

    @property
    def _done(self) -> int:
        return len(self._entries) + len(self._errors) - self._resumed

    @contextlib.contextmanager
    def running(self, budget: float) -> Iterator[None]:
        self._budget = budget
        with self._bar:
            yield

    def note(self, line: str) -> None:
        say(self._log, self._label + line)

    def progress(self, call: OpCase, share: float) -> None:
        done = self._done + share
        self._bar.update(self._task, completed=done, description=str(call), status=self._status(done))

    def add(self, report: Report, entry: Entry | None) -> None:
        call, outcome = report.job.call, report.outcome
        if entry:
            self._entries[call] = entry
            verdict = f"{config_text(entry.config)}, {entry.us:g} µs"
        else:
            self._errors[call] = verdict = f"not tuned: {report.error}"
        seconds, self._last_report = time.monotonic() - self._last_report, time.monotonic()
        self.note(f"[{self._status(self._done)}] {call}: {verdict} ({seconds:.1f} s)")
        for config in sorted(outcome.screened, key=outcome.screened.__getitem__) if self._verbose else ():
            is_default = config == report.job.configs[0]
            self.note(f"  {outcome.screened[config].us:.1f} µs: {config_text(config)}{' (default)' * is_default}")
        for config, reason in (outcome.failures | outcome.collapses).items():
            self.note(f"  skipped {config_text(config)}, which {reason}")

    def print_summary(self) -> None:
        console = new_console()
        rows = [self._row(call) for call in self._calls if call in self._entries or call in self._errors]
        with console:  # in one write, so that ranks do not interleave
            if rows:
                console.print(new_table(["call", "config"], FIGURES, rows))
            for line in self._closing_lines():
                say(console, self._label + line)

    def _status(self, done: float) -> str:
        count, elapsed = f"{int(done)}/{self._total}", time.monotonic() - self._start
        left = min(elapsed / done * (self._total - done) if done else math.inf, self._budget - elapsed)
        return count if left == math.inf else "{}, {}:{:02} left".format(count, *divmod(max(round(left), 0), 60))

    def _row(self, call: OpCase) -> list[str]:
        if call in self._errors:
            return [str(call), self._errors[call]]
        entry = self._entries[call]
        return [str(call), config_of(entry), *figures_of(entry)]

    def _closing_lines(self) -> Iterator[str]:
        if gains := [entry.default_us / entry.us for entry in self._entries.values() if entry.default_us]:
            yield f"Speed-up over the default, geometric mean: {statistics.geometric_mean(gains):.2f}x"
        if self._resumed:
            yield f"{self._resumed} of {len(self._calls)} calls were already stored; --force tunes them again."
        if left := self._total - self._done + sum(not entry.complete for entry in self._entries.values()):
            yield f"{left} of {len(self._calls)} calls are not finished; the same command without --force goes on."
        for op in dict.fromkeys(call.function for call in self._entries):
            yield f"Stored in {self._ledger.path_of(op)}"
