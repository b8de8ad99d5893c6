"""The built-in lists of calls."""

import itertools

import torch

from triton_ops.configs import overrides
from triton_ops.configs.notation import contiguous, quoted
from triton_ops.configs.space import Call
from triton_ops.ops.topk.tuning import TopkCall
from triton_ops.perf import elementwise_workloads, topk_workloads

_KS = (2, 8, 32, 128, 512, 2048)
_ROWS = (4, 32, 256, 2048, 16384)


def suite(name: str) -> list[Call]:
    by_workload = _workloads()
    if name == "workloads":
        return [call for calls in by_workload.values() for call in calls]
    if name == "common":
        return _common()
    if name not in by_workload:
        raise ValueError(f"--suite must be workloads, common or one of {', '.join(by_workload)}, not {quoted(name)}")
    return by_workload[name]


def _workloads() -> dict[str, list[Call]]:
    by_name: dict[str, list[Call]] = {
        each.name: [TopkCall(contiguous(each.shape, each.dtype), *each.arguments)] for each in topk_workloads.WORKLOADS
    }
    for workload in elementwise_workloads.WORKLOADS:
        with overrides.listening(by_name.setdefault(workload.name, []).append):
            for n, dtype in elementwise_workloads.SIZES:
                workload.ours(*workload.meta_operands(n, dtype))
    return by_name


def _common() -> list[Call]:
    """A grid of top-k shapes. Rows vary fastest, because calls that differ only in them share their compilations."""
    # Long rows have few lengths, because a run whose lengths change compiles the config of each.
    aligned = [*(2**power for power in range(3, 14)), *(4**power for power in range(7, 11))]
    unaligned = [51, 201, 801, 3201, 12801]
    grid = itertools.product([*aligned, *unaligned], _KS, (torch.float32, torch.bfloat16), _ROWS)
    return [
        TopkCall(contiguous((rows, n), dtype), k, sorted=k < 2048)
        for n, k, dtype, rows in grid
        if 2 * k <= n and rows * n <= 2**28 and (k > 2 or n <= 1024) and (n in aligned or n < 8192 or rows == 16384)
    ]
