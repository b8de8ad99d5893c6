"""`triton-ops compare`, and the reading of results files."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support import ROOT
from triton_ops.tools.bench.comparison import changes_between
from triton_ops.tools.bench.results import OURS, Result, Run
from triton_ops.tools.bench.results_file import load_run, save_run
from triton_ops.tools.bench.workloads import lines, topk
from triton_ops.tools.cli.main import app

FORMAT_1 = Path(__file__).with_name("format_1") / "results.json"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def case(name, us=None, noise=1.0, status="exact", k=1):
    return Result("topk", name, {"k": k}, "", status, 8, {OURS: us} if us else {}, noise_us={OURS: noise})


def compare(old, new, *options, gpus=("H100", "H100")):
    for name, results, gpu in zip(("old.json", "new.json"), (old, new), gpus, strict=True):
        save_run(Run(gpu, results), Path(name))
    return CliRunner().invoke(app, ["compare", "old.json", "new.json", *options])


@pytest.mark.parametrize(
    ("old", "new", "verdict", "status"),
    [
        (case("a", 100), case("a", 97), "faster", 0),
        (case("a", 100), case("a", 101.9), "same", 0),
        (case("a", 100), case("a", 104), "slower", 0),
        (case("a", 100), case("a", 106), "slower", 1),
        (case("a", 100, noise=6), case("a", 106), "same", 0),
        (case("a", 100), case("a", status="wrong"), "broken: wrong", 1),
        (case("a", status="failed"), case("a", status="failed"), "still broken", 0),
        (case("a", status="out of memory"), case("a", 100), "mended", 0),
        (case("a", 100), case("a"), "not timed", 0),
        (case("a", 100), case("a", 200, k=2), "missing", 0),
    ],
)
def test_verdicts(old, new, verdict, status):
    steady = case("steady", 10)
    result = compare([old, steady], [steady, new], "--fail-if-slower", "5")
    assert (result.exit_code, "Warning" in result.output) == (status, False)
    assert any(line.split()[:1] == ["a"] and verdict in line for line in result.output.splitlines())
    assert compare([old, steady], [steady, new]).exit_code == 0


def test_many_cases_give_the_verdict_and_the_largest_changes_first():
    old = [case(f"case-{number}", 100) for number in range(900)]
    new = [case(f"case-{number}", 100 + (number - 450) / 10) for number in range(900)]
    new[400] = case("case-400", status="wrong")
    lines = compare(old, new).output.splitlines()
    assert (lines[0].startswith("1 broken, "), len(lines) < 35, "--all" in lines[-1]) == (True, True, True)
    listed = [int(line.split()[0][5:]) for line in lines if "case-" in line]
    assert listed == [400, *range(899, 889, -1), *range(10)]
    assert compare(old, new, "--all").output.count("case-") == 900


def test_other_gpus_get_a_warning_and_labels_stay_text():
    result = compare(*[[case("[red]a\x1b[2J", 10)]] * 2, gpus=("H100", "[bold]A100"))
    assert "Warning: the GPUs differ: H100 before, and [bold]A100 now" in result.output
    assert r"[red]a\x1b[2J" in result.output


def test_nothing_to_compare_and_bad_percentages_are_no_pass():
    assert "no timed case in common" in compare([case("a", 1)], [case("b", 1)]).output
    for percent in ("-1", "nan"):
        result = compare([case("a", 1)], [case("a", 1)], f"--fail-if-slower={percent}")
        assert (result.exit_code, "must be a percentage" in result.output) == (2, True)


@pytest.mark.parametrize("path", [FORMAT_1, ROOT / "bench" / "h100.json"], ids=lambda path: path.name)
def test_files_of_format_1_open_whole(path):
    stored, loaded = json.loads(path.read_text()), asdict(load_run(path))
    assert all(
        each.items() <= read.items() for each, read in zip(stored.pop("results"), loaded["results"], strict=True)
    )
    assert stored.items() <= {"format_version": 1, **loaded}.items()


def test_a_time_that_was_stored_without_its_noise_has_one_percent():
    timing = load_run(FORMAT_1).results[0].timing
    assert timing.noise_us == pytest.approx(timing.us / 100)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:300], "is cut short"),
        (lambda text: "", "is cut short"),
        (lambda text: "[1]", "no whole number as its format_version"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 9'), "has format 9"),
        (lambda text: text.replace('"results"', '"entries"'), "it has no results"),
        (lambda text: text.replace('"results": [', '"results": [3,'), "case 1 is not a JSON object"),
        (lambda text: text.replace('"gpu_us": {', '"gpu_us": {"x": NaN,'), "case 1 has .* as its gpu_us"),
        (None, "cannot be read"),
    ],
)
def test_a_wrong_or_truncated_file_is_named(damage, message):
    if damage:
        Path("bad.json").write_text(damage(FORMAT_1.read_text()))
    with pytest.raises(ValueError, match=f"^bad.json .*{message}"):
        load_run(Path("bad.json"))
    result = CliRunner().invoke(app, ["compare", str(FORMAT_1), "bad.json"])
    assert (result.exit_code, result.output.startswith("Error: bad.json")) == (2, True)


def test_todays_workloads_match_those_of_older_files():
    built_in = topk.cases(quick=False, timed=True, kinds=["randn"]) + lines.training_cases(False, True, backward=False)
    today = Run(None, [Result(each.op, each.name, each.parameters, "", "exact") for each in built_in])
    assert "missing" not in {change.verdict for change in changes_between(load_run(FORMAT_1), today)}
