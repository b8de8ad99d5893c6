"""Tiny versions of the training loops in `bench/training`, and the example."""

import json
import runpy
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize("task", ["moe", "sae", "distill"])
def test_every_version_has_the_same_loss_curve(task, tmp_path, monkeypatch):
    output = tmp_path / "runs.json"
    monkeypatch.setattr(sys, "argv", ["training", "--tiny", "--steps", "8", "--task", task, "--output", str(output)])
    runpy.run_path(str(ROOT / "bench" / "training"), run_name="__main__")
    plain, *others = (run["losses"] for run in json.loads(output.read_text())["tasks"][task].values())
    assert len(set(plain)) == 8
    assert others == [pytest.approx(plain, rel=1e-5)] * 3


def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "lines_to_change.py"))
    assert "the same" in capsys.readouterr().out
