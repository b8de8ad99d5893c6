"""The top-k workloads of the benchmark, and a grid of sizes, which shows any cliff between them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import bfloat16, float32

from triton_ops import topk
from triton_ops.core.tensors import contiguous, dtype_name
from triton_ops.ops.topk.cases import TopkCase
from triton_ops.tools.bench.case import Case, Data, TinyCalls
from triton_ops.tools.bench.peers import FLASHINFER, FLASHINFER_STABLE
from triton_ops.tools.bench.results import OURS, TORCH
from triton_ops.tuning.data import USUAL_DATA


@dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, ...]
    k: int
    dtype: torch.dtype
    sorted: bool = True
    dim: int = -1
    largest: bool = True

    @property
    def arguments(self) -> tuple[int, int, bool, bool]:
        """What follows the input in a call of `topk`."""
        return self.k, self.dim, self.largest, self.sorted

    @property
    def call(self) -> TopkCase:
        return TopkCase(contiguous(self.shape, self.dtype), *self.arguments)

    def cases(self, data: Sequence[Data]) -> list[Case]:
        return list(map(self._case, data))

    def _case(self, data: Data) -> Case:
        dtype, kind = dtype_name(self.dtype), data if isinstance(data, str) else "given"
        notes = {
            f"dim={self.dim}": self.dim != -1,
            "smallest": not self.largest,
            "unsorted": not self.sorted,
            kind: kind not in (USUAL_DATA, "given"),
        }
        summary = " ".join(["x".join(map(str, self.shape)), dtype, f"k={self.k}", *filter(notes.get, notes)])
        arguments = dict(zip(("k", "dim", "largest", "sorted"), self.arguments, strict=True))
        parameters = {"shape": list(self.shape), "dtype": dtype, **arguments, "data": kind}
        return Case(self.call, self.name, parameters, summary, data)


WORKLOADS = (
    Workload("moe-mixtral", (16384, 8), 2, float32),
    Workload("moe-qwen3", (16384, 128), 8, bfloat16),
    Workload("moe-dsv3", (16384, 256), 8, float32),
    Workload("moe-decode", (64, 256), 8, float32),
    Workload("imagenet-top5", (4096, 1000), 5, float32),
    Workload("knn-graph", (32768, 1024), 20, float32),
    Workload("mid-rows", (8192, 4096), 64, bfloat16),
    Workload("sae-32k", (4096, 32768), 32, float32),
    Workload("sae-128k", (2048, 131072), 128, bfloat16),
    Workload("sample-1", (1, 128256), 50, float32),
    Workload("sample-64", (64, 151936), 50, float32),
    Workload("distill", (4096, 151936), 64, bfloat16),
    Workload("retrieval", (256, 1048576), 100, float32),
    Workload("gpt2-logits", (4096, 50257), 50, float32),
    Workload("detect", (32, 24000), 300, float32),
    Workload("indexer-16k", (4096, 16384), 512, bfloat16, sorted=False),
    Workload("indexer-64k", (2048, 65536), 2048, float32, sorted=False),
    Workload("indexer-decode", (32, 131072), 2048, float32, sorted=False),
    Workload("sparsify-grad", (1, 16777216), 16384, float32, sorted=False),
    Workload("batch-topk", (1, 67108864), 262144, float32, sorted=False),
    Workload("channels", (32, 256, 4096), 8, bfloat16, dim=1),
    Workload("expert-choice", (16384, 64), 512, float32, dim=0),
)

_QUICK = ("moe-dsv3", "mid-rows", "sae-32k", "sample-64", "channels")

# Small enough for the interpreter.
_SMALL = (
    Workload("short-rows", (8, 64), 4, float32),
    Workload("middle-rows", (2, 1000), 40, bfloat16),
    Workload("long-rows", (2, 20001), 16, float32),
    Workload("large-k", (1, 20000), 10000, bfloat16, sorted=False),
    Workload("strided", (2, 32, 4), 3, bfloat16, dim=1),
)


def cases(quick: bool, timed: bool, kinds: Sequence[str]) -> list[Case]:
    chosen = [each for each in WORKLOADS if each.name in _QUICK or not quick] if timed else _SMALL
    return [case for workload in chosen for case in workload.cases(kinds)]


def tiny_calls(device: torch.device) -> TinyCalls:
    input = torch.randn(4, 64, device=device)
    return {"topk": {OURS: lambda: topk(input, 4), TORCH: lambda: torch.topk(input, 4)}}


_BASELINES = (TORCH, FLASHINFER, FLASHINFER_STABLE)  # the others would compile for every cell
GRID_ROWS = (1, 64, 4096, 65536)
GRID_LENGTHS = (8, 129, 1024, 8191, 65536, 500001, 2**22)
_DTYPES = (torch.float32, torch.bfloat16, torch.int64)
MOST_ELEMENTS = 2**28
_MOST_WINNERS = 2**26
QUICK_STEP = 31


def _ks(n: int) -> list[int]:
    return sorted({k for k in (1, 32, 500, n // 32, n // 2, n) if 1 <= k <= n})


def grid_workloads() -> list[Workload]:
    """Each shape and k in both orders, one of them for the largest and the other for the smallest, in turn."""
    cells = [(n, k) for n in GRID_LENGTHS for k in _ks(n)]
    return [
        Workload("grid", (rows, n), k, dtype, sorted, largest=(turn + sorted) % 2 == 0)
        for (turn, (n, k)), dtype, sorted, rows in itertools.product(
            enumerate(cells), _DTYPES, (True, False), GRID_ROWS
        )
        if rows * n <= MOST_ELEMENTS and rows * k <= _MOST_WINNERS
    ]


def grid_cases(quick: bool, timed: bool, kinds: Sequence[str]) -> list[Case]:
    chosen = (
        grid_workloads()
        if timed
        else [each for each in grid_workloads() if each.shape[0] == 1 and each.shape[1] <= 1024]
    )
    listed = [case for workload in chosen[:: QUICK_STEP if quick else 1] for case in workload.cases(kinds)]
    return [replace(case, baselines=_BASELINES) for case in listed]
