"""The training ops' plans, and their place in the config store."""

import pytest
import torch
from typer.testing import CliRunner

import triton_ops
from tests.ops.support import config_of
from tests.support import DEVICE
from tests.tuning.support import looked_up
from triton_ops.core.compilation import variant_of
from triton_ops.core.gpu import Gpu
from triton_ops.tools.cli.main import app
from triton_ops.tuning.calls import parse_line, space_of
from triton_ops.tuning.sweeps.trial import Planner, Setting, Trial

H100 = Gpu("NVIDIA H100 80GB HBM3", 132)


def plan_of(line):
    return looked_up(line, H100)[0]


@pytest.mark.parametrize(
    "call",
    [
        "in_top_k --shape 4096x50257",
        "gather_log_softmax --shape 4096x151936",
        "topk_log_softmax --shape 4096x151936",
        "topk_mask --shape 4096x32768",
        "moe_route --shape 16384x256",
    ],
)
def test_k_selects_a_compilation_only_by_its_power_of_two(call):
    """The sorting network leaves a quarter to spare, so its width changes once more in between."""
    plans = [plan_of(f"{call} --k {k}") for k in range(65, 129)]
    assert len({variant_of(step) for plan in plans for step in plan.launches}) <= len(plans[0].launches) + 1


def test_the_router_is_one_launch_and_the_teacher_reads_the_logits_once():
    assert len(plan_of("moe_route --shape 16384x256 --k 8 --score sigmoid --bias --groups 8 --top-groups 4").steps) == 1
    for shape in ("4096x151936", "8x50257", "4096x1000", "4096x100"):
        names = [step.kernel.__name__ for step in plan_of(f"topk_log_softmax --shape {shape} --k 5").launches]
        assert "partials_kernel" not in names


@pytest.mark.parametrize("op", ["in_top_k", "gather_log_softmax"])
def test_few_rows_are_split_over_the_gpu(op):
    assert plan_of(f"{op} --shape 2x1000000 --k 5").launches[0].grid[0] >= H100.multiprocessors


def test_ops_that_select_borrow_topks_entries():
    _, stored = looked_up("topk_mask --shape 2048x4096 --k 32 --by abs", H100)
    assert stored.entry.call == "topk --shape 2048x4096 --k 32 --dtype float32"


def test_recorded_calls_read_back_as_they_were_written(tmp_path):
    x, indices = (
        torch.empty(4, 64, dtype=torch.bfloat16, device="meta"),
        torch.empty(4, 3, dtype=torch.int32, device="meta"),
    )
    with triton_ops.record_shapes(path := tmp_path / "shapes.txt"):
        triton_ops.in_top_k(x, indices[:, 0], 5)
        triton_ops.topk_log_softmax(x, 3)
        triton_ops.gather_log_softmax(x, indices)
        triton_ops.topk_mask(x, 2, 0, by="abs")
        triton_ops.moe_route(x, 8, score="sigmoid", bias=x[0], groups=8, top_groups=4)
        triton_ops.topk(x, 2, by="abs", lengths=indices[:, 0])
    lines = path.read_text().splitlines()[1:]
    assert lines == [
        "in_top_k --shape 4x64 --k 5 --dtype bfloat16",
        "topk_log_softmax --shape 4x64 --k 3 --dtype bfloat16",
        "gather_log_softmax --shape 4x64 --k 3 --dtype bfloat16",
        "topk_mask --shape 4x64 --k 2 --dtype bfloat16 --dim 0 --by abs",
        "moe_route --shape 4x64 --k 8 --dtype bfloat16 --score sigmoid --bias --groups 8 --top-groups 4",
        "topk --shape 4x64 --k 2 --dtype bfloat16 --by abs --lengths",
    ]
    assert [str(call) for line in lines for call in parse_line(line)] == lines


@pytest.mark.parametrize(
    "line",
    [
        "in_top_k --shape 3x300 --k 5",
        "gather_log_softmax --shape 3x300 --k 5",
        "topk_log_softmax --shape 3x100 --k 5",
        "topk_mask --shape 20x3 --k 5 --dim 0",
        "moe_route --shape 3x24 --k 2 --score sigmoid --bias --groups 2",
        "topk --shape 3x100 --k 50 --by abs --lengths",
    ],
)
def test_a_sweep_finds_candidates_right(line):
    (call,) = parse_line(line)
    candidates = Planner(call, H100).candidates()
    assert space_of(call.function).why_illegal(candidates[0], call.problem(H100)) is None
    for kind in ("randn", "nan"):
        trial = Trial(Setting(call, kind, DEVICE))
        assert [trial.find_fault(config) for config in (candidates[0], candidates[-1])] == [None, None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("moe_route --shape 4x64 --k 2 --groups 5", "groups = 5 does not divide 64"),
        ("moe_route --shape 4x64 --k 2 --score relu", "--score must be softmax or sigmoid"),
        ("in_top_k --shape 4x64 --k 2 --dim 0", "and not '--dim'"),
        ("topk_log_softmax --shape 4x64 --k 2 --dtype int32", "logits has dtype torch.int32"),
        ("gather_log_softmax --shape 4x64 --k 0", "nothing to choose"),
        ("topk_mask --shape 4x64 --k 65", "topk_mask: k = 65"),
    ],
)
def test_bad_calls_are_named(arguments, message):
    result = CliRunner().invoke(app, ["explain", *arguments.split(), "--gpu", "H100"])
    assert result.exit_code == 2
    assert message in result.output


def test_an_illegal_pin_is_refused():
    too_large = config_of("stream", rows=64, block=4096, blocks=1, warps=1)
    with triton_ops.pin_config("in_top_k", too_large), pytest.raises(ValueError, match="more than its registers hold"):
        triton_ops.in_top_k(torch.zeros(2, 5000, device=DEVICE), torch.zeros(2, dtype=torch.int64, device=DEVICE), 1)
