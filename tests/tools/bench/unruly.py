"""A case whose implementations misbehave in a worker, which finds it by importing this module. It needs no GPU."""

import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from triton_ops.tools.bench import measurement
from triton_ops.tools.bench.case import Case
from triton_ops.tuning.case import Subject
from triton_ops.tuning.timing import Timing

_calls: list[str] = []
_timed_together: list[object] = []


def crash():
    os._exit(3)


def hang():
    time.sleep(600)


def refuse():
    raise ValueError("no such dtype")


def crash_once(mark: Path):
    if not mark.exists():
        mark.touch()
        crash()


def hold_memory():
    """There is room for one baseline beside ours in a timing."""
    if len(_timed_together) > 2:
        raise torch.OutOfMemoryError("it is all taken")


def _gpu_timings(calls, copies):
    _timed_together[:] = calls
    return [(call(*copies[0]), Timing(5000.0, 1.0))[1] for call in calls]


class Doubling(Subject):
    def make_inputs(self, kind, device):
        """Only a worker calls this, so the stand-ins for the GPU's clock reach no other test."""
        measurement.gpu_timings = _gpu_timings
        for name in ("synchronize", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
            setattr(torch.cuda, name, lambda: 0)
        torch.cuda.set_sync_debug_mode = lambda mode: None
        _calls.clear()
        return [torch.ones(3)]

    def expected(self, x):
        return [2 * x]


@dataclass(frozen=True)
class UnrulyCase(Case):
    """Its `data` has, for each implementation, the calls that go well and what it does after them."""

    def make_inputs(self, device):
        return self.subject.make_inputs("", device)

    def implementations(self):
        return {name: partial(self._call, name) for name in self.data}

    def _call(self, name, x):
        good_calls, misbehave = self.data[name] or (0, None)
        _calls.append(name)
        if misbehave and _calls.count(name) > good_calls:
            misbehave()
        return [x + x]


def case_of(name, triton_ops=None, **baselines):
    return UnrulyCase(Doubling(), name, {}, "", {"triton_ops": triton_ops, **baselines})
