"""The wall time of calls so small that the host decides it, beside the torch lines that they replace. Needs a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import triton_ops
from triton_ops.tuning.timing import wall_microseconds

Op = Callable[[Tensor], Tensor]


def torch_route(logits: Tensor) -> Tensor:
    weights = logits.softmax(-1).topk(8).values
    return weights / weights.sum(-1, keepdim=True)


def torch_swiglu(x: Tensor) -> Tensor:
    return x * torch.nn.functional.silu(x)


class InPython(torch.autograd.Function):
    """torch's own `mul`, behind the least that any op written in Python needs."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return torch.mul(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        return grad * b, grad * a


OPS: dict[str, tuple[Op, Op]] = {
    "topk": (lambda x: triton_ops.topk(x, 8).values, lambda x: torch.topk(x, 8).values),
    "mul": (lambda x: triton_ops.mul(x, x), lambda x: torch.mul(x, x)),
    "moe_route": (lambda x: triton_ops.moe_route(x, 8).weights, torch_route),
    "fuse": (triton_ops.fuse(torch_swiglu), torch_swiglu),
}


def with_backward(op: Op, x: Tensor, grad: Tensor) -> None:
    torch.autograd.grad(op(x), x, grad)


def report(name: str, way: str, calls: list[Callable[[], object]]) -> None:
    for call in calls:
        call()
    ours, theirs = wall_microseconds(calls, rounds=15, repeats=200)
    print(f"| `{name}` | {way} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


def main() -> None:
    x = torch.randn(8, 256, device="cuda")
    leaf = x.clone().requires_grad_()
    print("| Op | Call | triton-ops, µs | torch, µs | Ratio |\n|---|---|--:|--:|--:|")
    for name, pair in OPS.items():
        grad = torch.randn_like(pair[1](x))
        report(name, "No gradient", [partial(op, x) for op in pair])
        report(name, "Recording a gradient", [partial(op, leaf) for op in pair])
        report(name, "With the backward pass", [partial(with_backward, op, leaf, grad) for op in pair])
        with torch.autograd.set_multithreading_enabled(False):
            report(name, "The same, on one thread", [partial(with_backward, op, leaf, grad) for op in pair])
        with torch.device("cuda"):
            report(name, "Under a default device", [partial(op, x) for op in pair])
    pair = lambda x: InPython.apply(x, x), OPS["mul"][1]
    report("InPython", "With the backward pass", [partial(with_backward, op, leaf, x) for op in pair])


if __name__ == "__main__":
    main()
