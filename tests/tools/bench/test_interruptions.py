"""A benchmark outlives a baseline that hangs or crashes, and goes on after an interruption."""

import contextlib
import json
import os
import pickle
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from tests.support import DEVICE
from tests.tools.bench.unruly import case_of, crash, crash_once, hang, hold_memory, refuse
from tests.tuning.support import store
from triton_ops.tools.bench import resuming
from triton_ops.tools.bench.measurement import measure
from triton_ops.tools.bench.report.content import sections_of
from triton_ops.tools.bench.results import OURS, Run
from triton_ops.tools.bench.results_file import load_run, save_run
from triton_ops.tools.bench.runner import Runner
from triton_ops.tools.cli import bench_cases, bench_run
from triton_ops.tools.cli.main import app

CRASHED = "ProcessError: it crashed its process (exit code 3)"


def measured(case, timeout=60):
    with contextlib.closing(Runner(timeout)) as runner:
        return measure(case, DEVICE, True, runner)


def test_a_run_goes_on_past_whatever_crashes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Acme")
    cases = [case_of("theirs", wild=(0, crash), picky=(0, refuse), good=None), case_of("ours", (0, crash))]
    cases.append(case_of("neither", good=None))
    run = bench_run.run_cases(cases, SimpleNamespace(type="cuda"), tmp_path / "run.json", 60, None)
    assert [(each.status, each.error, list(each.gpu_us)) for each in run.results] == [
        ("exact", "", [OURS, "good"]),
        ("failed", CRASHED, []),
        ("exact", "", [OURS, "good"]),
    ]
    assert run.results[0].baseline_errors == {"wild": CRASHED, "picky": "ValueError: no such dtype"}
    assert "The tiny calls of fused have no times" in capsys.readouterr().err
    assert load_run(tmp_path / "run.json") == run


@pytest.mark.slow
def test_a_baseline_that_hangs_is_named_unless_it_is_building_its_code():
    result = measured(case_of("", stuck=(0, hang), good=None), 3)
    assert result.baseline_errors == {"stuck": "ProcessError: it hung for 3 s"}
    with contextlib.closing(Runner(1)) as runner:
        assert runner.run(os.system, "sleep 1.5", baseline="flashinfer") == 0


def test_a_crash_while_all_take_turns_is_traced_to_its_cause():
    result = measured(case_of("", good=None, late=(2, crash)))
    assert (result.baseline_errors, result.error, list(result.gpu_us)) == ({"late": CRASHED}, "", [OURS, "good"])
    result = measured(case_of("", (1, crash), good=None))
    assert (result.status, result.error, result.baseline_errors) == ("failed", CRASHED, {})


def test_a_crash_that_does_not_recur_is_recorded_too(tmp_path):
    result = measured(case_of("", fickle=(2, partial(crash_once, tmp_path / "mark"))))
    assert (result.status, result.error, list(result.gpu_us)) == ("exact", CRASHED, [OURS, "fickle"])
    assert f"'timed again', '{CRASHED}'" in repr(sections_of(Run("Acme", [result]))[0])


def test_baselines_that_do_not_fit_together_are_timed_apart():
    result = measured(case_of("", first=(2, hold_memory), second=(2, hold_memory)))
    assert (result.status, result.error, result.baseline_errors) == ("exact", "OutOfMemoryError: it is all taken", {})
    for figures in (result.gpu_us, result.noise_us, result.wall_us, result.peak_bytes):
        assert list(figures) == [OURS, "first", "second"]


def test_every_case_can_be_sent_to_a_worker(monkeypatch, tmp_path):
    torch.save(torch.ones(3), tmp_path / "saved.pt")
    monkeypatch.setattr(bench_cases, "INTERPRETED", False)
    cases = bench_cases.built_in_cases(["workloads"], [], [], [], quick=False, backward=True)
    cases += bench_cases.saved_cases(tmp_path / "saved.pt", {}, backward=True)
    assert [each.about for each in pickle.loads(pickle.dumps(cases))] == [each.about for each in cases]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs three cases, or is interrupted before the one with that k. It returns the outcome and the ks measured."""
    monkeypatch.chdir(tmp_path)

    def run(*more, stop_at=None):
        def counting(case, *others):
            if case.subject.k == stop_at:
                raise KeyboardInterrupt
            ks.append(case.subject.k)
            return measure(case, DEVICE, False)

        ks, line = [], "bench topk --shape 2x9 --dtype int8 --k 1 --k 2 --k 3 --output run.json --timeout 0"
        monkeypatch.setattr(bench_run, "measure", counting)
        return CliRunner().invoke(app, [*line.split(), *more]), ks

    return run


def test_the_same_command_resumes_and_a_finished_one_starts_again(bench):
    outcome, ks = bench(stop_at=3)
    assert (outcome.exit_code, ks, "The same command goes on" in outcome.output) == (130, [1, 2], True)
    assert "The run was interrupted" in repr(sections_of(load_run(Path("run.json")))[0])
    outcome, ks = bench()
    assert (outcome.exit_code, ks, "Resuming after 2 of 3 cases" in outcome.output) == (0, [3], True)
    run = load_run(Path("run.json"))
    assert (len({each.summary for each in run.results}), run.unfinished, os.listdir()) == (3, None, ["run.json"])
    assert bench()[1] == [1, 2, 3]


def test_a_run_goes_on_with_a_copy_of_its_configs(bench, folder, tmp_path, monkeypatch):
    store(folder, "topk --shape 2x900 --k 1", None)
    bench(stop_at=3)
    copy = shutil.copytree(folder, tmp_path / "another clone", copy_function=shutil.copy)
    monkeypatch.setenv("TRITON_OPS_CONFIG_DIR", str(copy))
    assert bench()[1] == [3]


@pytest.mark.parametrize("change", ["cases", "baselines", "code", "configs", "damage"])
def test_parts_that_differ_are_not_joined(bench, change, folder, monkeypatch):
    bench(stop_at=2)
    if change == "code":
        monkeypatch.setattr(resuming, "source_digest", lambda: "another")
    elif change == "configs":
        store(folder, "topk --shape 2x900 --k 1", None)
    elif change == "damage":
        Path("run.json").write_text(Path("run.json").read_text()[:-9])
    more = {"cases": ["--smallest"], "baselines": ["--baseline", "torch"]}.get(change, [])
    assert bench(*more)[1] == [1, 2, 3]


def test_a_kill_while_saving_loses_nothing(tmp_path, monkeypatch):
    save_run(Run("first"), path := tmp_path / "run.json")
    (link := tmp_path / "link.json").symlink_to(path)
    save_run(Run("second"), link)
    monkeypatch.setattr(Path, "write_text", lambda path, *_, **__: (path.write_bytes(b"{"), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        save_run(Run("third"), path)
    assert json.loads(path.read_text())["gpu"] == "second"


def test_a_writable_file_in_a_closed_folder_is_written_in_place(tmp_path, monkeypatch):
    save_run(Run("first"), path := tmp_path / "run.json")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write anywhere
    inode = path.stat().st_ino
    save_run(Run("second"), path)
    assert (load_run(path).gpu, path.stat().st_ino) == ("second", inode)
