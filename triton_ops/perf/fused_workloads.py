"""The training ops' workloads of the benchmark, each beside the torch lines that it replaces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, bfloat16, float32

import triton_ops
from triton_ops import reference
from triton_ops.configs.notation import dtype_name
from triton_ops.perf import data, verify
from triton_ops.perf.case import COMPILED, OURS, TORCH, Case, lazily_compiled, with_gradients

Results = Sequence[Tensor]  # the first is the one that has a gradient
_DEEPSEEK: dict[str, Any] = {"groups": 8, "top_groups": 4, "scale": 2.5}


@dataclass(frozen=True)
class Workload:
    """The functions take k, the input, and then what `more_inputs` makes of these two."""

    name: str
    formula: str
    shape: tuple[int, ...]
    k: int
    dtype: torch.dtype
    fused: Callable[..., Results]
    eager: Callable[..., Results]
    expected: Callable[..., Results]  # as `eager`, but with ties settled; it is given a few rows at a time
    more_inputs: Callable[[int, Tensor], Sequence[Tensor]] = lambda k, x: ()
    has_backward: bool = True
    is_rounded: bool = True

    def ours(self, *inputs: Tensor) -> Results:
        return self.fused(self.k, *inputs)

    def meta_inputs(self) -> Sequence[Tensor]:
        x = torch.empty(self.shape, dtype=self.dtype, device="meta")
        return x, *self.more_inputs(self.k, x)

    def case(self, backward: bool) -> Case:
        def make_inputs(device: torch.device) -> Sequence[Tensor]:
            x = data.make_input("randn", self.shape, self.dtype, -1, device)
            inputs = x, *self.more_inputs(self.k, x)
            if not backward:
                return inputs
            first = self.ours(*inputs)[0]
            return *inputs, data.make_input("randn", first.shape, first.dtype, -1, device, seed=2)

        def as_call(function: Callable[..., Results]) -> Callable[..., Results]:
            return partial(with_gradients, partial(function, self.k), 1) if backward else partial(function, self.k)

        def is_right(results: Results, *inputs: Tensor) -> bool:
            agree = verify.is_close if self.is_rounded else verify.has_same_bits
            expected = as_call(self.expected)
            whole = expected(*inputs) if self.shape[-1] <= 1024 else verify.in_parts(expected, inputs)
            return all(agree(*pair) for pair in zip(results, whole, strict=True))

        dtype, passes = dtype_name(self.dtype), "forward and backward" if backward else "forward"
        return Case(
            op="fused",
            name=self.name,
            parameters={
                "formula": self.formula,
                "shape": list(self.shape),
                "dtype": dtype,
                "k": self.k,
                "backward": backward,
            },
            summary=f"{self.formula}, {'x'.join(map(str, self.shape))} {dtype} k={self.k}, {passes}",
            make_inputs=make_inputs,
            calls={
                OURS: as_call(self.fused),
                TORCH: as_call(self.eager),
                COMPILED: as_call(lazily_compiled(self.eager)),
            },
            is_exact=is_right,
        )


def _grouped_router(k: int, logits: Tensor, bias: Tensor) -> Results:
    scores = logits.float().sigmoid()
    choice = (scores + bias).unflatten(-1, (_DEEPSEEK["groups"], -1))
    ranks = choice.topk(2).values.sum(-1)
    kept = torch.zeros_like(ranks, dtype=torch.bool).scatter(-1, ranks.topk(_DEEPSEEK["top_groups"]).indices, True)
    experts = choice.masked_fill(~kept[..., None], -torch.inf).flatten(-2).topk(k).indices
    weights = scores.gather(-1, experts)
    return weights / weights.sum(-1, keepdim=True) * _DEEPSEEK["scale"], experts


def _softmax_router(k: int, logits: Tensor) -> Results:
    weights, experts = logits.softmax(-1, dtype=float32).topk(k)
    return weights / weights.sum(-1, keepdim=True), experts


def _expected_routing(
    k: int,
    logits: Tensor,
    bias: Tensor | None = None,
    *,
    score: str,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1,
) -> Results:
    scores = reference.scores_of(logits, score)
    settled = verify.settled_scores(logits.detach(), score, groups) + (scores - scores.detach())
    return reference.route_scores(settled, bias, scale, k, groups, top_groups, group_top=2, normalize=True)


def _gathered(k: int, logits: Tensor, indices: Tensor) -> Results:
    return (logits.float().log_softmax(-1).gather(-1, indices),)


def _expected_teacher(k: int, logits: Tensor) -> Results:
    _, indices = reference.topk(logits.detach(), k, -1, largest=True, sorted=True)
    return *_gathered(k, logits, indices), indices


def _masked(k: int, x: Tensor) -> Results:
    values, indices = x.topk(k, sorted=False)
    return (torch.zeros_like(x).scatter_(-1, indices, values),)


def _by_magnitude(k: int, x: Tensor) -> Results:
    indices = x.abs().topk(k, sorted=False).indices
    return x.gather(-1, indices), indices


def _within_lengths(k: int, x: Tensor, lengths: Tensor) -> Results:
    outside = torch.arange(x.shape[-1], device=x.device) >= lengths[:, None]
    values, indices = x.masked_fill(outside, -torch.inf).topk(k, sorted=False)
    return values, indices.masked_fill(indices >= lengths[:, None], -1)


WORKLOADS = (
    Workload(
        "route-dsv3",
        "moe_route: sigmoid, bias, 4 of 8 groups",
        (16384, 256),
        8,
        float32,
        lambda k, x, bias: triton_ops.moe_route(x, k, score="sigmoid", bias=bias, **_DEEPSEEK)[:2],
        _grouped_router,
        partial(_expected_routing, score="sigmoid", **_DEEPSEEK),
        lambda k, x: [data.router_bias(x.shape[-1], x.device)],
    ),
    Workload(
        "route-qwen3",
        "moe_route: softmax",
        (16384, 128),
        8,
        bfloat16,
        lambda k, x: triton_ops.moe_route(x, k)[:2],
        _softmax_router,
        partial(_expected_routing, score="softmax"),
    ),
    Workload(
        "teacher",
        "topk_log_softmax",
        (4096, 151936),
        64,
        bfloat16,
        lambda k, x: triton_ops.topk_log_softmax(x, k),
        lambda k, x: x.float().log_softmax(-1).topk(k),
        _expected_teacher,
    ),
    Workload(
        "student",
        "gather_log_softmax",
        (4096, 151936),
        64,
        bfloat16,
        lambda k, x, indices: (triton_ops.gather_log_softmax(x, indices),),
        _gathered,
        _gathered,
        lambda k, x: [data.random_indices((len(x), k), x.shape[-1], x.device)],
    ),
    Workload(
        "sae-mask",
        "topk_mask",
        (4096, 32768),
        32,
        float32,
        lambda k, x: (triton_ops.topk_mask(x, k),),
        _masked,
        lambda k, x: (reference.keep(x, reference.topk(x.detach(), k, -1, True, False)[1], None, -1, "value"),),
        is_rounded=False,
    ),
    Workload(
        "accuracy",
        "in_top_k",
        (4096, 50257),
        5,
        bfloat16,
        lambda k, x, targets: (triton_ops.in_top_k(x, targets, k),),
        lambda k, x, targets: ((x.topk(k).indices == targets[:, None]).any(-1),),
        lambda k, x, targets: (reference.in_top_k(x, targets, k, "index", finite_only=False),),
        lambda k, x: [data.borderline_targets(x, k)],
        has_backward=False,
    ),
    Workload(
        "sparsify-abs",
        "topk: by abs, unsorted",
        (1, 16777216),
        16384,
        float32,
        lambda k, x: triton_ops.topk(x, k, sorted=False, by="abs"),
        _by_magnitude,
        lambda k, x: reference.topk(x, k, -1, True, False, "abs"),
        has_backward=False,
        is_rounded=False,
    ),
    Workload(
        "indexer-causal",
        "topk: causal lengths, unsorted",
        (4096, 16384),
        512,
        bfloat16,
        lambda k, x, lengths: triton_ops.topk(x, k, sorted=False, lengths=lengths),
        _within_lengths,
        lambda k, x, lengths: reference.topk(x, k, -1, True, False, "value", lengths),
        lambda k, x: [data.causal_lengths(x.shape[:-1], x.shape[-1], x.device)],
        has_backward=False,
        is_rounded=False,
    ),
)


def cases(quick: bool, timed: bool) -> list[Case]:
    if not timed:  # small enough for the interpreter
        small = [replace(each, shape=(3, min(each.shape[-1], 200)), k=4) for each in WORKLOADS]
        return [each.case(each.has_backward) for each in small]
    if quick:
        return [each.case(backward=False) for each in WORKLOADS if each.name in ("route-qwen3", "sae-mask")]
    return [
        each.case(backward) for each in WORKLOADS for backward in (False, True) if each.has_backward or not backward
    ]


def tiny_calls(device: torch.device) -> dict[str, Callable[[], object]]:
    """Calls so small that only the host's work counts."""
    logits = torch.randn(4, 64, device=device)
    return {OURS: lambda: triton_ops.moe_route(logits, 4), TORCH: lambda: _softmax_router(4, logits)}
