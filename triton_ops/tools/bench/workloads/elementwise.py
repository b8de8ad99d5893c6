"""The elementwise workloads of the benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import triton_ops
from triton_ops.core.memory import keys_of, spec_from
from triton_ops.core.tensors import TensorSpec, dtype_name
from triton_ops.ops.elementwise.cases import PointwiseCase
from triton_ops.tools.bench.case import Case, TinyCalls
from triton_ops.tools.bench.results import OURS, TORCH

_New = Callable[..., Tensor]  # makes normal noise of a shape, in the workload's dtype
SIZES = [(n, dtype) for dtype in (torch.bfloat16, torch.float32) for n in (8192, 8191)]


@dataclass(frozen=True)
class Workload:
    name: str
    formula: str
    op: str
    operands: Callable[[_New, int], Sequence[Any]]  # for a result of about n x n

    def call(self, n: int, dtype: torch.dtype) -> PointwiseCase:
        operands = self.operands(lambda *shape: torch.empty(shape, dtype=dtype, device="meta"), n)
        specs = map(spec_from, keys_of(operands) or ())
        return PointwiseCase(self.op, tuple(x if isinstance(x, type) else TensorSpec(*x[:4]) for x in specs))

    def case(self, n: int, dtype: torch.dtype) -> Case:
        parameters = {"formula": self.formula, "n": n, "dtype": dtype_name(dtype)}
        summary = f"{self.formula}, {n}x{n} {dtype_name(dtype)}"
        return Case(self.call(n, dtype), self.name, parameters, summary, partial(_make_inputs, self.name, n, dtype))


def _make_inputs(name: str, n: int, dtype: torch.dtype, device: torch.device) -> Sequence[Any]:
    """A call alone cannot say that two operands are views of one tensor, or what a number is."""
    workload, generator = next(each for each in WORKLOADS if each.name == name), torch.Generator(device).manual_seed(0)
    return workload.operands(lambda *shape: torch.randn(shape, generator=generator, device=device).to(dtype), n)


def _two(new: _New, n: int) -> Sequence[Tensor]:
    return new(n, n), new(n, n)


def _halves(new: _New, n: int) -> Sequence[Tensor]:
    both = new(n, n)
    return both[:, : n // 2], both[:, -(n // 2) :]


def _mixed(new: _New, n: int) -> Sequence[Tensor]:
    a, b = _two(new, n)
    return a, b.to(torch.bfloat16 if b.dtype == torch.float32 else torch.float32)


WORKLOADS = (
    Workload("add", "a + b", "add", _two),
    Workload("compare", "a > b", "gt", _two),
    Workload("where", "where(m, a, b)", "where", lambda new, n: (new(n, n) > 0, *_two(new, n))),
    Workload("add-row", "a + row", "add", lambda new, n: (new(n, n), new(n))),
    Workload("add-column", "a + column", "add", lambda new, n: (new(n, n), new(n, 1))),
    Workload("add-transposed", "a + b.T", "add", lambda new, n: (new(n, n), new(n, n).T)),
    Workload("mul-halves", "a[:, :h] * a[:, h:]", "mul", _halves),
    Workload("add-mixed", "bfloat16 + float32", "add", _mixed),
    Workload("where-scalar", "where(m, a, 0.0)", "where", lambda new, n: (new(n, n) > 0, new(n, n), 0.0)),
    Workload("where-row-mask", "where(row_mask, a, b)", "where", lambda new, n: (new(n, 1) > 0, *_two(new, n))),
    Workload("pow", "a ** b", "pow", lambda new, n: (new(n, n).abs_(), new(n, n))),
    Workload("floor-divide", "a // b", "floor_divide", _two),
    Workload("select", "where(a > b, x, y)", "select_gt", lambda new, n: (*_two(new, n), *_two(new, n))),
)


def cases(quick: bool, timed: bool) -> list[Case]:
    if not timed:
        return [workload.case(67, torch.float32) for workload in WORKLOADS]
    if quick:
        return [each.case(8192, torch.bfloat16) for each in WORKLOADS if each.name in ("add-row", "add-transposed")]
    return [each.case(n, dtype) for each in WORKLOADS for n, dtype in SIZES]


def tiny_calls(device: torch.device) -> TinyCalls:
    a, b, out = (torch.randn(4, 64, device=device) for _ in range(3))
    leaf = a.detach().requires_grad_()
    functions: dict[str, Callable[..., Tensor]] = {OURS: triton_ops.add, TORCH: torch.add}
    return {
        "elementwise": {name: partial(add, a, b) for name, add in functions.items()},
        "elementwise, with out": {name: partial(add, a, b, out=out) for name, add in functions.items()},
        "elementwise, recording a gradient": {name: partial(add, leaf, b) for name, add in functions.items()},
    }
