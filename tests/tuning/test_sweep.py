"""Real candidates, real checks and real worker processes."""

import contextlib
import dataclasses
import itertools
import math
import os
import runpy

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support import DEVICE, ROOT
from tests.tuning.misbehaviour import find_fault_or_misbehave
from tests.tuning.support import GPU, call_of, only_candidates, store
from triton_ops.core.gpu import UNNAMED_GPU
from triton_ops.ops.elementwise.configs import Flat, Tiled
from triton_ops.ops.elementwise.ir.primitives import PUBLIC
from triton_ops.ops.topk.configs import Block, Cluster, Nested, Prune, Radix, Sample, Tile
from triton_ops.tools.bench.suites import suite
from triton_ops.tuning.sweeps import trial
from triton_ops.tuning.sweeps.sweep import Compiler, job_for, sweep
from triton_ops.tuning.sweeps.trial import Planner, Setting, Trial
from triton_ops.tuning.sweeps.worker import Failure, Worker


def candidates_for(line):
    return Planner(call_of(line), UNNAMED_GPU).candidates()


def test_the_search_covers_every_algorithm():
    lines = ["16384x256 --k 8", "1024x16384 --k 512", "1x16777216 --k 100", "8x131072 --k 32768"]
    found = [{type(config) for config in candidates_for(f"topk --shape {line}")} for line in lines]
    assert found == [{Tile, Block}, {Block, Prune, Sample}, {Nested}, {Cluster, Radix}]
    assert {type(config) for config in candidates_for("add --shape 64x64 --operand b=64x64/1x64")} == {Flat, Tiled}


def test_the_default_comes_first_and_all_are_legal_and_distinct():
    for call in (
        call for name in ("workloads", "thresholds", "products", "head", "experts", "attention") for call in suite(name)
    ):
        plans = Planner(call, UNNAMED_GPU)
        configs = plans.candidates()
        assert configs[0] == plans.plan(None).config
        assert 2 <= len({plans.plan(config).steps for config in configs}) == len(configs) <= 40
        assert not any(plans.space.why_illegal(config, plans.problem) for config in configs)


def test_the_config_in_use_is_a_candidate(folder):
    store(folder, "topk --shape 4x64 --k 4", unusual := Block(warps=16))
    job = job_for(call_of("topk --shape 4x128 --k 4"), GPU)
    assert job.in_use == job.configs[1] == unusual


def powers(low, high):
    return st.sampled_from([2**bits for bits in range(low, high + 1)])


WARPS = powers(0, 4)
TOPK_CONFIGS = st.one_of(
    st.builds(Tile, powers(0, 6), powers(0, 7), WARPS),
    st.builds(Block, WARPS),
    st.builds(Prune, powers(1, 6), powers(2, 8), powers(0, 2), WARPS, st.booleans()),
    st.builds(Nested, powers(1, 6), powers(2, 8)),
    st.builds(Radix, st.integers(1, 40), WARPS),
)
POINTWISE_CONFIGS = st.builds(Flat, powers(4, 12), WARPS) | st.builds(Tiled, powers(4, 7), powers(4, 7), WARPS)


def assert_exact_if_legal(line, config, kind="randn"):
    plans = Planner(call_of(line), GPU)
    assume(not plans.space.why_illegal(config, plans.problem))
    assert Trial(Setting(call_of(line), kind, DEVICE)).find_fault(config) is None


@settings(max_examples=20)
@given(
    config=TOPK_CONFIGS,
    n=st.sampled_from([37, 64, 200, 777]),
    k=st.sampled_from([1, 5, 32]),
    dtype=st.sampled_from(["fp32", "bf16", "int8", "fp64"]),
    flags=st.sampled_from(["", "--smallest", "--unsorted"]),
    kind=st.sampled_from(["randn", "relu", "nan"]),
)
def test_any_legal_topk_config_is_exact(config, n, k, dtype, flags, kind):
    assert_exact_if_legal(f"topk --shape 2x{n} --k {k} --dtype {dtype} {flags}", config, kind)


@settings(max_examples=20)
@given(
    config=POINTWISE_CONFIGS,
    op=st.sampled_from(["add", "pow", "select", "floor_divide"]),
    dtype=st.sampled_from(["fp32", "int8", "int64"]),
    b=st.sampled_from(["3x20x48/960x1x20", "48", "3x20x48/0x48x1+1", "3x1x1", "pyint"]),
)
def test_any_legal_elementwise_config_is_exact(config, op, dtype, b):
    assert_exact_if_legal(f"{op} --shape 3x20x48 --dtype {dtype} --operand b={b}", config)


@pytest.mark.parametrize("name", [name for name in PUBLIC if name == "select_le" or not name.startswith("select")])
def test_every_elementwise_op_can_be_tuned(name):
    call = call_of(f"{name} --shape 300 --dtype {'int32' if 'bitwise' in name else 'bf16'}")
    assert Trial(Setting(call, "randn", DEVICE)).find_fault(None) is None


@pytest.mark.parametrize(
    ("line", "config"),
    [("topk --shape 4x64 --k 2", Block(1)), ("gt --shape 4x64", Flat(64, 1))],
)
def test_a_config_that_writes_only_part_of_the_output_is_rejected(monkeypatch, line, config):
    def without_the_last_program(self, config):
        plan = whole(self, config)
        return dataclasses.replace(plan, steps=(dataclasses.replace(plan.steps[0], grid=(3, 1, 1)),))

    checks, whole = Trial(Setting(call_of(line), "randn", DEVICE)), Planner.plan
    assert checks.find_fault(config) is None
    monkeypatch.setattr(Planner, "plan", without_the_last_program)
    assert checks.find_fault(config) == "gave a wrong result on randn data"


def test_a_config_that_overruns_its_scratch_memory_is_rejected(monkeypatch):
    def overrunning(plan, device):
        return lambda *operands: operands[-1].as_strided((1,), (1,), operands[-1].storage_offset() - 1).zero_()

    monkeypatch.setattr(trial, "bind", overrunning)
    checks = Trial(Setting(call_of("topk --shape 4x64 --k 2"), "randn", DEVICE))
    assert checks.find_fault(Block(1)) == "wrote outside its results"


def test_a_worker_is_replaced_after_an_error():
    with contextlib.closing(Worker()) as worker:
        first = worker.call(60, os.getpid)
        assert worker.call(60, os.getpid) == first
        with pytest.raises(Failure, match="failed with ValueError: invalid literal"):
            worker.call(60, int, "x")
        assert worker.call(60, os.getpid) != first


def test_each_kernel_is_compiled_once_and_a_failure_is_kept():
    call = call_of("topk --shape 4x64 --k 2")
    plan = Planner(call, UNNAMED_GPU).plan(None)
    with contextlib.closing(Compiler("no such target", 132, processes=2, timeout=60)) as compiler:
        (job,) = compiler.submit(call, plan)
        assert compiler.submit(call_of("topk --shape 8x64 --k 2"), plan) == [job]
        assert isinstance(job.exception(), Failure)


@pytest.mark.slow
def test_candidates_that_crash_hang_or_run_out_of_memory_are_reported_and_skipped(folder, monkeypatch):
    monkeypatch.setattr(trial, "find_fault", find_fault_or_misbehave)
    only_candidates(monkeypatch, map(Block, (2, 4, 8, 16)))
    call, timeout = call_of("topk --shape 1x40 --k 33"), 20 if DEVICE.type == "cuda" else 5
    for warps in (1, 2, 4, 8, 16):  # compiles them, which on a busy machine could take as long as a hang
        assert Trial(Setting(call, "randn", DEVICE)).find_fault(Block(warps)) is None
    (report,) = sweep([call], DEVICE, timeout=timeout, cores=6)
    failures = report.outcome.failures
    assert ("device-side assert" if DEVICE.type == "cuda" else "crashed its process") in failures.pop(Block(2))
    assert failures.pop(Block(4)).startswith("hung for")
    assert failures == {Block(8): "ran out of memory"}
    assert set(report.outcome.screened) == {Block(1), Block(16)}


@pytest.mark.gpu
def test_a_call_too_large_for_the_gpu_is_reported_and_the_sweep_goes_on(folder, monkeypatch):
    only_candidates(monkeypatch, [])
    too_large = torch.cuda.get_device_properties(DEVICE).total_memory
    first, second = sweep([call_of(f"add --shape {too_large}"), call_of("add --shape 4096")], DEVICE, cores=2)
    assert "ran out of memory" in first.error
    assert second.error is None


def test_the_random_calls_of_the_off_grid_script_can_be_swept():
    random_calls = runpy.run_path(str(ROOT / "bench" / "off_grid.py"))["random_calls"]
    smallest = min(itertools.islice(random_calls(2027), 40), key=lambda call: math.prod(call.input.shape))
    ((job, outcome, error),) = sweep([smallest], DEVICE)
    assert (error, outcome.failures) == (None, {})
    assert {job.in_use, job.configs[0]} <= {*outcome.screened}
