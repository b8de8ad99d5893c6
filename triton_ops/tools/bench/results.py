"""What a benchmark run found."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton

import triton_ops
from triton_ops.tuning.data import DATA_KINDS, HARD_DATA, USUAL_DATA
from triton_ops.tuning.timing import LEAST_NOISE, Timing


def printable(text: str) -> str:
    """A user's text, with its control characters spelled out."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def label_of(text: str) -> str:
    """Short enough for a chart."""
    text = printable(text)
    return text if len(text) <= 100 else text[:97] + "..."


OURS = "triton_ops"
TORCH = "torch"
COMPILED = "torch.compile"
COMPILED_LOOP, OURS_COMPILED_LOOP = "torch compiled", "triton_ops compiled"  # versions of a training loop
_GATHERING_OPS = ("sparse_matmul ", "gather_linear ", "sparse_attention ")


@dataclass(frozen=True)
class Result:
    op: str
    name: str
    parameters: Mapping[str, Any]
    summary: str
    status: str  # "exact", "wrong", "out of memory" or "failed"
    nbytes: int = 0  # in the inputs and the results
    gpu_us: Mapping[str, float] = field(default_factory=dict)
    peak_bytes: Mapping[str, int] = field(default_factory=dict)
    noise_us: Mapping[str, float] = field(default_factory=dict)
    error: str = ""  # why it failed, or why a first timing of an exact case did
    wall_us: Mapping[str, float] = field(default_factory=dict)
    plans: Sequence[Mapping[str, str]] = field(default_factory=list)  # of the calls that take a config
    default_us: float | None = None  # ours with the heuristic's configs, where it ran with stored ones
    baseline_errors: Mapping[str, str] = field(default_factory=dict)  # of those that could not run

    @property
    def title(self) -> str:
        return f"{self.name}: {self.summary}"

    @property
    def group(self) -> str:
        """Cases that belong in one mean."""
        data = self.parameters.get("data", USUAL_DATA)
        notes = {
            " grid": self.name == "grid",
            ", hard data": data in HARD_DATA,
            ", other data": data not in (*DATA_KINDS, "given"),
            ", with backward": self.is_backward,
        }
        return self.op + "".join(filter(notes.get, notes))

    @property
    def is_backward(self) -> bool:
        return bool(self.parameters.get("backward"))

    def timing_of(self, name: str) -> Timing:
        return Timing(self.gpu_us[name], self.noise_us.get(name, LEAST_NOISE * self.gpu_us[name]))

    @property
    def timing(self) -> Timing | None:
        """Ours."""
        return self.timing_of(OURS) if OURS in self.gpu_us else None

    @property
    def fastest_baseline(self) -> str:
        return min((name for name in self.gpu_us if name != OURS), key=self.gpu_us.__getitem__)

    @property
    def lead(self) -> float:
        """The speed-up over the fastest baseline."""
        return self.lead_over(self.fastest_baseline)

    def lead_over(self, baseline: str) -> float:
        return self.gpu_us[baseline] / self.gpu_us[OURS]

    @property
    def tb_per_s(self) -> float | None:
        """A backward pass reads more than `nbytes`, and an op that gathers may read far less."""
        gathers = any(plan["call"].startswith(_GATHERING_OPS) for plan in self.plans)
        return None if self.is_backward or gathers else self.nbytes / self.gpu_us[OURS] / 1e6


def mean_lead(results: Sequence[Result]) -> float:
    return statistics.geometric_mean(result.lead for result in results)


@dataclass
class Run:
    gpu: str | None  # None where the kernels ran in the interpreter
    results: list[Result] = field(default_factory=list)
    wall_us: dict[str, dict[str, float]] = field(default_factory=dict)
    copy_tb_per_s: float | None = None
    versions: dict[str, str] = field(
        default_factory=lambda: {module.__name__: str(module.__version__) for module in (triton_ops, torch, triton)}
    )
    unfinished: str | None = None  # until its last case is done, a digest of what it is a run of

    def timed(self, least_baselines: int = 0) -> dict[str, list[Result]]:
        """The cases with our time, by group."""
        groups: dict[str, list[Result]] = {}
        for result in self.results:
            if OURS in result.gpu_us and len(result.gpu_us) > least_baselines:
                groups.setdefault(result.group, []).append(result)
        return groups

    def compared(self) -> dict[str, list[Result]]:
        return self.timed(least_baselines=1)


@dataclass(frozen=True)
class TrainingRun:
    losses: Sequence[float]
    step_ms: float  # the median after the first tenth of the steps, without making the batch
    peak_mb: float | None


@dataclass
class Training:
    """What `python bench/training` found."""

    gpu: str | None
    versions: dict[str, str]
    tasks: dict[str, dict[str, TrainingRun]]  # by task and version
    graph: bool = False
    out_of_memory: dict[str, list[str]] = field(default_factory=dict)  # such versions of each task
    unfinished: str | None = None  # as in a `Run`
