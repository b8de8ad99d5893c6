"""The benchmark's workloads for the language-model head."""

from dataclasses import replace

import torch

from triton_ops.tools.bench.case import Case, TinyCalls, tiny_calls_of
from triton_ops.tools.bench.workloads.products import Workload
from triton_ops.tuning.case import OpCase

_POLICY, _TEACHER = "linear_gather_log_softmax", "linear_topk_log_softmax"
WORKLOADS = (
    Workload("policy-gpt2", _POLICY, (4096, 768, 50257, 1)),
    Workload("policy-1024", _POLICY, (16384, 1024, 151936, 1)),
    Workload("policy-4096", _POLICY, (8192, 4096, 151936, 1)),
    Workload("teacher-1024", _TEACHER, (16384, 1024, 151936, 64)),
    Workload("teacher-4096", _TEACHER, (8192, 4096, 151936, 64)),
)


def calls(workload: Workload) -> list[OpCase]:
    """Lists the calls to tune. A teacher has no backward pass."""
    backward = replace(workload, op="linear_log_softmax_backward")
    return [workload.call, backward.call] if workload.op == _POLICY else [workload.call]


def cases(quick: bool, timed: bool, backward: bool) -> list[Case]:
    """In a whole run, a policy always has both passes."""
    if not timed:
        return [replace(each, sizes=(3, 8, 150, 2)).cases()[-1] for each in (WORKLOADS[0], WORKLOADS[-1])]
    if quick:
        return WORKLOADS[0].cases()[: 1 + backward]
    return [case for each in WORKLOADS for case in each.cases()[: 1 + (backward or each.op == _POLICY)]]


def tiny_calls(device: torch.device) -> TinyCalls:
    return {"head": tiny_calls_of(f"{_POLICY} --shape 4x64 --n 64 --k 1", device)}
