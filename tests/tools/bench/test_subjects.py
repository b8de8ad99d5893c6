"""The benchmark's checks pass right results and catch wrong ones, and its baselines do what our ops do."""

import math
import re

import pytest
import torch

from tests.support import DEVICE
from tests.tuning.support import call_of
from triton_ops.core.op import Role
from triton_ops.ops.elementwise.ir.primitives import PUBLIC
from triton_ops.tools.bench.case import cases_of
from triton_ops.tools.bench.results import OURS, TORCH
from triton_ops.tools.bench.workloads import lines

LINES = [
    "topk --shape 3x40 --k 5 --smallest",
    "topk --shape 40x3/1x40+1 --k 5 --dim 0 --by abs",
    "topk --shape 2x40x2 --k 15 --dim 1 --lengths",
    "topk_mask --shape 40x3 --k 5 --dim 0 --by abs",
    "in_top_k --shape 6x40 --k 5",
    "topk_log_softmax --shape 3x40 --k 5",
    "gather_log_softmax --shape 3x40 --k 5",
    "moe_route --shape 3x16 --k 2",
    "moe_route --shape 3x16 --k 2 --score sigmoid --bias --groups 4 --top-groups 2",
    "mul --shape 3x40 --operand b=40",
    "where --shape 3x40 --operand other=pyfloat",
    "select_le --shape 3x40 --operand out=3x40",
    "pow --shape 3x40 --dtype bf16",
]


@pytest.mark.parametrize("line", LINES)
def test_ours_and_the_baseline_pass_the_check_and_a_change_to_any_result_fails_it(line):
    for case in cases_of(call_of(line), ["randn"]):
        inputs, functions = case.make_inputs(DEVICE), case.implementations()
        ours = [each for each in functions[OURS](*inputs) if each is not None]
        assert case.is_right(ours, inputs)
        assert case.is_right(functions[TORCH](*inputs), inputs)
        for position, result in enumerate(ours):
            changed = ~result if result.dtype == torch.bool else result + 1
            assert not case.is_right([*ours[:position], changed, *ours[position + 1 :]], inputs)


@pytest.mark.parametrize("name", [name for name in PUBLIC if name == "select_le" or not name.startswith("select")])
def test_every_elementwise_op_has_a_baseline(name):
    subject = call_of(f"{name} --shape 30 --dtype {'int32' if 'bitwise' in name else 'bf16'}")
    inputs = subject.make_inputs("randn", DEVICE)
    assert subject.is_right(*subject.baseline(*inputs), *subject.expected(*inputs))


def test_every_baseline_compiles_whole_however_many_there_are(monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: compile(*args, **kwargs, backend="aot_eager"))
    for line in LINES:
        subject = call_of(line)
        inputs = subject.make_inputs("randn", DEVICE)
        pairs = zip(subject.compiled(*inputs), subject.baseline(*inputs), strict=True)
        assert all(subject.is_right(*pair) for pair in pairs if pair[0] is not None), line


def test_the_compiler_can_trace_the_baseline_of_each_kind_of_workload():
    calls = [each.calls[0] for workloads in lines.WORKLOADS.values() for each in workloads]
    by_line_without_sizes = {re.sub(r" [\d.x]+", "", str(call)): call for call in reversed(calls)}
    for call in by_line_without_sizes.values():
        if "attention" in call.family:  # the indexer's chunks are traced one by one, and one is enough
            call = call_of(re.sub(r"\b(32768|8192)x", "2048x", str(call)))
        operands = [(getattr(call, each.name), each.role) for each in call.operand_parameters]
        inputs = [1.0 if role is Role.RUNTIME else spec and spec.empty("meta") for spec, role in operands]
        torch._dynamo.reset()
        results = torch.compile(call.baseline, backend="eager", fullgraph=True)(*inputs)
        assert results[0].numel() == math.prod(call.result.shape), call


def test_only_equal_calls_share_a_compiled_baseline():
    topks = ["topk --shape 4x8 --k 2", "topk --shape 4x8 --k 2", "topk --shape 4x8 --k 2 --smallest"]
    first, same, *others = (call_of(line).compiled for line in [*topks, "add --shape 8", "sub --shape 8"])
    assert first is same
    assert len({first, *others}) == 4
