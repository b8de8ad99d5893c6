"""Counts a script's steps by its optimiser, and takes them through the stages of a profile."""

import contextlib
import math
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.profiler import ProfilerActivity

from triton_ops.core.compat import untraced, would_lose_a_mode
from triton_ops.profiling.dataflow import LABEL, Node, Recorder

_TURN = "triton_ops starts to record"
_Stage = Generator[None, bool, Any]  # each `yield` waits for a step's end, and gets False if the script ended first


@dataclass
class Profile:
    seen_steps: int = 0
    recorded_steps: int = 0
    nodes: list[Node] = field(default_factory=list)
    recorded_us: float = 0.0  # the GPU time of all the recorded steps
    wall_us: float | None = None  # of one step as the script runs it, and None with no GPU
    busy_us: float = 0.0  # the part of that in which the GPU works
    is_compiled: bool = False
    is_hidden: bool = False  # the optimiser steps inside a compiled function, where the recorder cannot start

    @property
    def is_timed(self) -> bool:
        return self.recorded_us > 0


class _EnoughSteps(BaseException):
    """It passes a script's `except Exception`."""


def profile_steps(script: Callable[[], None], skip: int, steps: int) -> Profile:
    """Runs `script` until it has taken enough steps, or ends. The first, with the script's set-up, never counts."""
    profile = Profile()
    counter = _Counter(stages := _stages(profile, skip, steps), profile)
    with (
        contextlib.closing(stages),
        register_optimizer_step_pre_hook(counter.enter),
        register_optimizer_step_post_hook(counter.leave),
        contextlib.suppress(_EnoughSteps),
    ):
        try:
            script()
        except SystemExit as ending:
            if ending.code:
                raise
        while profile.seen_steps:
            counter.advance(False)
    return profile


class _Counter:
    """Of several optimisers it follows the first to step, for as long as that one lives."""

    def __init__(self, stages: _Stage, profile: Profile) -> None:
        self._stages, self._profile, self._depth = stages, profile, 0
        self._followed: Callable[[], Any] = lambda: None
        next(stages)

    @untraced
    def enter(self, optimiser: Any, *_: Any) -> None:
        if self._followed() is None:
            self._followed, self._depth = weakref.ref(optimiser), 0
        self._depth += optimiser is self._followed()  # a subclass's `step` may call its parent's

    @untraced
    def leave(self, optimiser: Any, *_: Any) -> None:
        if optimiser is self._followed():
            self._depth -= 1
            if self._depth == 0 and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
                self._profile.seen_steps += 1
                self.advance(True)

    def advance(self, has_stepped: bool) -> None:
        try:
            self._stages.send(has_stepped)
        except StopIteration:
            raise _EnoughSteps from None


def _stages(profile: Profile, skip: int, steps: int) -> _Stage:
    """Each measurement gets steps of its own, because the profiler slows the host, and the recorder far more."""
    yield
    if would_lose_a_mode():
        profile.is_hidden = True
        return
    if gpus := _gpus_in_use():
        yield from _waiting(skip - 1, gpus)
        start = time.perf_counter()
        yield from _waiting(steps, gpus)
        profile.wall_us = (time.perf_counter() - start) * 1e6 / steps
    # One session serves both stages. A range that began in one and ended in the next would write to freed memory.
    recorder, recorded = Recorder(), 0
    with _profiler(gpus) as session:
        yield from _waiting(steps * bool(gpus), gpus)
        with torch.profiler.record_function(_TURN):
            pass
        with torch.compiler.set_stance("force_eager"), recorder:
            while profile.recorded_steps < steps and (yield from _waiting(1, gpus)):
                profile.recorded_steps, recorded = profile.recorded_steps + 1, len(recorder.nodes)
    _add_events(recorder.nodes, events := session.events())
    profile.nodes = [node for node in recorder.nodes[:recorded] if not node.is_view]
    turn, spans = min(each.time_range.start for each in events if each.name == _TURN), _spans_on_gpu(events)
    profile.busy_us = _covered([each for each in spans if each[0] < turn]) / steps
    profile.recorded_us = sum(end - start for start, end in spans if start >= turn)
    profile.is_compiled = any(each.name.startswith("Torch-Compiled Region") for each in events)


def _waiting(steps: int, gpus: Sequence[int]) -> _Stage:
    """For so many steps, and then for the GPUs. Returns whether they all came."""
    for _ in range(steps):
        if not (yield):
            return False
    for index in gpus:
        torch.cuda.synchronize(index)
    return True


def _gpus_in_use() -> list[int]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [index for index in range(count) if torch.cuda.memory_reserved(index)]


def _profiler(gpus: Sequence[int]) -> torch.profiler.profile:
    if not gpus:
        os.environ.setdefault("KINETO_LOG_LEVEL", "7")  # or it reports the missing GPU as an error
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * bool(gpus)]
    return torch.profiler.profile(activities=activities, acc_events=True)  # or it warns of cycles, which we do not have


def _spans_on_gpu(events: Iterable[Any]) -> list[tuple[float, float]]:
    """Of its kernels and copies. A label has a span there too, which covers the gaps between them."""
    on_gpu = [each for each in events if each.device_type.name == "CUDA" and not each.is_user_annotation]
    return [(each.time_range.start, each.time_range.end) for each in on_gpu]


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """Time in which several streams work counts once."""
    total, until = 0.0, -math.inf
    for start, end in sorted(spans):
        total, until = total + max(end - max(start, until), 0), max(until, end)
    return total


def _add_events(nodes: Sequence[Node], events: Iterable[Any]) -> None:
    for event in events:
        if event.device_type.name == "CPU" and event.name.startswith(LABEL):
            node, caller = nodes[int(event.name.removeprefix(LABEL))], event
            node.gpu_us = event.device_time_total
            while caller := caller.cpu_parent:
                if caller.name == "aten::quantile":
                    node.quantile = caller.id
