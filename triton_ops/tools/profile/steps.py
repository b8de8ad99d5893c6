"""Counts a script's steps by its optimiser, and takes them through the stages of a profile."""

import contextlib
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.profiler import ProfilerActivity

from triton_ops.core import compat
from triton_ops.tools.profile.dataflow import LABEL, Node, Recorder
from triton_ops.tools.profile.forks import Forks

_TURN = "triton_ops starts to record"
_COMPILED_OPTIMISER = (
    "steps its optimiser inside torch.compile, which hides its ops. "
    "To profile its eager steps, set TORCHDYNAMO_DISABLE=1"
)
_OWN_PROFILER = "runs torch's profiler while it trains, and a process can have only one. Switch the script's off"
_OTHER_THREAD = "steps its optimiser in a thread in which no backward pass was seen. Do both in one thread"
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
    obstacle: str | None = None  # why there is no profile, as it follows the script's name

    @property
    def is_timed(self) -> bool:
        return self.recorded_us > 0


def profile_steps(
    script: Callable[[], None], skip: int, steps: int, report: Callable[[Profile], int] = lambda profile: 1
) -> Profile:
    """Runs `script` until it has taken enough steps, or ends. The first, with the script's set-up, never counts.

    An exception stops the script. Where none can, `report` gets the profile and gives an exit status, and the process
    ends at once. That is so in another thread, in a forked child, and where the script catches the exception.
    """
    counter = _Counter(profile := Profile(), skip, steps, report)
    with (
        counter.forks.watching(),
        contextlib.closing(counter),
        register_optimizer_step_pre_hook(counter.enter),
        register_optimizer_step_post_hook(counter.leave),
        compat.before_each_profiler(counter.meet_profiler),
    ):
        try:
            script()
        except BaseException as ending:
            counter.is_in_script = False
            if not (counter.is_done or (isinstance(ending, SystemExit) and not ending.code)):
                counter.forks.end_if_child(ending)
                raise
        counter.finish()
    return profile


class _EnoughSteps(BaseException):
    """Ends the script, past any `except Exception`. A bare `except` drops it, which its finaliser notices."""

    def __init__(self, when_dropped: Callable[[], None]) -> None:
        super().__init__("triton-ops profile stops the script here")
        self._when_dropped = when_dropped

    def __del__(self) -> None:
        self._when_dropped()


class _Counter:
    """Of several optimisers it follows the first to step, for as long as that one lives."""

    def __init__(self, profile: Profile, skip: int, steps: int, report: Callable[[Profile], int]) -> None:
        self._profile, self._report, self._depth = profile, report, 0
        self._followed: Callable[[], Any] = lambda: None
        self._stages, self._is_advancing = _stages(profile, skip, steps), False
        self.forks, self.is_in_script, self.is_done = Forks(), True, False
        next(self._stages)

    @compat.untraced
    def enter(self, optimiser: Any, *_: Any) -> None:
        if self.is_done:  # the script has kept the exception, and gone on
            self._exit()
        if self._followed() is None:
            self._followed, self._depth = weakref.ref(optimiser), 0
        self._depth += optimiser is self._followed()  # a subclass's `step` may call its parent's

    @compat.untraced
    def leave(self, optimiser: Any, *_: Any) -> None:
        if optimiser is self._followed():
            self._depth -= 1
            is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            if self._depth == 0 and not is_captured and self.forks.claim():
                self._profile.seen_steps = self.forks.seen_steps.value = self._profile.seen_steps + 1
                if not self._advance(True):
                    self._stop()

    def meet_profiler(self) -> None:
        """torch has one profiler for the whole process, so the script's would end ours.

        This stops it again as it unwinds, because a profiler that starts without its warm-up crashes the process.
        """
        is_wanted = not self.is_done or self._profile.obstacle == _OWN_PROFILER
        if self._profile.seen_steps and self.forks.is_profiled and is_wanted and not self._is_advancing:
            self._profile.obstacle = _OWN_PROFILER
            self._stages.close()
            self._stop()

    def finish(self) -> None:
        """After the script's end, in each of its processes."""
        self.is_in_script = False
        if not self.forks.is_profiled:
            self.forks.end_if_child()
        while self._profile.seen_steps and self._advance(False):
            pass
        if not self.forks.is_first:
            self._exit()
        self.forks.claim(for_good=True)
        if not self._profile.seen_steps and (seen_steps := self.forks.seen_steps.value):
            self._profile.obstacle = f"trains in a child process, which ended after only {seen_steps} steps"

    def close(self) -> None:
        self._stages.close()

    def _advance(self, has_stepped: bool) -> bool:
        """Whether there is more to measure."""
        self._is_advancing = True
        try:
            self._stages.send(has_stepped)
        except StopIteration:
            return False
        finally:
            self._is_advancing = False
        return True

    def _stop(self) -> NoReturn:
        self.is_done = True
        if not (self.forks.is_first and _is_main_thread()):
            self._exit()
        raise _EnoughSteps(self._exit_if_in_script)

    def _exit_if_in_script(self) -> None:
        if self.is_in_script:
            self._exit()

    def _exit(self) -> NoReturn:
        if self.forks.claim(for_good=True):
            self.forks.exit(self._report(self._profile))
        os._exit(0)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _stages(profile: Profile, skip: int, steps: int) -> _Stage:
    """Each measurement gets steps of its own, because the profiler slows the host, and the recorder far more."""
    yield
    if compat.would_lose_a_mode() or compat.is_profiling():
        profile.obstacle = _OWN_PROFILER if compat.is_profiling() else _COMPILED_OPTIMISER
        return
    if gpus := _gpus_in_use():
        yield from _waiting(skip - 1, gpus)
        start = time.perf_counter()
        yield from _waiting(steps, gpus)
        profile.wall_us = (time.perf_counter() - start) * 1e6 / steps
    # One session serves both stages. A range that began in one and ended in the next would write to freed memory.
    recorder, recorded, is_threaded = Recorder(), 0, not _is_main_thread()
    with _profiler(gpus) as session:
        yield from _waiting(steps * bool(gpus), gpus)
        with torch.profiler.record_function(_TURN):
            pass
        with torch.compiler.set_stance("force_eager"), _recording(recorder, is_threaded) as join:
            while profile.recorded_steps < steps and (yield from _waiting(1, gpus)):
                profile.recorded_steps, recorded = profile.recorded_steps + 1, len(recorder.nodes)
                join()
    if is_threaded and recorded and not any(node.backward for node in recorder.nodes):
        profile.obstacle = _OTHER_THREAD
    _add_events(recorder.nodes, events := session.events())
    profile.nodes = [node for node in recorder.nodes[:recorded] if not node.is_view]
    turn, spans = min(each.time_range.start for each in events if each.name == _TURN), _spans_on_gpu(events)
    profile.busy_us = _covered([each for each in spans if each[0] < turn]) / steps
    profile.recorded_us = sum(end - start for start, end in spans if start >= turn)
    profile.is_compiled = any(each.name.startswith("Torch-Compiled Region") for each in events)


@contextlib.contextmanager
def _recording(recorder: Recorder, in_new_threads: bool) -> Iterator[Callable[[], None]]:
    """A mode belongs to one thread. This gives a function by which any other thread that takes a step joins."""
    own, earlier_hook = threading.local(), threading.getprofile()

    def join() -> None:
        if not hasattr(own, "recorder"):
            own.recorder = recorder.__enter__()

    def on_first_call(*_: Any) -> None:
        sys.setprofile(earlier_hook)
        join()

    join()
    threading.setprofile(on_first_call if in_new_threads else earlier_hook)
    try:
        yield join
    finally:
        threading.setprofile(earlier_hook)
        if hasattr(own, "recorder"):
            recorder.__exit__(None, None, None)


def _waiting(steps: int, gpus: Sequence[int]) -> _Stage:
    """Waits for so many steps, and then for the GPUs. Returns whether they all came."""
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
    threads = (
        None if _is_main_thread() else compat.profiling_all_threads()
    )  # the thread that starts it may end before it does
    # Without `acc_events` it warns of cycles, which we do not have.
    return torch.profiler.profile(activities=activities, acc_events=True, experimental_config=threads)


def _spans_on_gpu(events: Iterable[Any]) -> list[tuple[float, float]]:
    """Gives the spans of the kernels and copies. A label has a span there too, which covers the gaps between them."""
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
