"""The benchmark's workloads for the matmuls with a table, alone and as a sparse autoencoder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.tensors import TensorSpec
from triton_ops.tools.bench.case import Case, TinyCalls, tiny_calls_of
from triton_ops.tuning import verify
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.case import Subject
from triton_ops.tuning.data import USUAL_DATA


@dataclass(frozen=True)
class Workload:
    name: str
    op: str
    sizes: tuple[int, int, int, int]  # the rows, d, n and k
    flags: str = ""
    data: str = USUAL_DATA

    @property
    def call(self) -> Any:
        rows, d, n, k = self.sizes
        return parse_line(f"{self.op} --shape {rows}x{d} --n {n} --k {k} --dtype bfloat16 {self.flags}")[0]

    def cases(self) -> list[Case]:
        (rows, d, n, k), is_layer = self.sizes, self.name.startswith("autoencoder")
        formula = "sparse_matmul of linear_topk" if is_layer else self.op
        sizes = {"shape": [rows, d], "n": n, "dtype": "bfloat16", "k": k}
        parameters = {"formula": formula, **sizes, "data": self.data, "backward": False}
        summary = f"{formula}, {rows}x{d} in {n} bfloat16 k={k}" + f", {self.data}" * (self.data != USUAL_DATA)
        return Case(
            Autoencoder(self) if is_layer else self.call, self.name, parameters, summary, self.data
        ).both_passes()


class Autoencoder(Subject):
    """Its inputs are the activations, the encoder's weight and bias, and the decoder's table."""

    family, differentiated = "products", (1, 2, 3)

    def __init__(self, workload: Workload) -> None:
        self.encoder, self.decoder = workload.call, replace(workload, op="sparse_matmul", flags=_AUTOCAST).call

    def outputs(self) -> list[TensorSpec]:
        return self.decoder.outputs()

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        return [*self.encoder.make_inputs(kind, device), self.decoder.make_inputs(kind, device)[-1]]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return self.decoder.ours(*self.encoder.ours(*inputs[:3]), inputs[3])

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        values, indices = self.encoder.baseline(*inputs[:3])
        code = values.new_zeros(len(values), len(inputs[3])).scatter_(-1, indices, values)
        return (code @ inputs[3].to(code.dtype),)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        return self.decoder.expected(*self.encoder.expected(*inputs[:3]), inputs[3])

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return self.decoder.is_right(result, expected)

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        return verify.is_close_in_norm(result, expected, self.decoder.dtype)


_AUTOCAST = "--float32-table"
_TABLES = {"32k": (4096, 768, 32768, 32), "128k": (8192, 2048, 131072, 64), "vocabulary": (8192, 4096, 151936, 16)}
WORKLOADS = (
    *(Workload(f"decode-{name}", "sparse_matmul", sizes) for name, sizes in _TABLES.items()),
    *(Workload(f"score-{name}", "gather_linear", sizes) for name, sizes in _TABLES.items()),
    *(
        Workload(f"table-gradient-{name}", "table_gradient", sizes, _AUTOCAST, data)
        for name, sizes in _TABLES.items()
        for data in (USUAL_DATA, "clustered", "ascending")
    ),
    Workload("search-128", "linear_topk", (4096, 128, 2**20, 10)),
    Workload("search-768", "linear_topk", (1024, 768, 2**20, 100)),
    Workload("search-graph", "linear_topk", (16384, 64, 16384, 20)),
    *(
        Workload(f"autoencoder-{name}", "linear_topk", _TABLES[name], f"{_AUTOCAST} --bias --unsorted")
        for name in ("32k", "128k")
    ),
)


def cases(quick: bool, timed: bool, backward: bool) -> list[Case]:
    """An autoencoder always has both passes."""
    few = [each for each in WORKLOADS if each.name == "autoencoder-32k"]
    if not timed:
        return [replace(each, sizes=(3, 8, 20, 2)).cases()[-1] for each in few]
    if quick:
        return [case for each in few for case in each.cases()[: 1 + backward]]
    return [
        case for each in WORKLOADS for case in each.cases()[: 1 + (backward or each.name.startswith("autoencoder"))]
    ]


def tiny_calls(device: torch.device) -> TinyCalls:
    return {"products": tiny_calls_of("gather_linear --shape 4x64 --n 64 --k 4", device)}
