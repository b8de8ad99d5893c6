"""The experts' ops on the command line and in sweeps."""

import pytest
import torch

from tests.ops.moe.support import block_operands
from tests.ops.sparse.support import swept_and_run
from tests.support import DEVICE
from triton_ops import moe_experts, record_shapes
from triton_ops.tools.bench.workloads.lines import experts_workload
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.data import expert_choices

LINES = [
    "moe_dispatch --shape 3x600 --k 2 --dtype float32 --experts 4",
    "moe_combine --shape 3x256 --k 5 --dtype float16 --unweighted",
    "moe_experts --shape 3x8 --k 2 --dtype bfloat16 --experts 4 --inner 8 --activation gelu --float32-table",
    "moe_experts_backward --shape 3x8 --k 2 --dtype bfloat16 --experts 4 --inner 8",
    "grouped_linear --shape 5x8 --experts 4 --dtype bfloat16 --n 16 --transposed --bias",
    "grouped_gradient --shape 8x8 --k 2 --dtype bfloat16 --experts 4 --n 16",
]


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split()[0])
def test_a_sweep_finds_no_fault_and_the_benchmark_agrees_with_its_baseline(line):
    call, ours, baseline = swept_and_run(line, "clustered")
    torch.testing.assert_close(ours, baseline, rtol=0.03, atol=0.05)
    assert not call.is_right(ours, ours * 1.02)


def test_a_step_is_recorded_as_the_calls_that_the_suite_tunes(tmp_path):
    operands = [x.requires_grad_(x.is_floating_point()) for x in block_operands(3, 2, 4, 8, 16, torch.bfloat16)]
    with record_shapes(listed := tmp_path / "calls.txt"):
        moe_experts(*operands).sum().backward()
    expected = [
        *map(str, experts_workload("", 3, 8, 16, 2, 4).calls),
        LINES[1].replace("256 --k 5 --dtype ", "8 --k 2 --dtype b"),
    ]
    assert listed.read_text().splitlines()[1:] == expected


def test_too_many_experts_are_refused_by_their_flag():
    with pytest.raises(ValueError, match="--experts 99999999999 of this size are too many"):
        parse_line("moe_experts --shape 16x8 --k 2 --experts 99999999999 --inner 8")


def test_the_benchmarks_uneven_routings():
    kinds = ("randn", "clustered", "constant")
    firsts = [(expert_choices(kind, (1000, 2), 50, DEVICE) == 0).sum().item() for kind in kinds]
    assert firsts[0] < 80 < firsts[1] == 500 < firsts[2] == 2000
