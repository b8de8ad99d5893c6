"""The benchmark's functions for `fuse`, each beside itself undecorated and under `torch.compile`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from triton_ops import fuse
from triton_ops.core.tensors import TensorSpec, contiguous, dtype_name
from triton_ops.tools.bench.case import Case, TinyCalls
from triton_ops.tools.bench.results import COMPILED, OURS, TORCH
from triton_ops.tuning.case import Subject
from triton_ops.tuning.data import USUAL_DATA, filled


def product_or_difference(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a > b, a * b, a - b)


def clipped_loss(logp: Tensor, old_logp: Tensor, advantage: Tensor, mask: Tensor, eps: float) -> Tensor:
    ratio = torch.exp(logp - old_logp)
    loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - eps, 1 + eps) * advantage)
    return torch.where(mask, loss, 0.0)


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return x * torch.nn.functional.silu(y)


@dataclass(frozen=True)
class Workload:
    """`function` takes so many `floats`, which all get a gradient, then so many `masks`, and then the `numbers`."""

    name: str
    formula: str
    function: Callable[..., Tensor]
    floats: int = 2
    masks: int = 0
    numbers: tuple[float, ...] = ()
    is_rounded: bool = True
    is_transposed: bool = False  # the last tensor

    def cases(self, n: int, dtype: torch.dtype, rows: int | None = None) -> list[Case]:
        parameters = {"formula": self.formula, "n": n, "dtype": dtype_name(dtype), "backward": False}
        parameters |= {"rows": rows} if rows else {}
        summary = f"{self.formula}, {rows or n}x{n} {dtype_name(dtype)}"
        return Case(ChainSubject(self, (rows or n, n), dtype), self.name, parameters, summary).both_passes()


class ChainSubject(Subject):
    family = "fuse"

    def __init__(self, workload: Workload, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.workload = workload
        self.tensors = [contiguous(shape, dtype)] * workload.floats + [contiguous(shape, torch.bool)] * workload.masks
        if workload.is_transposed:
            self.tensors[-1] = self.tensors[-1]._replace(strides=(1, shape[0]))

    differentiated = property(lambda self: range(self.workload.floats))
    is_rounded = property(lambda self: self.workload.is_rounded)

    @cached_property
    def fused(self) -> Callable[..., Tensor]:
        return fuse(self.workload.function)

    def outputs(self) -> list[TensorSpec]:
        return self.tensors[:1]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        return [*(filled(x, kind, -1, device, seed) for seed, x in enumerate(self.tensors)), *self.workload.numbers]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return (self.fused(*inputs),)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return (self.workload.function(*inputs),)

    expected = baseline

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return self.is_right_gradient(result, expected)


_LOSS = Workload("clipped-loss", "PPO's clipped loss", clipped_loss, floats=3, masks=1, numbers=(0.2,))
WORKLOADS = (
    Workload("select-chain", "where(a > b, a * b, a - b)", product_or_difference, is_rounded=False),
    _LOSS,
    Workload("swiglu", "x * silu(y)", swiglu),
    Workload("swiglu-transposed", "x * silu(y.T)", swiglu, is_transposed=True),
)


def cases(quick: bool, timed: bool, backward: bool) -> list[Case]:
    """`backward` is for a quick run. A whole one always has both passes."""
    if not timed:
        return [each.cases(33, torch.float32)[-1] for each in WORKLOADS]
    if quick:
        return _LOSS.cases(8192, torch.bfloat16)[: 1 + backward]
    large = [
        case for each in WORKLOADS for dtype in (torch.bfloat16, torch.float32) for case in each.cases(8192, dtype)
    ]
    return [*large, *replace(_LOSS, name="clipped-loss-batch").cases(2048, torch.float32, rows=16)]


def tiny_calls(device: torch.device) -> TinyCalls:
    subject = ChainSubject(_LOSS, (4, 64), torch.float32)
    functions = {OURS: subject.fused, TORCH: clipped_loss, COMPILED: torch.compile(clipped_loss, dynamic=False)}
    first, *others = subject.make_inputs(USUAL_DATA, device)
    firsts = {"fuse": first, "fuse, recording a gradient": first.detach().requires_grad_()}
    return {
        title: {name: partial(function, each, *others) for name, function in functions.items()}
        for title, each in firsts.items()
    }
