"""The report's part on whole training steps."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from triton_ops.tools.bench.report.blocks import Block, Table
from triton_ops.tools.bench.results import (
    COMPILED_LOOP,
    OURS,
    OURS_COMPILED_LOOP,
    TORCH,
    Training,
    TrainingRun,
    label_of,
)

_REPEATED = "torch again"
_REAL_ARCHITECTURES = {
    **{f"glm5_{tokens}k": f"3 layers of GLM-5, on {1024 * tokens} tokens" for tokens in (8, 16, 32)},
    **{f"qwen4_{tokens}k": f"3 attention layers of Qwen4, on {1024 * tokens} tokens" for tokens in (8, 32)},
    "qwen3": "Qwen3-0.6B",
    "qwen3_prompts": "Qwen3-0.6B, with 60% of the labels ignored",
    "qwen3_moe": "6 layers of Qwen3-30B-A3B",
}
_TITLES = {  # of the tasks, and of their versions
    **_REAL_ARCHITECTURES,
    "liger": "Liger",
    "moe": "A small mixture of experts",
    "sae": "A small sparse autoencoder",
    "sae_large": "A large sparse autoencoder",
    "distill": "Top-k distillation, with no attention",
    "policy": "A GRPO update, with no attention",
    TORCH: "Eager torch",
    _REPEATED: "Eager torch again",
    COMPILED_LOOP: "torch.compile",
    "enabled": "No code change",
    "torch with our experts": "Our experts alone",
    OURS: "Our ops",
    "no logits": "Our ops, with no logits",
    OURS_COMPILED_LOOP: "Our ops under torch.compile",
}
_INTRODUCTIONS = {
    True: "The Qwen3 models are real architectures, with random weights.",
    False: "The made-up models consist largely of the lines that our ops replace, so a real model gains less.",
}
_SUMMARIES = {  # by the version and its baseline
    (OURS, TORCH): "With our ops, a whole step is {} times as fast as in eager torch.",
    (OURS, COMPILED_LOOP): "With our ops and no compiler, it is {} times as fast as under torch.compile.",
    (OURS_COMPILED_LOOP, COMPILED_LOOP): "Where both sides use torch.compile, ours is {} times as fast.",
}


def steps(training: Training) -> Iterator[Block]:
    for is_real, introduction in _INTRODUCTIONS.items():
        if tasks := [runs for task, runs in training.tasks.items() if (task in _REAL_ARCHITECTURES) == is_real]:
            yield introduction
            yield from _summaries(tasks)
    versions = ", ".join(f"{name} {version}" for name, version in training.versions.items())
    manner = "replayed from a CUDA graph" if training.graph else "with the host's work and the optimiser"
    yield f"A time is a step's median wall time, {manner}. It was taken on {training.gpu or 'no GPU'}, with {versions}."
    if not any(COMPILED_LOOP in runs for runs in training.tasks.values()):
        yield "These steps were not run under torch.compile."
    for task, runs in training.tasks.items():
        figures = ["ms", "Over eager", *["Over compiled"] * (COMPILED_LOOP in runs), "Peak, MB", "Of eager's"]
        rows = [[_title(name), *_costs(runs, name)] for name in runs if name != _REPEATED]
        yield Table([_title(task)], figures, rows)


def _summaries(tasks: Sequence[Mapping[str, TrainingRun]]) -> Iterator[str]:
    for (version, baseline), summary in _SUMMARIES.items():
        compared = [runs for runs in tasks if version in runs and baseline in runs]
        if leads := sorted(runs[baseline].step_ms / runs[version].step_ms for runs in compared):
            yield summary.format(" to ".join(dict.fromkeys(f"{lead:.2f}" for lead in (leads[0], leads[-1]))))


def curves(training: Training) -> Iterator[Block]:
    yield (
        "A gap is between a version's loss and that of eager torch at the same step. Eager torch was run twice, which"
        " shows the noise."
    )
    rows = [
        [
            _title(task),
            _title(name),
            str(len(run.losses)),
            *(f"{loss:.4f}" for loss in _samples(run)),
            *_gaps(run, runs),
        ]
        for task, runs in training.tasks.items()
        for name, run in runs.items()
    ]
    losses = ["Loss after a quarter", "After half", "At the end"]
    yield Table(["Job", "Version"], ["Steps", *losses, "Mean gap", "Largest gap"], rows)


def _title(name: str) -> str:
    return label_of(_TITLES.get(name, name))


def _costs(runs: Mapping[str, TrainingRun], name: str) -> list[str]:
    run, eager = runs[name], runs.get(TORCH)

    def over(other: str) -> str:
        lead = runs[other].step_ms / run.step_ms if other in runs and other != name else None
        return f"{lead:.2f}x" + " (slower)" * (round(lead, 2) < 1) if lead else ""

    memory = [f"{run.peak_mb:.0f}" if run.peak_mb else ""]
    memory += [
        f"{run.peak_mb / eager.peak_mb:.0%}" if run.peak_mb and eager and eager.peak_mb and name != TORCH else ""
    ]
    return [f"{run.step_ms:.2f}", over(TORCH), *[over(COMPILED_LOOP)] * (COMPILED_LOOP in runs), *memory]


def _samples(run: TrainingRun) -> list[float]:
    return [run.losses[max(len(run.losses) // parts - 1, 0)] for parts in (4, 2, 1)]


def _gaps(run: TrainingRun, runs: Mapping[str, TrainingRun]) -> list[str]:
    theirs = runs[TORCH].losses if runs.get(TORCH, run) is not run else []
    gaps = [abs(ours / loss - 1) for ours, loss in zip(run.losses, theirs, strict=False) if loss]
    largest = max(gaps, key=lambda gap: (gap != gap, gap), default=0)  # a NaN must show
    return [f"{statistics.fmean(gaps):.2%}", f"{largest:.2%}"] if gaps else ["", ""]
