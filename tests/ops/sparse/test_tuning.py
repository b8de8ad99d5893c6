"""The products on the command line and in sweeps."""

import pytest
import torch
from typer.testing import CliRunner

from tests.ops.sparse.support import indices_into, integers, swept_and_run
from tests.support import DEVICE
from triton_ops import linear_topk, record_shapes, sparse_matmul
from triton_ops.tools.cli.main import app
from triton_ops.tuning.data import table_indices

LINES = [
    "sparse_matmul --shape 3x256 --k 5 --dtype bfloat16 --n 9 --float32-table --transposed",
    "gather_linear --shape 3x64 --k 5 --dtype float32 --n 9 --bias",
    "table_gradient --shape 3x64 --k 5 --dtype float16 --n 9 --float32-table --bias",
    "linear_topk --shape 3x8 --k 2 --dtype bfloat16 --n 150 --bias --smallest --unsorted",
]


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split()[0])
def test_a_sweep_finds_no_fault_and_the_benchmark_agrees_with_its_baseline(line):
    call, ours, baseline = swept_and_run(line, "clustered")
    ours, baseline = (each.sort().values if call.name == "linear_topk" else each for each in (ours, baseline))
    torch.testing.assert_close(ours, baseline, rtol=0.02, atol=0.05)
    assert not call.is_right(ours, ours * 1.02)


def test_a_step_under_autocast_is_recorded_with_its_backward_pass(tmp_path):
    weight, decoder = integers(9, 8).requires_grad_(), integers(8, 9)
    with record_shapes(listed := tmp_path / "calls.txt"), torch.autocast(DEVICE.type, torch.bfloat16):
        values = linear_topk(integers(2, 3, 8), weight, 2).values
        sparse_matmul(values, indices_into(9, 2, 3, 2), decoder.T).sum().backward()
    sizes = "--shape 6x8 --k 2 --dtype bfloat16 --n 9 --float32-table"
    assert listed.read_text().splitlines()[1:] == [
        f"linear_topk {sizes}",
        f"sparse_matmul {sizes} --transposed",
        f"gather_linear {sizes} --transposed",
        f"table_gradient {sizes}",
    ]


def test_explain_lists_repeated_steps_once():
    line = "explain linear_topk --shape 4096x128 --n 1048576 --k 10 --gpu H100"
    result = CliRunner().invoke(app, line.split())
    assert "_multiply: in torch (128 times)" in result.output


def test_the_benchmarks_skewed_indices_are_skewed():
    kinds = ("randn", "clustered", "ascending", "constant")
    most = [table_indices(kind, (500, 4), 1000, DEVICE).flatten().bincount().max().item() for kind in kinds]
    assert most[0] < 20 < 200 < most[1] < most[2] == 500 < most[3] == 2000
