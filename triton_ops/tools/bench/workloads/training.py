"""The training ops' workloads of the benchmark."""

from dataclasses import dataclass, replace

import torch

from triton_ops.tools.bench.case import Case, TinyCalls, tiny_calls_of
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.case import OpCase


@dataclass(frozen=True)
class Workload:
    name: str
    formula: str
    shape: tuple[int, int]
    k: int
    dtype: str
    op_and_flags: str

    @property
    def call(self) -> OpCase:
        return parse_line(f"{self.op_and_flags} --shape {self._size} --k {self.k} --dtype {self.dtype}")[0]

    @property
    def _size(self) -> str:
        return "x".join(map(str, self.shape))

    def cases(self) -> list[Case]:
        sizes = {"shape": list(self.shape), "dtype": self.dtype, "k": self.k}
        parameters = {"formula": self.formula, **sizes, "backward": False}
        summary = f"{self.formula}, {self._size} {self.dtype} k={self.k}"
        return Case(self.call, self.name, parameters, summary, family="fused").both_passes()


_DEEPSEEK = "moe_route --score sigmoid --bias --groups 8 --top-groups 4"
WORKLOADS = (
    Workload("route-dsv3", "moe_route: sigmoid, bias, 4 of 8 groups", (16384, 256), 8, "float32", _DEEPSEEK),
    Workload("route-qwen3", "moe_route: softmax", (16384, 128), 8, "bfloat16", "moe_route"),
    Workload("teacher", "topk_log_softmax", (4096, 151936), 64, "bfloat16", "topk_log_softmax"),
    Workload("student", "gather_log_softmax", (4096, 151936), 64, "bfloat16", "gather_log_softmax"),
    Workload("sae-mask", "topk_mask", (4096, 32768), 32, "float32", "topk_mask"),
    Workload("accuracy", "in_top_k", (4096, 50257), 5, "bfloat16", "in_top_k"),
    Workload("sparsify-abs", "topk: by abs, unsorted", (1, 2**24), 16384, "float32", "topk --by abs --unsorted"),
    Workload(
        "indexer-causal", "topk: causal lengths, unsorted", (4096, 16384), 512, "bfloat16", "topk --lengths --unsorted"
    ),
)


def cases(quick: bool, timed: bool, backward: bool) -> list[Case]:
    """`backward` is for the two calls of `topk`. The others always have both passes."""
    by_workload = {}
    for workload in WORKLOADS:
        sized = workload if timed else replace(workload, shape=(3, min(workload.shape[-1], 200)), k=4)
        by_workload[workload.name] = sized.cases()[: None if backward or sized.call.function != "topk" else 1]
    if not timed:
        return [passes[-1] for passes in by_workload.values()]
    if quick:
        return [case for name in ("route-qwen3", "sae-mask") for case in by_workload[name][: 1 + backward]]
    return [case for passes in by_workload.values() for case in passes]


def tiny_calls(device: torch.device) -> TinyCalls:
    return {"fused": tiny_calls_of("moe_route --shape 4x64 --k 4", device)}
