"""No command destroys a file that is not its own, and none loses earlier results."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import triton_ops
from tests.support import ROOT
from triton_ops.tools.cli.main import app

RESULTS, TRAINING = ROOT / "bench" / "h200.json", ROOT / "bench" / "h100-training.json"
FOREIGN = ['{"notes": "mine"}', "# My notes\n\nwhere the top k go\n", "[1, 2]", "topk,3\r\n", TRAINING.read_text()[:99]]
BENCH = "bench topk --shape 2x9 --dtype int8 --k 1 --timeout 0 --baseline torch"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files():
    return {each.name: each.read_bytes() for each in Path().iterdir()}


def run(line):
    return CliRunner().invoke(app, line.split(), obj=[])


def train(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["training", "--tiny", "--steps", "1", "--task", "sae", "--output", "steps.json"])
    runpy.run_path(str(ROOT / "bench" / "training"), run_name="__main__")


@pytest.mark.parametrize("text", FOREIGN, ids=range(len(FOREIGN)))
@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"{BENCH} --output notes.json", "notes.json"),
        (BENCH, "triton-ops-bench.json"),
        (f"report {RESULTS} --output README.md", "README.md"),
        (f"report {RESULTS} --output index.html", "index.html"),
        ("run --record results.json train.py", "results.json"),
        ("profile --record results.json train.py", "results.json"),
        ("profile train.py", "triton-ops-shapes.txt"),
    ],
    ids=lambda each: each.split()[0],
)
def test_another_file_is_refused(line, name, text, monkeypatch):
    monkeypatch.setattr("triton_ops.tools.bench.report.content.sections_of", lambda *_: [])  # its charts take seconds
    Path("train.py").touch()
    Path(name).write_text(text)
    before, outcome = files(), run(line)
    assert (outcome.exit_code, name in outcome.output, files()) == (2, True, before)


def test_recording_refuses_a_results_file_and_takes_a_list_as_people_type_it():
    shutil.copy(RESULTS, "results.json")
    with pytest.raises(ValueError, match=r"results\.json exists and is no list of calls: line 1"):
        triton_ops.record_shapes("results.json").__enter__()
    assert files() == {"results.json": RESULTS.read_bytes()}
    Path("shapes.txt").write_bytes(b"\xef\xbb\xbf# mine\r\n\r\n  TOPK  --K 2 --Shape=4x8 # one\r\ntopk --shape 4x\r\n")
    triton_ops.record_shapes("shapes.txt").__enter__()


def test_a_new_run_keeps_each_earlier_one():
    shutil.copy(RESULTS, "triton-ops-bench.json")
    assert "are kept in triton-ops-bench.1.json" in run(BENCH).output
    first = files()["triton-ops-bench.json"]
    assert run(f"{BENCH} --k 2").exit_code == 0
    assert [files()[f"triton-ops-bench.{number}.json"] for number in (1, 2)] == [RESULTS.read_bytes(), first]
    assert files()["triton-ops-bench.json"].count(b'"exact"') == 2


def test_a_report_replaces_only_a_report_and_its_own_charts():
    results = ROOT / "tests" / "tools" / "bench" / "format_1" / "results.json"
    for name in ("page.md", "page.html") * 2:
        assert run(f"report {results} --output {name}").exit_code == 0
    Path("other-1.svg").write_text("<svg>mine</svg>")
    before, outcome = files(), run(f"report {results} --output other.md")
    assert (outcome.exit_code, "would replace other-1.svg" in outcome.output, files()) == (2, True, before)


def test_the_training_loops_keep_earlier_results_and_refuse_other_files(monkeypatch):
    Path("steps.json").write_text(FOREIGN[0])
    with pytest.raises(SystemExit):
        train(monkeypatch)
    assert files() == {"steps.json": FOREIGN[0].encode()}
    shutil.copy(TRAINING, "steps.json")
    train(monkeypatch)
    assert files()["steps.1.json"] == TRAINING.read_bytes() != files()["steps.json"]
