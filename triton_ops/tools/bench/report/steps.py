"""The report's part on whole training steps."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from triton_ops.tools.bench.report.blocks import Block, Table
from triton_ops.tools.bench.report.sequence_lengths import against_the_length
from triton_ops.tools.bench.report.titles import REAL_ARCHITECTURES, REPEATED, title_of
from triton_ops.tools.bench.results import COMPILED_LOOP, OURS, OURS_COMPILED_LOOP, TORCH, Training, TrainingRun

_OUT_OF_MEMORY = "out of memory"
_COMPARISONS = {"torch.compile": (OURS_COMPILED_LOOP, COMPILED_LOOP), "eager torch": (OURS, TORCH)}


def real_steps(training: Training) -> Iterator[Block]:
    if tasks := [task for task in REAL_ARCHITECTURES if task in training.tasks]:
        yield from _overview(training, tasks, "These are real architectures, with random weights.")
        yield from against_the_length(training)
        yield from (_versions(training, task) for task in tasks)


def made_up_steps(training: Training) -> Iterator[Block]:
    if tasks := [task for task in training.tasks if task not in REAL_ARCHITECTURES]:
        caveat = "These models consist largely of the lines that our ops replace, so a real model gains less."
        yield from _overview(training, tasks, caveat)
        yield from (_versions(training, task) for task in tasks)


def _overview(training: Training, tasks: Sequence[str], introduction: str) -> Iterator[Block]:
    summaries = []
    for baseline, (ours, theirs) in _COMPARISONS.items():
        compared = [runs for task in tasks if {ours, theirs} <= (runs := training.tasks[task]).keys()]
        if leads := sorted(runs[theirs].step_ms / runs[ours].step_ms for runs in compared):
            span = " to ".join(dict.fromkeys(f"{lead:.2f}" for lead in (leads[0], leads[-1])))
            summaries.append(f"Added to {baseline}, our ops make a whole step {span} times as fast.")
    yield from filter(None, (" ".join(summaries), introduction))
    figures = [heading for baseline in _COMPARISONS for heading in (f"Over {baseline}", "Peak GB, ours / its")]
    rows = [
        [title_of(task), *(cell for pair in _COMPARISONS.values() for cell in _compared(training, task, *pair))]
        for task in tasks
    ]
    yield Table(["Model"], figures, rows)
    versions = ", ".join(f"{name} {version}" for name, version in training.versions.items())
    manner = "replayed from a CUDA graph" if training.graph else "with the host's work and the optimiser"
    yield (
        "Against torch.compile, our side is compiled too. A cell is empty where a side has no figure. A time is a"
        f" step's median wall time, {manner}. It was taken on {training.gpu or 'no GPU'}, with {versions}."
    )
    if any("enabled" in training.tasks[task] for task in tasks):
        yield f'Below, "{title_of("enabled")}" is eager torch under triton_ops.enable(), which makes its top-k ours.'
    if training.unfinished:
        yield "The training run was interrupted, so its last models are missing."


def _compared(training: Training, task: str, ours: str, theirs: str) -> list[str]:
    """Returns the cells of the speed-up and of both sides' memory."""
    runs = training.tasks[task]

    def gigabytes(version: str) -> str:
        if version in training.out_of_memory.get(task, ()):
            return _OUT_OF_MEMORY
        return f"{peak / 1000:.1f}" if version in runs and (peak := runs[version].peak_mb) else ""

    memory = [gigabytes(ours), gigabytes(theirs)]
    return [_speedup(runs, ours, theirs), " / ".join(memory) if all(memory) else ""]


def _speedup(runs: Mapping[str, TrainingRun], name: str, other: str) -> str:
    if name == other or name not in runs or other not in runs:
        return ""
    lead = runs[other].step_ms / runs[name].step_ms
    return f"{lead:.2f}x" + " (slower)" * (round(lead, 2) < 1)


def _versions(training: Training, task: str) -> Table:
    runs = training.tasks[task]
    baselines = {"Over compiled": COMPILED_LOOP, "Over eager": TORCH}
    baselines = {heading: other for heading, other in baselines.items() if other in runs}
    rows = [
        [
            title_of(name),
            f"{run.step_ms:.2f}",
            *(_speedup(runs, name, other) for other in baselines.values()),
            f"{run.peak_mb:.0f}" if run.peak_mb else "",
        ]
        for name, run in runs.items()
        if name != REPEATED
    ]
    failed = [name for name in training.out_of_memory.get(task, ()) if name != REPEATED]
    rows += [[title_of(name), "", *[""] * len(baselines), _OUT_OF_MEMORY] for name in failed]
    return Table([title_of(task)], ["ms", *baselines, "Peak, MB"], rows)


def curves(training: Training) -> Iterator[Block]:
    yield (
        "A gap is between a version's loss and that of eager torch at the same step. Eager torch was run twice, which"
        " shows the noise."
    )
    rows = [
        [
            title_of(task),
            title_of(name),
            str(len(run.losses)),
            *(f"{loss:.4f}" for loss in _samples(run)),
            *_gaps(run, runs),
        ]
        for task, runs in training.tasks.items()
        for name, run in runs.items()
    ]
    losses = ["Loss after a quarter", "After half", "At the end"]
    yield Table(["Job", "Version"], ["Steps", *losses, "Mean gap", "Largest gap"], rows)


def _samples(run: TrainingRun) -> list[float]:
    return [run.losses[max(len(run.losses) // parts - 1, 0)] for parts in (4, 2, 1)]


def _gaps(run: TrainingRun, runs: Mapping[str, TrainingRun]) -> list[str]:
    theirs = runs[TORCH].losses if runs.get(TORCH, run) is not run else []
    gaps = [abs(ours / loss - 1) for ours, loss in zip(run.losses, theirs, strict=False) if loss]
    largest = max(gaps, key=lambda gap: (gap != gap, gap), default=0)  # a NaN must show
    return [f"{statistics.fmean(gaps):.2%}", f"{largest:.2%}"] if gaps else ["", ""]
