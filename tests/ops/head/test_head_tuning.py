"""The linear log-softmax ops on the command line and in sweeps."""

import pytest
import torch

from tests.ops.head.support import labels_for
from tests.ops.sparse.support import integers, swept_and_run
from tests.support import DEVICE
from triton_ops import linear_gather_log_softmax, linear_topk_log_softmax, record_shapes
from triton_ops.core.gpu import UNNAMED_GPU
from triton_ops.tools.bench.suites import suite
from triton_ops.tuning.calls import parse_line

LINES = [
    "linear_gather_log_softmax --shape 3x8 --k 2 --dtype bfloat16 --n 300 --float32-table --bias",
    "linear_topk_log_softmax --shape 3x8 --k 2 --dtype float16 --n 300",
    "linear_log_softmax_backward --shape 3x8 --k 2 --dtype bfloat16 --n 300 --bias",
    "linear_cross_entropy --shape 130x8 --n 300 --dtype bfloat16 --float32-table --unrounded",
    "linear_cross_entropy --shape 130x72 --n 30 --dtype float16 --bias",
]


@pytest.mark.parametrize("line", LINES, ids=lambda line: f"{line.split()[0]}-{line.split()[2]}")
def test_a_sweep_finds_no_fault_and_the_benchmark_agrees_with_its_baseline(line):
    call, ours, baseline = swept_and_run(line, "randn")
    torch.testing.assert_close(ours, baseline, rtol=0.02, atol=0.02)
    assert not call.is_right(ours, ours * 1.02)


def test_a_step_under_autocast_is_recorded_with_its_backward_pass(tmp_path):
    hidden, weight = integers(2, 3, 8).requires_grad_(), integers(9, 8).requires_grad_()
    with record_shapes(listed := tmp_path / "calls.txt"), torch.autocast(DEVICE.type, torch.bfloat16):
        linear_topk_log_softmax(hidden, weight, 1)
        linear_gather_log_softmax(hidden, weight, labels_for(hidden), return_stats=True).entropy.sum().backward()
    sizes = "--shape 6x8 --k 1 --dtype bfloat16 --n 9 --float32-table"
    assert listed.read_text().splitlines()[1:] == [
        f"linear_topk_log_softmax {sizes}",
        f"linear_gather_log_softmax {sizes}",
        f"linear_log_softmax_backward {sizes}",
    ]


@pytest.mark.parametrize("call", [each for each in suite("head") if "log_softmax" in each.name], ids=str)
def test_scratch_memory_does_not_grow_with_the_vocabulary(call):
    """The input's float32 gradient is the only part that may be larger."""
    for line in (str(call), str(call).replace(f"--n {call.weight.shape[0]}", "--n 1000000")):
        (each,) = parse_line(line)
        (rows, width), nbytes = each.input.shape, each.plan(each.problem(UNNAMED_GPU), None).scratch_bytes
        assert nbytes <= 2**27 * 1.1 + rows * width * 4
