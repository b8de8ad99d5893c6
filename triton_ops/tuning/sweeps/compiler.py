"""Compiles candidates on all cores, each kernel once."""

import queue
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from triton_ops.core.compilation import Variant, variant_of
from triton_ops.core.device import Gpu
from triton_ops.core.plan import Plan
from triton_ops.tuning.sweeps import trial
from triton_ops.tuning.sweeps.worker import Worker
from triton_ops.tuning.tunable import Tunable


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

    def submit(self, call: Tunable, plan: Plan) -> list[Future[None]]:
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

    def _compile(self, call: Tunable, config: Any, position: int) -> None:
        worker = self._idle.get()
        try:
            arguments = (call, self._gpu, config, position, self._target)
            worker.call(self._timeout, trial.compile_launch, *arguments)
        finally:
            self._idle.put(worker)
