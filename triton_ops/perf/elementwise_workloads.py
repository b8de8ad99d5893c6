"""The elementwise workloads of the benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import triton_ops
from triton_ops.configs.notation import dtype_name
from triton_ops.perf.case import COMPILED, OURS, TORCH, Case, lazily_compiled
from triton_ops.perf.verify import is_within_ulps

_New = Callable[..., Tensor]  # makes normal noise of a shape, in the workload's dtype
SIZES = [(n, dtype) for dtype in (torch.bfloat16, torch.float32) for n in (8192, 8191)]


@dataclass(frozen=True)
class Workload:
    name: str
    formula: str
    operands: Callable[[_New, int], Sequence[Tensor]]  # for a result of about n x n
    ours: Callable[..., Tensor]
    eager: Callable[..., Tensor]
    ulps: int = 0

    def meta_operands(self, n: int, dtype: torch.dtype) -> Sequence[Tensor]:
        return self.operands(lambda *shape: torch.empty(shape, dtype=dtype, device="meta"), n)

    def case(self, n: int, dtype: torch.dtype) -> Case:
        def make_inputs(device: torch.device) -> Sequence[Tensor]:
            generator = torch.Generator(device).manual_seed(0)
            return self.operands(lambda *shape: torch.randn(shape, generator=generator, device=device).to(dtype), n)

        return Case(
            op="elementwise",
            name=self.name,
            parameters={"formula": self.formula, "n": n, "dtype": dtype_name(dtype)},
            summary=f"{self.formula}, {n}x{n} {dtype_name(dtype)}",
            make_inputs=make_inputs,
            calls={OURS: self.ours, TORCH: self.eager, COMPILED: lazily_compiled(self.eager)},
            is_exact=lambda result, *inputs: is_within_ulps(result, self.eager(*inputs), self.ulps),
        )


def _two(new: _New, n: int) -> Sequence[Tensor]:
    return new(n, n), new(n, n)


def _halves(new: _New, n: int) -> Sequence[Tensor]:
    both = new(n, n)
    return both[:, : n // 2], both[:, -(n // 2) :]


def _mixed(new: _New, n: int) -> Sequence[Tensor]:
    a, b = _two(new, n)
    return a, b.to(torch.bfloat16 if b.dtype == torch.float32 else torch.float32)


# Each eager function is a lambda of its own, because torch.compile allows one function only 8 compilations.
WORKLOADS = (
    Workload("add", "a + b", _two, triton_ops.add, lambda a, b: a + b),
    Workload("compare", "a > b", _two, triton_ops.gt, lambda a, b: a > b),
    Workload(
        "where",
        "where(m, a, b)",
        lambda new, n: (new(n, n) > 0, *_two(new, n)),
        triton_ops.where,
        lambda m, a, b: torch.where(m, a, b),
    ),
    Workload("add-row", "a + row", lambda new, n: (new(n, n), new(n)), triton_ops.add, lambda a, b: a + b),
    Workload("add-column", "a + column", lambda new, n: (new(n, n), new(n, 1)), triton_ops.add, lambda a, b: a + b),
    Workload("add-transposed", "a + b.T", lambda new, n: (new(n, n), new(n, n).T), triton_ops.add, lambda a, b: a + b),
    Workload("mul-halves", "a[:, :h] * a[:, h:]", _halves, triton_ops.mul, lambda a, b: a * b),
    Workload("add-mixed", "bfloat16 + float32", _mixed, triton_ops.add, lambda a, b: a + b),
    Workload(
        "where-scalar",
        "where(m, a, 0.0)",
        lambda new, n: (new(n, n) > 0, new(n, n)),
        lambda m, a: triton_ops.where(m, a, 0.0),
        lambda m, a: torch.where(m, a, 0.0),
    ),
    Workload(
        "where-row-mask",
        "where(row_mask, a, b)",
        lambda new, n: (new(n, 1) > 0, *_two(new, n)),
        triton_ops.where,
        lambda m, a, b: torch.where(m, a, b),
    ),
    Workload("pow", "a ** b", lambda new, n: (new(n, n).abs_(), new(n, n)), triton_ops.pow, lambda a, b: a**b, ulps=2),
    Workload("floor-divide", "a // b", _two, triton_ops.floor_divide, lambda a, b: a // b),
    Workload(
        "select",
        "where(a > b, x, y)",
        lambda new, n: (*_two(new, n), *_two(new, n)),
        lambda a, b, x, y: triton_ops.select("gt", a, b, x, y),
        lambda a, b, x, y: torch.where(a > b, x, y),
    ),
)


def cases(quick: bool, timed: bool) -> list[Case]:
    if not timed:
        return [workload.case(67, torch.float32) for workload in WORKLOADS]
    if quick:
        return [each.case(8192, torch.bfloat16) for each in WORKLOADS if each.name in ("add-row", "add-transposed")]
    return [each.case(n, dtype) for each in WORKLOADS for n, dtype in SIZES]


def tiny_calls(device: torch.device) -> dict[str, Callable[[], object]]:
    """Calls so small that only the host's work counts."""
    a, b = torch.randn(4, 64, device=device), torch.randn(4, 64, device=device)
    return {OURS: lambda: triton_ops.add(a, b), TORCH: lambda: torch.add(a, b)}
