"""The benchmark's functions for `fuse`, each beside itself undecorated and under `torch.compile`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from triton_ops import fuse
from triton_ops.configs.notation import dtype_name
from triton_ops.perf import data, verify
from triton_ops.perf.case import COMPILED, OURS, TORCH, Case, lazily_compiled, with_gradients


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

    def tensors(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        noise = [data.make_input("randn", shape, dtype, -1, device, seed) for seed in range(self.floats + self.masks)]
        return [*noise[: self.floats], *(each > 0 for each in noise[self.floats :])]

    def case(self, n: int, dtype: torch.dtype, backward: bool) -> Case:
        def make_inputs(device: torch.device) -> Sequence[Tensor]:
            grad = [data.make_input("randn", (n, n), dtype, -1, device, seed=9)] if backward else []
            return *self.tensors((n, n), dtype, device), *grad

        def as_call(function: Callable[..., Tensor]) -> Callable[..., Sequence[Tensor]]:
            def forward(*tensors: Tensor) -> Sequence[Tensor]:
                return (function(*tensors, *self.numbers),)

            return partial(with_gradients, forward, self.floats) if backward else forward

        def is_right(results: Sequence[Tensor], *inputs: Tensor) -> bool:
            pairs = zip(results, as_call(self.function)(*inputs), strict=True)
            return all((verify.is_close if self.is_rounded else torch.equal)(*pair) for pair in pairs)

        passes = "forward and backward" if backward else "forward"
        return Case(
            op="fuse",
            name=self.name,
            parameters={"formula": self.formula, "n": n, "dtype": dtype_name(dtype), "backward": backward},
            summary=f"{self.formula}, {n}x{n} {dtype_name(dtype)}, {passes}",
            make_inputs=make_inputs,
            calls={
                OURS: as_call(fuse(self.function)),
                TORCH: as_call(self.function),
                COMPILED: as_call(lazily_compiled(self.function)),
            },
            is_exact=is_right,
        )


_LOSS = Workload("clipped-loss", "PPO's clipped loss", clipped_loss, floats=3, masks=1, numbers=(0.2,))
WORKLOADS = (
    Workload("select-chain", "where(a > b, a * b, a - b)", product_or_difference, is_rounded=False),
    _LOSS,
    Workload("swiglu", "x * silu(y)", swiglu),
)


def cases(quick: bool, timed: bool) -> list[Case]:
    if not timed:
        return [each.case(33, torch.float32, backward=True) for each in WORKLOADS]
    if quick:
        return [_LOSS.case(8192, torch.bfloat16, backward=False)]
    dtypes = (torch.bfloat16, torch.float32)
    return [each.case(8192, dtype, backward) for each in WORKLOADS for dtype in dtypes for backward in (False, True)]


def tiny_calls(device: torch.device) -> dict[str, Callable[[], object]]:
    """Calls so small that only the host's work counts."""
    arguments = (*_LOSS.tensors((4, 64), torch.float32, device), *_LOSS.numbers)
    functions: dict[str, Callable[..., Tensor]] = {
        OURS: fuse(clipped_loss),
        TORCH: clipped_loss,
        COMPILED: torch.compile(clipped_loss, dynamic=False),
    }
    return {name: partial(function, *arguments) for name, function in functions.items()}
