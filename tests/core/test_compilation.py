"""How a call's kernels are compiled and started. Stand-ins take the place of Triton's compiler and of the driver."""

import contextlib
import os
import threading
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import triton_ops
from tests.ops.topk.support import plan_for
from triton_ops.core import compat, execution
from triton_ops.ops.topk.configs import Radix

TARGET = GPUTarget("hip", "gfx942", 64)  # whose binaries need no look inside
# Its plan launches one kernel several times, and has a step in torch.
N, K = 2**19, 2**18
PLAN = plan_for((1, N), K, config=Radix(segments=4, warps=4))
LAUNCHES = [(each.kernel.__name__, each.grid) for each in PLAN.launches]


class Binary:
    """It notes each start in its driver's list, as the fast way's or as that of Triton's usual way in."""

    packed_metadata = function = None
    metadata = SimpleNamespace(target=TARGET)

    def __init__(self, name, driver):
        self.name, self.driver = name, driver

    def _init_handles(self):
        pass

    def run(self, *given):
        self.driver.started.append((self.name, given[:3]))

    def __getitem__(self, grid):
        return lambda *_: self.driver.started_slowly.append((self.name, grid))


@pytest.fixture
def driver(monkeypatch):
    """The tensors are on the CPU even beside a GPU, so that torch needs none of what is replaced here."""
    driver = SimpleNamespace(compiled=[], built=[], started=[], started_slowly=[], device=None)
    driver.on_compile = driver.on_build = lambda: None

    def compile(source, target, options):
        assert target == TARGET
        driver.on_compile()
        driver.compiled.append(source.hash())
        return Binary(source.fn.__name__, driver)

    monkeypatch.setattr(triton, "compile", compile)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(compat, "current_target", lambda: TARGET)
    monkeypatch.setattr(compat, "build_launcher", lambda binary: (driver.on_build(), driver.built.append(binary.name)))
    monkeypatch.setattr(compat, "device_and_stream_readers", lambda: (lambda: driver.device, lambda index: 0))
    monkeypatch.setattr(execution, "INTERPRETED", False)
    monkeypatch.setattr("triton_ops.core.op.runs_kernels", lambda device: True)
    monkeypatch.setattr(execution, "_binaries", {})  # or later tests would get the stand-ins
    return driver


def run_topk(times=1, between=lambda: None):
    """It is planned anew, because a pin drops the plans."""
    with triton_ops.pin_config("topk", {"algorithm": "radix", "segments": 4, "warps": 4}):
        for _ in range(times):
            triton_ops.topk(torch.zeros(1, N), K)
            between()


def meeting_of_two():
    """A function whose first two calls each wait for the other, and the threads that got past that."""
    both, calls, met = threading.Barrier(2, timeout=10), iter(range(2)), set()

    def meet():
        if next(calls, None) is not None:
            both.wait()
            met.add(threading.current_thread())

    return meet, met


def test_two_kernels_compile_at_once(driver):
    driver.on_compile, met = meeting_of_two()
    run_topk()
    assert len(met) == 2


def test_launchers_are_built_side_by_side_too(driver):
    driver.on_build, met = meeting_of_two()
    run_topk()
    assert len(met) == 2
    assert set(driver.built) == {name for name, _ in LAUNCHES}


def test_what_fails_in_a_thread_is_compiled_again(driver):
    caller = threading.current_thread()
    driver.on_compile = lambda: 1 / (threading.current_thread() is caller)
    run_topk()
    assert driver.started == LAUNCHES


def test_a_real_error_of_the_compiler_is_raised(driver):
    driver.on_compile = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run_topk()


def test_each_launch_gets_its_own_binary_which_is_compiled_once(driver):
    for _ in range(2):
        run_topk()
    assert driver.started == LAUNCHES * 2
    assert len(driver.compiled) == len(set(driver.compiled)) < len(LAUNCHES) < len(PLAN.steps)


def test_a_call_on_another_gpu_than_the_current_one_finds_the_binaries_that_were_loaded(driver):
    def leave():
        driver.device, driver.on_compile = 7, None

    run_topk(times=2, between=leave)
    assert driver.started == driver.started_slowly == LAUNCHES
