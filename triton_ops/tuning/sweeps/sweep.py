"""Searches call after call on one GPU. The next calls' candidates compile while the current ones are timed."""

import collections
import concurrent.futures
import contextlib
import itertools
import math
import os
import queue
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from triton_ops.core.compilation import Variant, variant_of
from triton_ops.core.gpu import Gpu, gpu_of
from triton_ops.core.plan import Plan
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.data import USUAL_DATA
from triton_ops.tuning.lookup import choose
from triton_ops.tuning.sweeps import trial
from triton_ops.tuning.sweeps.search import Outcome, search
from triton_ops.tuning.sweeps.trial import Planner
from triton_ops.tuning.sweeps.worker import Failure, Worker


class Compiler:
    def __init__(self, target: Any, gpu: Gpu, processes: int, timeout: float) -> None:
        self._target, self._gpu, self._timeout = target, gpu, timeout
        # They give way to the process that is timing.
        self._workers = [Worker(niceness=5) for _ in range(processes)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(processes)
        self._jobs: dict[Variant, Future[None]] = {}

    def submit(self, call: OpCase, plan: Plan) -> list[Future[None]]:
        """A job for each launch of the plan. One that fails holds a `Failure`."""
        variants = [variant_of(launch) for launch in plan.launches]
        for position, variant in enumerate(variants):
            if variant not in self._jobs:
                self._jobs[variant] = self._threads.submit(self._compile, call, plan.config, position)
        return [self._jobs[variant] for variant in variants]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def _compile(self, call: OpCase, config: Any, position: int) -> None:
        worker = self._idle.get()
        try:
            arguments = (call, self._gpu, config, position, self._target)
            worker.call(self._timeout, trial.compile_launch, *arguments)
        finally:
            self._idle.put(worker)


_LOOKAHEAD = 12  # calls; enough to keep every core compiling
_LEAST_SETUP_SECONDS = 60  # for what is no candidate's doing: starting CUDA, and making inputs


class Job(NamedTuple):
    call: OpCase
    planner: Planner
    configs: list[Any]  # the heuristic's first
    in_use: Any  # what a call gets from the store as it stands


class Report(NamedTuple):
    job: Job
    outcome: Outcome
    error: str | None  # why there is no winner


def job_for(call: OpCase, gpu: Gpu) -> Job:
    """The config in use is a candidate too, so that a sweep never makes a call slower."""
    planner = Planner(call, gpu)
    in_use, _ = choose(call, gpu)
    configs = planner.candidates(in_use.config)
    return Job(call, planner, configs, next(each for each in configs if planner.plan(each).steps == in_use.steps))


def sweep(
    calls: Iterable[OpCase],
    device: torch.device,
    *,
    budget: float = math.inf,
    timeout: float = 60,
    cores: int | None = None,
    on_progress: Callable[[OpCase, float], None] = lambda call, share: None,
) -> Generator[Report, None, None]:
    """A report for each call, until `budget` seconds have passed. `timeout` is for one compilation or one run."""
    gpu, deadline = gpu_of(device), time.monotonic() + budget
    with contextlib.ExitStack() as stack:
        worker, compiler, identity = stack.enter_context(contextlib.closing(Worker())), None, "interpreter"
        if device.type == "cuda":
            target, identity = worker.call(max(timeout, _LEAST_SETUP_SECONDS), trial.describe_gpu, device)
            processes = max((len(os.sched_getaffinity(0)) if cores is None else cores) - 1, 1)
            compiler = stack.enter_context(contextlib.closing(Compiler(target, gpu, processes, timeout)))
        # Sweeps that share a GPU take turns, or each would time the others' kernels.
        turn = FileLock(Path(tempfile.gettempdir()) / f"triton-ops-{os.getuid()}-{identity}.lock")

        benches = (_Bench(job_for(call, gpu), device, worker, compiler, timeout) for call in calls)
        for number, bench in enumerate(_looking_ahead(benches)):
            if number and time.monotonic() > deadline:
                return
            with turn:
                report = _search(bench, deadline, on_progress)
            yield report


def _looking_ahead(benches: Iterator["_Bench"]) -> Iterator["_Bench"]:
    ahead = collections.deque(itertools.islice(benches, _LOOKAHEAD))
    while ahead:
        yield ahead.popleft()
        ahead.extend(itertools.islice(benches, 1))


def _search(bench: "_Bench", deadline: float, on_progress: Callable[[OpCase, float], None]) -> Report:
    job = bench.job

    def may_try(config: Any) -> bool:
        on_progress(job.call, 0.9 * job.configs.index(config) / len(job.configs))  # the finals take the rest
        return config == job.in_use or bench.is_compiled_by(config, deadline)

    on_progress(job.call, 0)
    try:
        outcome = search(job.configs, job.call.hard_data, bench, may_try)
    except Failure as failure:
        return Report(job, Outcome(), f"making its inputs and the reference's results {failure}")
    return Report(job, outcome, None if outcome.timing else "no config works")


class _Bench:
    """A `search.Bench` in a worker process. Making one starts to compile the job's candidates."""

    def __init__(
        self, job: Job, device: torch.device, worker: Worker, compiler: Compiler | None, timeout: float
    ) -> None:
        self.job, self._worker, self._timeout = job, worker, timeout
        self._setting = trial.Setting(job.call, USUAL_DATA, device)
        self._compilations: dict[Any, list[Future[None]]] = {
            config: compiler.submit(job.call, job.planner.plan(config)) if compiler else [] for config in job.configs
        }

    def is_compiled_by(self, config: Any, deadline: float) -> bool:
        """Waits until it knows. Once the deadline has passed, nothing is."""
        patience = min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
        return patience > 0 and not concurrent.futures.wait(self._compilations[config], patience).not_done

    def prepare(self, kind: str) -> None:
        self._setting = self._setting._replace(kind=kind)
        self._worker.call(max(self._timeout, _LEAST_SETUP_SECONDS), trial.prepare, self._setting)

    def check(self, config: Any) -> None:
        for compilation in self._compilations[config]:
            if failure := compilation.exception():
                raise Failure(f"did not compile: it {failure}")
        if fault := self._run(trial.find_fault, config):
            raise Failure(fault)

    def time(self, configs: Sequence[Any], replays: int) -> Sequence[Sequence[float]]:
        return self._run(trial.time_configs, configs, replays)

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.prepare(self._setting.kind)  # a new worker has no inputs yet, and they must not eat into the timeout
        return self._worker.call(self._timeout, function, self._setting, *arguments)
