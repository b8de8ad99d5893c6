"""The benchmark's workloads for the experts of a mixture."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from triton_ops.tools.bench.case import Case, TinyCalls, tiny_calls_of
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.data import USUAL_DATA


@dataclass(frozen=True)
class Workload:
    name: str
    sizes: tuple[int, int, int, int, int]  # the tokens, d, inner, k and the experts
    op: str = "moe_experts"

    def call_of(self, op: str, flags: str = "") -> Any:
        tokens, d, inner, k, experts = self.sizes
        flags += f" --experts {experts}" * (op != "moe_combine") + f" --inner {inner}" * op.startswith("moe_experts")
        return parse_line(f"{op} --shape {tokens}x{d} --k {k} --dtype bfloat16 {flags}")[0]

    def case(self, data: str = USUAL_DATA) -> Case:
        tokens, d, inner, k, experts = self.sizes
        sizes = {"shape": [tokens, d], "inner": inner, "experts": experts, "dtype": "bfloat16", "k": k}
        summary = f"{self.op}, {tokens}x{d}{f', inner {inner}' * bool(inner)}, {k} of {experts} bfloat16"
        parameters = {"formula": self.op, **sizes, "data": data, "backward": False}
        return Case(self.call_of(self.op), self.name, parameters, summary + f", {data}" * (data != USUAL_DATA), data)


WORKLOADS = (
    Workload("experts-768", (16384, 2048, 768, 8, 128)),
    Workload("experts-1024", (16384, 2048, 1024, 8, 64)),
    Workload("experts-128", (16384, 512, 128, 8, 128)),
    Workload("experts-14336", (8192, 4096, 14336, 2, 8)),
    Workload("experts-few-tokens", (256, 2048, 768, 8, 128)),
    Workload("dispatch", (16384, 2048, 0, 8, 128), "moe_dispatch"),
    Workload("combine", (16384, 2048, 0, 8, 128), "moe_combine"),
)


def calls(workload: Workload) -> list[OpCase]:
    """Lists the calls to tune: the op, and the matmuls of a block's backward pass."""
    if workload.op != "moe_experts":
        return [workload.call_of(workload.op)]
    tokens, d, inner, k, experts = workload.sizes
    of_input = f"grouped_linear --shape {tokens * k}x{2 * inner} --n {d} --experts {experts} --transposed"
    return [
        *map(workload.call_of, ("moe_experts", "moe_experts_backward")),
        workload.call_of("grouped_gradient", f"--n {2 * inner}"),
        *parse_line(f"{of_input} --dtype bfloat16"),
    ]


def cases(quick: bool, timed: bool, backward: bool) -> list[Case]:
    """In a whole run, a block always has both passes, and the backward one again with half the tokens on one expert."""
    if not timed:
        return [replace(WORKLOADS[0], sizes=(3, 8, 8, 2, 4)).case().with_backward()]
    if quick:
        return WORKLOADS[2].case().both_passes()[: 1 + backward]
    blocks = [each for each in WORKLOADS if each.op == "moe_experts"]
    usual = [case for each in WORKLOADS for case in each.case().both_passes()[: 1 + (backward or each in blocks)]]
    return [*usual, *(each.case("clustered").with_backward() for each in blocks)]


def tiny_calls(device: torch.device) -> TinyCalls:
    return {"experts": tiny_calls_of("moe_dispatch --shape 4x64 --k 2 --experts 4", device)}
