"""The `grid` suite: top-k over a sweep of sizes, which shows any cliff between the named workloads."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch

from triton_ops.tools.bench.case import Case
from triton_ops.tools.bench.peers import FLASHINFER, FLASHINFER_STABLE
from triton_ops.tools.bench.results import TORCH
from triton_ops.tools.bench.workloads.topk import Workload

_BASELINES = (TORCH, FLASHINFER, FLASHINFER_STABLE)  # the others would compile for every cell
_ROWS = (1, 64, 4096, 65536)
_LENGTHS = (8, 129, 1024, 8191, 65536, 500001, 2**22)
_DTYPES = (torch.float32, torch.bfloat16, torch.int64)
_MOST_ELEMENTS = 2**28
_MOST_WINNERS = 2**26
_QUICK_STEP = 31


def _ks(n: int) -> list[int]:
    return sorted({k for k in (1, 32, 500, n // 32, n // 2, n) if 1 <= k <= n})


def workloads() -> list[Workload]:
    """Each shape and k in both orders, one of them for the largest and the other for the smallest, in turn."""
    cells = [(n, k) for n in _LENGTHS for k in _ks(n)]
    return [
        Workload("grid", (rows, n), k, dtype, sorted, largest=(turn + sorted) % 2 == 0)
        for (turn, (n, k)), dtype, sorted, rows in itertools.product(enumerate(cells), _DTYPES, (True, False), _ROWS)
        if rows * n <= _MOST_ELEMENTS and rows * k <= _MOST_WINNERS
    ]


def cases(quick: bool, timed: bool, kinds: Sequence[str]) -> list[Case]:
    chosen = workloads() if timed else [each for each in workloads() if each.shape[0] == 1 and each.shape[1] <= 1024]
    listed = [case for workload in chosen[:: _QUICK_STEP if quick else 1] for case in workload.cases(kinds)]
    return [replace(case, baselines=_BASELINES) for case in listed]
