"""`triton-ops bench`."""

import itertools
import json

import pytest
import torch
from typer.testing import CliRunner

from tests.ops.topk.support import is_exact
from tests.support import DEVICE, run_python
from triton_ops import topk
from triton_ops.ops.topk import topk as topk_subject
from triton_ops.tools.bench.workloads.topk import grid_workloads
from triton_ops.tools.cli.bench_cases import FAMILIES, built_in_cases, tiny_calls
from triton_ops.tools.cli.main import app
from triton_ops.tuning import verify
from triton_ops.tuning.data import DATA_KINDS


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(torch.randn(3, 60), "saved.pt")


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *arguments])


def saved_run():
    with open("triton-ops-bench.json") as file:
        return json.load(file)


def test_quick_with_no_gpu_checks_and_says_that_it_timed_nothing():
    result = run_python("-m", "triton_ops", "bench", "--quick", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    assert "Nothing was timed" in result.stdout
    run = saved_run()
    assert (run["format_version"], run["gpu"], run["wall_us"]) == (1, None, {})
    assert len(run["results"]) >= 5
    assert run["results"][0]["plans"][0]["origin"] == "heuristic"
    assert all((case["status"], case["gpu_us"]) == ("exact", {}) for case in run["results"])


@pytest.mark.gpu
def test_times_ours_beside_torch():
    result = bench("--workload", "MoE-decode", "--data", "relu")
    assert result.exit_code == 0, result.output
    (case,) = saved_run()["results"]
    assert case["parameters"]["data"] == "relu"
    assert min(case["gpu_us"]["triton_ops"], case["gpu_us"]["torch"], case["noise_us"]["triton_ops"]) > 0
    assert min(case["wall_us"]["torch"], case["peak_bytes"]["triton_ops"], saved_run()["copy_tb_per_s"]) > 0


def test_the_grid_suite_runs():
    result = bench("--suite", " Grid", "--quick")
    assert result.exit_code == 0, result.output
    assert {(case["name"], case["status"]) for case in saved_run()["results"]} == {("grid", "exact")}


def test_the_hard_data_suite_adds_each_kind_once():
    cases = built_in_cases(["workloads", "hard-data"], ["topk"], [], ["randn", "relu"], quick=True, backward=False)
    kinds = [case.data for case in cases if case.name == cases[0].name]
    assert sorted(kinds) == sorted(DATA_KINDS)


@pytest.mark.parametrize("op", FAMILIES)
def test_the_tiny_calls_run_and_are_titled_by_their_op(op):
    for title, calls in tiny_calls(op, DEVICE).items():
        assert title.partition(",")[0] == op
        ours = calls["triton_ops"]()[0].clone()  # the two may share an `out`
        torch.testing.assert_close(ours, calls["torch"]()[0])


def test_the_grid_spans_the_sizes_in_every_dtype_direction_and_order():
    grid = grid_workloads()
    for dtype, largest, sorted in itertools.product({each.dtype for each in grid}, [True, False], [True, False]):
        cells = [each for each in grid if (each.dtype, each.largest, each.sorted) == (dtype, largest, sorted)]
        assert {each.shape[0] for each in cells} >= {1, 65536}
        assert {each.shape[1] for each in cells} >= {8, 8191, 2**22}
        assert any(each.k == 1 for each in cells)
        assert any(each.k == each.shape[1] for each in cells)


def test_a_users_tensor_keeps_its_name_and_options():
    torch.save(torch.nn.Parameter(torch.randn(4, 30).T), "[red]my logits.PT")
    result = bench("--input", "[red]my logits.PT", "--k", "7", "--dim", "0", "--smallest", "--unsorted")
    assert result.exit_code == 0, result.output
    assert "[red]my logits.PT" in result.stdout
    expected = {"shape": [30, 4], "dtype": "float32", "k": 7, "dim": 0, "largest": False, "sorted": False}
    assert saved_run()["results"][0]["parameters"] == {**expected, "data": "given"}


def outcomes():
    return [
        (case["parameters"].get("call"), case["parameters"].get("backward", False), case["status"])
        for case in saved_run()["results"]
    ]


@pytest.mark.parametrize("op", [[" TopK"], ["--op", "topk"]])
def test_a_users_own_shapes_run_with_both_passes(op):
    result = bench(*op, "--shape", "2x50", "--k", "3", "--dtype", "BF16", "--dtype", "int8")
    assert result.exit_code == 0, result.output
    floats, integers = (f"topk --shape 2x50 --k 3 --dtype {dtype}" for dtype in ("bfloat16", "int8"))
    assert outcomes() == [(floats, False, "exact"), (floats, True, "exact"), (integers, False, "exact")]


def test_a_list_runs_each_call_once_and_an_op_keeps_its_own(tmp_path):
    lines = ["gt --shape 9 --dtype float32", "in_top_k --shape 2x9 --k 2 --dtype float32"]
    (tmp_path / "calls.txt").write_bytes("\r\n\r\n".join([*lines, "  GT --shape 9"]).encode("utf-8-sig"))
    assert bench("--from", "calls.txt", "--data", "all").exit_code == 0
    assert outcomes() == [(line, False, "exact") for line in lines]
    assert bench("gt", "--from", "calls.txt").exit_code == 0
    assert outcomes() == [(lines[0], False, "exact")]
    result = bench("--from", "calls.txt", "--output", "./calls.txt")
    assert (result.exit_code, "is the --from file" in result.output) == (2, True)


def test_backward_adds_a_case_where_there_is_a_gradient():
    assert bench("--input", "saved.pt", "--backward").exit_code == 0
    assert outcomes() == [(None, False, "exact"), (None, True, "exact")]
    assert bench("--quick", "--workload", "compare", "--workload", "add-row", "--backward").exit_code == 0
    assert {status for *_, status in outcomes()} == {"exact"}
    passes = {(case["name"], case["parameters"].get("backward", False)) for case in saved_run()["results"]}
    assert passes == {("compare", False), ("add-row", False), ("add-row", True)}


def test_a_wrong_result_fails_the_run_and_is_not_timed(monkeypatch):
    monkeypatch.setattr(topk_subject, "topk", lambda *args, **kwargs: [part.flip(-1) for part in topk(*args, **kwargs)])
    assert bench("--input", "saved.pt", "--timeout", "0").exit_code == 1
    (case,) = saved_run()["results"]
    assert (case["status"], case["gpu_us"]) == ("wrong", {})


def test_a_case_that_fails_is_recorded_and_the_run_goes_on(monkeypatch):
    def failing_once(*args, **kwargs):
        monkeypatch.setattr(topk_subject, "topk", topk)
        raise RuntimeError("no [red]luck")

    monkeypatch.setattr(topk_subject, "topk", failing_once)
    result = bench("--quick", "--op", "topk", "--timeout", "0")
    first, *others = saved_run()["results"]
    assert (result.exit_code, first["status"], first["error"]) == (1, "failed", "RuntimeError: no [red]luck")
    assert {case["status"] for case in others} == {"exact"}
    assert "failed with RuntimeError: no [red]luck" in result.stdout


def test_the_check_covers_every_part_of_a_large_input(monkeypatch):
    monkeypatch.setattr(verify, "_SORTED_AT_ONCE", 20)
    input = torch.randn(5, 16, device=DEVICE)
    values, indices = input.topk(3)
    assert is_exact((values, indices), input, 3, -1, True, True)
    indices[4, 2] += 1
    assert not is_exact((values, indices), input, 3, -1, True, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--quick --timeout -1", "--timeout must be from 0 to 86400 seconds, not -1"),
        ("--quick --suite grids", "not one of workloads, hard-data, grid"),
        ("--quick --baseline cub", "'cub' is not one of torch, torch.compile"),
        ("--quick --suite grid --op fused", "only topk"),
        ("--input missing.pt", "missing.pt"),
        ("--input saved.pt --k 61", "k = 61"),
        ("--input saved.pt --dim 2", "dim = 2"),
        ("--input saved.pt --data relu", "one or the other"),
        ("--input saved.pt --output saved.pt", "is the --input file"),
        ("--input saved.pt --output no/folder.json", "cannot write no/folder.json"),
        ("--input saved.pt --k 0", "nothing to choose"),
        ("--input saved.pt --shape 3x60", "--input takes --k"),
        ("topk --shape 3x60", "topk needs --k"),
        ("topk --shape 3x60 --k 2 --suite grid", "one or the other"),
        ("--from missing.txt", "missing.txt cannot be read"),
        ("--quick --k 3", "--k needs an op before it"),
        ("--quick --data normal", "'normal' is not one of randn"),
        ("--quick --workload nope", "'nope' is not one of"),
    ],
)
def test_bad_options(arguments, message):
    result = bench(*arguments.split())
    assert result.exit_code == 2
    assert message in result.output
    assert torch.load("saved.pt").shape == (3, 60)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "was not written by torch.save"),
        (b"1,2,3\r\n", "was not written by torch.save"),
        ({"logits": torch.zeros(3)}, "holds a dict"),
        (torch.zeros(2, 3, device="meta"), "holds a meta tensor"),
        (torch.zeros(0, 3), "nothing to choose from"),
        (torch.zeros(3, dtype=torch.bool), "dtype torch.bool"),
    ],
)
def test_bad_files_are_named(content, message, tmp_path):
    if isinstance(content, bytes):
        (tmp_path / "bad.pt").write_bytes(content)
    else:
        torch.save(content, "bad.pt")
    result = bench("--input", "bad.pt")
    assert result.exit_code == 2
    assert "bad.pt" in result.output
    assert message in result.output
