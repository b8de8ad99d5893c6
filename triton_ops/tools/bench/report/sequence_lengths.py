"""The report's charts of a step's time and memory against the sequence length, for models with top-k attention."""

from collections.abc import Iterator, Mapping

from triton_ops.tools.bench.report import charts
from triton_ops.tools.bench.report.blocks import Block, Chart
from triton_ops.tools.bench.report.titles import TOPK_ATTENTION_TASKS, title_of
from triton_ops.tools.bench.results import COMPILED_LOOP, OURS, OURS_COMPILED_LOOP, TORCH, Training


def against_the_length(training: Training) -> Iterator[Block]:
    for model, tasks in TOPK_ATTENTION_TASKS.items():
        if sum(task in training.tasks for task in tasks.values()) > 1:
            lines = [_line(training, tasks, version) for version in (TORCH, COMPILED_LOOP, OURS, OURS_COMPILED_LOOP)]
            svg = charts.step_costs(model, [line for line in lines if line.ms or line.out_of_memory])
            yield Chart(f"{model}: the time and the peak memory of a step, against the sequence length", svg)


def _line(training: Training, tasks: Mapping[int, str], version: str) -> charts.StepLine:
    runs = {tokens: run for tokens, task in tasks.items() if (run := training.tasks.get(task, {}).get(version))}
    return charts.StepLine(
        title_of(version),
        is_ours=version in (OURS, OURS_COMPILED_LOOP),
        is_compiled=version in (COMPILED_LOOP, OURS_COMPILED_LOOP),
        ms=[(tokens, run.step_ms) for tokens, run in runs.items()],
        gb=[(tokens, run.peak_mb / 1000) for tokens, run in runs.items() if run.peak_mb],
        out_of_memory=[tokens for tokens, task in tasks.items() if version in training.out_of_memory.get(task, ())],
    )
