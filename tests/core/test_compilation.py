"""How a plan's kernels are compiled and bound. Stand-ins take the place of the compiler and of the driver."""

import os
import threading
from dataclasses import replace

import pytest
import torch
from triton.backends.compiler import GPUTarget

from tests.ops.topk.support import plan_for
from triton_ops.core import compat, execution
from triton_ops.core.compilation import Variant, compile_side_by_side, variant_of
from triton_ops.core.plan import TorchCall

PLAN = plan_for((1, 2**24), 16384, sorted=False)
VARIANTS = list(dict.fromkeys(map(variant_of, PLAN.launches)))


@pytest.fixture(autouse=True)
def _on_two_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    monkeypatch.setattr(compat, "build_launcher", lambda binary: None)


def test_two_kernels_compile_at_once(monkeypatch):
    both = threading.Barrier(2, timeout=10)
    monkeypatch.setattr(Variant, "compile", lambda variant, target: (both.wait(), variant, target)[1:])
    assert compile_side_by_side(VARIANTS[:2], "sm_90") == {each: (each, "sm_90") for each in VARIANTS[:2]}


def test_launchers_are_built_side_by_side_too(monkeypatch):
    both, built = threading.Barrier(2, timeout=10), set()
    monkeypatch.setattr(execution, "_binaries", {})
    monkeypatch.setattr(Variant, "compile", lambda variant, target: variant)
    monkeypatch.setattr(compat, "current_target", lambda: GPUTarget("cuda", 90, 32))
    monkeypatch.setattr(compat, "build_launcher", lambda binary: (both.wait(), built.add(binary)))
    execution._load(PLAN.launches[:2], torch.device("cuda", 0))
    assert built == set(VARIANTS[:2])


def test_what_fails_in_a_thread_is_compiled_again(monkeypatch):
    def only_here(variant, target):
        assert threading.current_thread() is caller
        return variant.kernel.__name__

    caller = threading.current_thread()
    monkeypatch.setattr(Variant, "compile", only_here)
    assert compile_side_by_side(VARIANTS, None) == {each: each.kernel.__name__ for each in VARIANTS}
    monkeypatch.setattr(Variant, "compile", lambda variant, target: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        compile_side_by_side(VARIANTS, None)


def test_each_launch_gets_its_own_binary_which_is_compiled_once(monkeypatch):
    compiled, started = [], []
    monkeypatch.setattr(execution, "_binaries", {})
    monkeypatch.setattr(Variant, "compile", lambda variant, target: (compiled.append(variant), variant)[1])
    monkeypatch.setattr(compat, "current_target", lambda: GPUTarget("cuda", 90, 32))
    monkeypatch.setattr(compat, "device_and_stream_readers", lambda: (lambda: 0, lambda index: 0))
    monkeypatch.setattr(compat, "entry_point", lambda binary: (lambda *given: started.append((binary, given[:3])), ()))
    with_torch = replace(PLAN, steps=(TorchCall(int, ()), *PLAN.steps))
    for _ in range(2):
        run = execution._written_out(with_torch, torch.device("cuda", 0), [], 0, None)
        run(*[torch.empty(1)] * 8)
    assert started == [(variant_of(each), each.grid) for each in PLAN.launches] * 2
    assert len(compiled) == len(VARIANTS) < len(PLAN.launches)


def test_the_slow_way_in_finds_the_binaries_that_were_loaded(monkeypatch):
    """It serves a tensor on another GPU than the current one, and a profiler's hooks."""
    started, device = [], torch.device("cuda", 0)
    monkeypatch.setattr(execution, "_binaries", {})
    monkeypatch.setattr(execution, "INTERPRETED", False)
    monkeypatch.setattr(execution, "_in_python", lambda value, operands: value)
    monkeypatch.setattr(compat, "current_target", lambda: GPUTarget("cuda", 90, 32))
    monkeypatch.setattr(
        Variant, "compile", lambda variant, _: {x.grid: lambda *_: started.append(variant) for x in PLAN.launches}
    )
    execution._load(PLAN.launches, device)
    monkeypatch.setattr(compat, "current_target", None)
    for launch in PLAN.launches:
        execution._perform(launch, device, ())
    assert started == list(map(variant_of, PLAN.launches))
