"""The results file of a benchmark run."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
import triton

import triton_ops
from triton_ops.perf.case import Result

FORMAT_VERSION = 1


@dataclass
class Run:
    gpu: str | None  # None where the kernels ran in the interpreter
    results: list[Result] = field(default_factory=list)
    wall_us: dict[str, dict[str, float]] = field(default_factory=dict)

    def mean_speedup(self, op: str) -> float | None:
        speedups = [result.speedup for result in self.results if result.op == op and result.speedup]
        return statistics.geometric_mean(speedups) if speedups else None

    def save(self, path: Path) -> None:
        versions = {module.__name__: str(module.__version__) for module in (triton_ops, torch, triton)}
        document = {"format_version": FORMAT_VERSION, "versions": versions, **asdict(self)}
        path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
