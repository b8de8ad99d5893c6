"""The built-in lists of calls."""

import itertools

import torch

from triton_ops.core.tensors import contiguous
from triton_ops.ops.topk.cases import TopkCase
from triton_ops.tools.bench.workloads import elementwise, lines, topk
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.notation import quoted

_KS = (2, 8, 32, 128, 512, 2048)
_ROWS = (4, 32, 256, 2048, 16384)


def suite(name: str) -> list[OpCase]:
    if name == "common":
        return [*_common(), *_common_fused()]
    if name == "grid":
        return [each.call for each in topk.grid_workloads()]
    groups = {family: {each.name: each.calls for each in listed} for family, listed in lines.WORKLOADS.items()}
    groups = {"workloads": _workloads() | groups.pop("fused"), **groups}
    if name in groups:
        return [call for calls in groups[name].values() for call in calls]
    by_workload = {workload: calls for group in groups.values() for workload, calls in group.items()}
    if name not in by_workload:
        suites = ", ".join([*groups, "common", "grid"])
        raise ValueError(f"--suite must be {suites} or one of {', '.join(by_workload)}, not {quoted(name)}")
    return by_workload[name]


def _workloads() -> dict[str, list[OpCase]]:
    return {
        **{each.name: [each.call] for each in topk.WORKLOADS},
        **{each.name: [each.call(*size) for size in elementwise.SIZES] for each in elementwise.WORKLOADS},
    }


def _common() -> list[OpCase]:
    """A grid of top-k shapes. Rows vary fastest, because calls that differ only in them share their compilations."""
    # Long rows have few lengths, because a run whose lengths change compiles the config of each.
    aligned = [*(2**power for power in range(3, 14)), *(4**power for power in range(7, 11))]
    unaligned = [51, 201, 801, 3201, 12801]
    cells = itertools.product([*aligned, *unaligned], _KS, (torch.float32, torch.bfloat16), _ROWS)
    return [
        TopkCase(contiguous((rows, n), dtype), k, sorted=k < 2048)
        for n, k, dtype, rows in cells
        if 2 * k <= n and rows * n <= 2**28 and (k > 2 or n <= 1024) and (n in aligned or n < 8192 or rows == 16384)
    ]


def _common_fused() -> list[OpCase]:
    """Lists routers of the usual sizes and passes over classes, which cannot borrow top-k's configs."""
    routers = ["8 --k 2", "16 --k 2", "32 --k 4", "64 --k 8", "128 --k 8", "256 --k 8", "512 --k 10"]
    routers += [f"{each} --score sigmoid --bias" for each in ("256 --k 8 --groups 8 --top-groups 4", "384 --k 8")]
    listed = [f"moe_route --shape {tokens}x{each}" for each in routers for tokens in (128, 2048, 16384)]
    listed += [
        f"{op} --shape {rows}x{classes} --k {k}"
        for op, k in (("in_top_k", 5), ("gather_log_softmax", 32))
        for classes in (100, 1000, 32000, 50257, 128256)
        for rows in (16, 256, 2048)
    ]
    return [call for line in listed for call in parse_line(f"{line} --dtype float32 --dtype bfloat16")]
