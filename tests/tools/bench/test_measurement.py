"""What is recorded of a timed case. A clock that counts calls stands in for the GPU's."""

import dataclasses
import io

import pytest
import torch
from rich.console import Console

from tests.support import DEVICE
from tests.tuning.support import call_of, store
from triton_ops.ops.topk.configs import Block
from triton_ops.tools.bench import measurement
from triton_ops.tools.bench.case import cases_of
from triton_ops.tools.bench.results import COMPILED, OURS, TORCH, Run
from triton_ops.tools.bench.results_file import load_run, save_run
from triton_ops.tools.cli.bench import print_run
from triton_ops.tuning.timing import Timing

LINE = "topk --shape 4x64 --k 4"


@pytest.fixture(autouse=True)
def _with_no_gpu_clock(monkeypatch):
    def timings(calls, copies):
        return [(call(*copies[-1]), Timing(1000.0 * number, 10.0))[1] for number, call in enumerate(calls, 1)]

    monkeypatch.setattr(measurement, "gpu_timings", timings)
    for name in ("synchronize", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)


def test_a_tuned_case_is_timed_with_the_default_config_too(folder, configs_run):
    store(folder, LINE, Block(warps=2))
    _, with_backward = cases_of(call_of(LINE), ["randn"])
    result = measurement.measure(dataclasses.replace(with_backward, baselines=(TORCH,)), DEVICE, timed=True)
    assert (result.status, result.gpu_us, result.default_us) == ("exact", {OURS: 1000, TORCH: 2000}, 3000)
    assert [(plan["config"], plan["origin"]) for plan in result.plans] == [("block warps=2", "own entry")]
    assert configs_run[0] == configs_run[-1] != configs_run[-2]
    assert result.wall_us.keys() == result.peak_bytes.keys() == {OURS, TORCH}


def test_a_baseline_that_fails_is_named_and_the_others_are_timed(folder, monkeypatch, tmp_path):
    def failing(*args, **kwargs):
        raise torch.OutOfMemoryError("no [red]room\nadvice")

    monkeypatch.setattr(torch, "compile", failing)
    case, _ = cases_of(call_of(LINE), ["randn"])
    result = measurement.measure(case, DEVICE, timed=True)
    assert (result.lead, result.baseline_errors) == (2, {COMPILED: "OutOfMemoryError: no [red]room"})

    monkeypatch.setattr(torch, "topk", failing)
    run = Run("H100", [result, measurement.measure(case, DEVICE, timed=True)])
    save_run(run, tmp_path / "run.json")
    assert load_run(tmp_path / "run.json") == run
    print_run(run, Console(file=(text := io.StringIO()), width=200, markup=False))
    assert "topk has no time for torch, which failed with OutOfMemoryError: no [red]room" in text.getvalue()
    assert "topk: 2.00x in geometric mean, slower in 0 of 1" in text.getvalue()


@pytest.mark.gpu
def test_so_is_a_baseline_that_waits_for_the_gpu(monkeypatch):
    case, _ = cases_of(call_of(LINE), ["randn"])
    monkeypatch.setitem(vars(case.subject), "baseline", lambda x, *windows: x.tolist())
    result = measurement.measure(dataclasses.replace(case, baselines=(TORCH,)), DEVICE, timed=True)
    assert (result.status, list(result.gpu_us)) == ("exact", [OURS])
    assert "synchronizing" in result.baseline_errors[TORCH]


def test_running_out_of_memory_is_an_outcome(monkeypatch):
    def too_large(kind, device):
        raise torch.OutOfMemoryError

    case, _ = cases_of(call_of(LINE), ["randn"])
    monkeypatch.setitem(vars(case.subject), "make_inputs", too_large)
    assert measurement.measure(case, DEVICE, timed=True).status == "out of memory"
