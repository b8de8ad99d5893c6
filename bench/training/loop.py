"""Trains the versions of one task side by side, and takes each one's losses, step time and peak memory."""

import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton_ops
from triton_ops.tools.bench.results import COMPILED_LOOP, OURS_COMPILED_LOOP, TrainingRun

# Plain torch; the same once more, which shows the noise; the same code under `triton_ops.enable()`; and that with a few
# lines changed to the training ops. Each has its arguments for a task's `build`, and a task may have `MORE_VERSIONS`.
# Those whose names start with "torch" or "liger" run outside `enable()`.
_VERSIONS = {
    "torch": {"uses_ops": False},
    "torch again": {"uses_ops": False},
    "enabled": {"uses_ops": False},
    "triton_ops": {"uses_ops": True},
}
_COMPILED_VERSIONS = {COMPILED_LOOP: {"uses_ops": False}, OURS_COMPILED_LOOP: {"uses_ops": True}}
_STEPS_BEFORE_CAPTURE = 2


class Task(NamedTuple):
    model: torch.nn.Module
    next_batch: Callable[[], Tensor]
    loss_of: Callable[[Tensor], Tensor]
    learning_rate: float
    compiled: Callable[..., Callable[[Tensor], Tensor]] | None = None  # for a `backend`; by default all of `loss_of`
    uses_autocast: bool = True


def train(
    task: Any, steps: int, device: torch.device, tiny: bool, graph: bool, compiled: bool, only: Collection[str] = ()
) -> dict[str, TrainingRun | None]:
    """The versions take turns on each batch, so that a change in the host's speed hits all alike.

    A task whose versions would not fit on the GPU together sets `TAKES_TURNS` to False, and they run one after another.
    Each then runs in the task's context `restoring`, if it has one. One that runs out of memory gives None.
    """
    versions = _VERSIONS | getattr(task, "MORE_VERSIONS", {}) | (_COMPILED_VERSIONS if compiled else {})
    versions = {name: arguments for name, arguments in versions.items() if name in only or not only}
    takes_turns = getattr(task, "TAKES_TURNS", True)
    groups = [list(versions)] if takes_turns else [[version] for version in versions]
    kept: dict[int, Tensor] = {}  # for later groups, because one seed need not give the same draws on a GPU

    def trainer_of(version: str) -> _Trainer:
        return _Trainer(partial(task.build, **versions[version]), version, steps, device, tiny, graph)

    def side_by_side(group: list[str]) -> dict[str, TrainingRun]:
        torch.compiler.reset()
        gc.collect()  # now, and not while a version's memory is counted
        trainers = {version: trainer_of(version) for version in group}
        for step in range(steps):
            batch = trainers[group[0]].task.next_batch()
            batch = kept.setdefault(step, batch) if len(groups) > 1 else batch
            for trainer in trainers.values():
                trainer.step(batch)
        return {version: trainer.result() for version, trainer in trainers.items()}

    if takes_turns and versions:
        trainer_of(groups[0][0]).step()  # so that no version pays for cuBLAS's workspace
    runs: dict[str, TrainingRun | None] = {}
    for group in filter(None, groups):
        try:
            with getattr(task, "restoring", contextlib.nullcontext)():
                runs |= side_by_side(group)
        except torch.OutOfMemoryError:
            runs |= dict.fromkeys(group)
    return runs


class _Trainer:
    def __init__(
        self, build: Callable[..., Task], version: str, steps: int, device: torch.device, tiny: bool, graph: bool
    ) -> None:
        self._is_plain, self._device, self._tiny = version.startswith(("torch", "liger")), device, tiny
        self._losses, self._seconds, self._held, self._peak = [], [], 0, 0
        self._wants_graph, self._update = graph, self._update_eagerly
        torch.manual_seed(0)
        with self._counting_memory(), device:
            self.task = build(tiny=tiny)
        if version in _COMPILED_VERSIONS:
            backend = "aot_eager" if tiny else "inductor"
            compiled = self.task.compiled or partial(torch.compile, self.task.loss_of)
            self.task = self.task._replace(loss_of=compiled(backend=backend))
        rate = self.task.learning_rate * (20 if tiny else 1)  # so that a wrong gradient would show within a few steps
        rate, parameters = torch.tensor(rate, device=device) if graph else rate, self.task.model.parameters()
        self._optimizer = torch.optim.AdamW(parameters, rate, fused=device.type == "cuda", capturable=graph)
        self._warm_up = torch.optim.lr_scheduler.LinearLR(self._optimizer, start_factor=0.05, total_iters=steps // 10)

    def step(self, batch: Tensor | None = None) -> None:
        batch = self.task.next_batch() if batch is None else batch
        with contextlib.nullcontext() if self._is_plain else triton_ops.enable(), self._counting_memory():
            if self._wants_graph and len(self._losses) == _STEPS_BEFORE_CAPTURE:
                self._update = self._captured(batch.clone())
            start = time.perf_counter()
            self._losses.append(self._update(batch).item())  # which waits for the GPU
            self._seconds.append(time.perf_counter() - start)
        self._warm_up.step()

    def _update_eagerly(self, batch: Tensor) -> Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self.task.uses_autocast and not self._tiny):
            loss = self.task.loss_of(batch)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss

    def _captured(self, fixed_batch: Tensor) -> Callable[[Tensor], Tensor]:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = self._update_eagerly(fixed_batch).detach()

        def replay(batch: Tensor) -> Tensor:
            fixed_batch.copy_(batch)
            graph.replay()
            return loss

        return replay

    def result(self) -> TrainingRun:
        settled = self._seconds[len(self._seconds) // 10 :]
        return TrainingRun(self._losses, statistics.median(settled) * 1000, self._peak / 1e6 or None)

    @contextlib.contextmanager
    def _counting_memory(self) -> Iterator[None]:
        """Only what this version has allocated, as the others' models are on the GPU too."""
        if self._device.type != "cuda":
            yield
            return
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        others = torch.cuda.memory_allocated() - self._held
        yield
        self._held = torch.cuda.memory_allocated() - others
        self._peak = max(self._peak, torch.cuda.max_memory_allocated() - others)


def largest_gap(run: TrainingRun, baseline: TrainingRun) -> float:
    """Between the losses of any one step, relative to the baseline's."""
    return max(abs(ours / theirs - 1) for ours, theirs in zip(run.losses, baseline.losses, strict=True))
