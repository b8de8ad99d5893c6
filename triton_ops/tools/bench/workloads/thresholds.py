"""The benchmark's workloads for the ops that find a threshold, and their grid."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from triton_ops.ops.thresholds.kernels.mass import MOST_CLASSES
from triton_ops.tools.bench.case import Case, TinyCalls, tiny_calls_of
from triton_ops.tools.bench.results import TORCH
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.data import USUAL_DATA


@dataclass(frozen=True)
class Workload:
    name: str
    op_and_flags: str
    shape: tuple[int, int]
    dtype: str

    @property
    def call(self) -> OpCase:
        return parse_line(f"{self.op_and_flags} --shape {self._size} --dtype {self.dtype}")[0]

    @property
    def _size(self) -> str:
        return "x".join(map(str, self.shape))

    def cases(self, kinds: Sequence[str]) -> list[Case]:
        parameters = {"formula": self.op_and_flags, "shape": list(self.shape), "dtype": self.dtype, "backward": False}
        summary = f"{self.op_and_flags}, {self._size} {self.dtype}"
        return [
            Case(self.call, self.name, {**parameters, "data": kind}, summary + f", {kind}" * (kind != USUAL_DATA), kind)
            for kind in kinds
        ]


WORKLOADS = (
    Workload("kth-32k", "kthvalue --k 16384", (4096, 32768), "float32"),
    Workload("kth-1k", "kthvalue --k 512", (16384, 1024), "bfloat16"),
    Workload("kth-whole", f"kthvalue --k {2**25}", (1, 2**26), "float32"),
    Workload("median-vocabulary", "median", (1024, 151936), "float32"),
    Workload("clip-rows", "quantile --q 0.99", (4096, 32768), "float32"),
    Workload("clip-whole", "quantile --q 0.99", (1, 2**24), "float32"),
    Workload("quartiles", "quantile --quantiles 3", (1, 2**24), "float32"),
    Workload("nucleus-1", "top_p_mask", (1, 151936), "bfloat16"),
    Workload("nucleus-64", "top_p_mask", (64, 151936), "bfloat16"),
    Workload("nucleus-4096", "top_p_mask", (4096, 151936), "bfloat16"),
    Workload("nucleus-of-50", "top_p_mask --k 50", (64, 151936), "bfloat16"),
    Workload("mask-per-row", "topk_mask_per_row", (4096, 32768), "float32"),
)

_QUICK = ("kth-1k", "nucleus-64")
_SMALL = (
    Workload("median-small", "median", (2, 100), "bfloat16"),
    Workload("nucleus-small", "top_p_mask", (2, 100), "float32"),
)

_ROWS = (1, 64, 4096, 65536)
_LENGTHS = (8, 129, 1024, 8191, 65536, 500001, 2**22)
_MOST_ELEMENTS = 2**28
_QUICK_STEP = 31


def cases(quick: bool, timed: bool, kinds: Sequence[str]) -> list[Case]:
    chosen = [each for each in WORKLOADS if each.name in _QUICK or not quick] if timed else _SMALL
    return [case for workload in chosen for case in workload.cases(kinds)]


def grid() -> list[Workload]:
    """Each op along the last dimension, and `kthvalue` along the first too."""
    workloads = []
    for n, dtype, rows in itertools.product(_LENGTHS, ("float32", "bfloat16", "int64"), _ROWS):
        lines = {"median": (rows, n), f"kthvalue --k {n // 8}": (rows, n)}
        if rows > 1 and dtype == "float32":
            lines[f"kthvalue --k {n // 8} --dim 0"] = (n, rows)
        if dtype != "int64":
            lines |= dict.fromkeys(["quantile --q 0.99", *["top_p_mask"] * (n <= MOST_CLASSES)], (rows, n))
        workloads += [Workload("grid", *each, dtype) for each in lines.items() if rows * n <= _MOST_ELEMENTS]
    return workloads


def grid_cases(quick: bool, timed: bool, kinds: Sequence[str]) -> list[Case]:
    chosen = grid() if timed else [each for each in grid() if each.shape[0] == 1 and each.shape[1] <= 1024]
    listed = [case for workload in chosen[:: _QUICK_STEP if quick else 1] for case in workload.cases(kinds)]
    return [replace(case, baselines=(TORCH,)) for case in listed]


def tiny_calls(device: torch.device) -> TinyCalls:
    return {"thresholds": tiny_calls_of("kthvalue --shape 4x64 --k 4", device)}
