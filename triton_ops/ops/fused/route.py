"""`moe_route` and its gradient: their checks and their plans."""

from dataclasses import dataclass
from typing import Any

import torch

from triton_ops import reference
from triton_ops.configs.notation import TensorSpec, call_line, contiguous
from triton_ops.kernels.fused.route import Experts, counts_kernel, route_kernel
from triton_ops.kernels.fused.route_backward import route_backward_kernel
from triton_ops.ops.checks import FLOAT_DTYPES, check_dtype
from triton_ops.ops.fused.call import FusedCall, float32_bits
from triton_ops.ops.fused.checks import check_has_rows
from triton_ops.ops.sizes import can_be_equal
from triton_ops.ops.tensors import buffer_of, rows_of
from triton_ops.ops.topk.configs import Tile
from triton_ops.runtime.device import WARP
from triton_ops.runtime.integers import ceil_div, ceil_pow2, clamp
from triton_ops.runtime.plan import Buffer, Number, Plan, launch
from triton_ops.runtime.rows import Rows

SCORES = ("softmax", "sigmoid")
MAX_EXPERTS = 1024
_COUNTED_AT_ONCE = 1024


@dataclass(frozen=True)
class Tokens:
    """What a router's tile must suit."""

    dtype: torch.dtype
    src: Rows
    experts: Experts
    k: int
    multiprocessors: int

    @property
    def is_latency_bound(self) -> bool:
        return self.src.total <= 8 * self.multiprocessors

    def tile(self, threads: int, warps: int) -> Tile:
        return Tile.sharing(self.experts.slots_per_group, self.src, threads, warps)

    def choose_config(self, per_thread: int = 32) -> Tile:
        slots = self.experts.slots
        threads = clamp(slots // (4 if self.is_latency_bound else per_thread), 1, WARP)
        return self.tile(threads, 1 if self.is_latency_bound else clamp(32 // slots, 1, 4))


def usual_group_top(logits: TensorSpec, groups: int) -> int:
    """What a call's line of text means when it leaves `--group-top` out."""
    return 1 if logits.shape[-1:] == (groups,) else 2


@dataclass(frozen=True)
class RouteCall(FusedCall):
    """The scores and the counts are empty unless they are asked for."""

    logits: TensorSpec
    bias: TensorSpec | None
    k: int
    score: str = "softmax"
    groups: int = 1
    top_groups: int = 1
    group_top: int = 2
    normalize: bool = True
    return_scores: bool = False
    return_counts: bool = False
    op = "moe_route"
    tensors, numbers = 2, 1

    def __str__(self) -> str:
        options = {
            f"--score {self.score}": self.score != "softmax",
            "--bias": self.bias is not None,
            f"--groups {self.groups} --top-groups {self.top_groups}": self.groups > 1,
            f"--group-top {self.group_top}": self.groups > 1
            and self.group_top != usual_group_top(self.logits, self.groups),
            "--unnormalized": not self.normalize,
            "--return-scores": self.return_scores,
            "--return-counts": self.return_counts,
        }
        return call_line(self.op, self.logits, self.k, options)

    def results(self) -> list[TensorSpec]:
        check_has_rows(self.op, "logits", self.logits, FLOAT_DTYPES)
        *tokens, experts = self.logits.shape
        self._check_sizes(experts)
        if self.bias:
            check_dtype(self.op, "bias", self.bias.dtype, FLOAT_DTYPES)
            if len(self.bias.shape) != 1 or not can_be_equal(self.bias.shape[0], experts):
                raise RuntimeError(f"{self.op}: bias has shape {list(self.bias.shape)}, but must have [{experts}]")
        return [
            contiguous((*tokens, self.k), torch.float32),
            contiguous((*tokens, self.k), torch.int64),
            contiguous(self.logits.shape if self.return_scores else (0,), torch.float32),
            contiguous((experts if self.return_counts else 0,), torch.int64),
        ]

    def _check_sizes(self, experts: int) -> None:
        def require(name: str, value: int, most: int, reason: str) -> None:
            for holds in (value >= 1, value <= most):
                torch._check(holds, lambda: f"{self.op}: {name} = {value} must be from 1 to {most}, {reason}")

        require("the last size of logits", experts, MAX_EXPERTS, "the limit on experts")
        require("groups", self.groups, experts, "the number of experts")
        torch._check(
            experts % self.groups == 0, lambda: f"{self.op}: groups = {self.groups} does not divide {experts} experts"
        )
        require("top_groups", self.top_groups, self.groups, "the number of groups")
        if self.groups > 1:
            require("group_top", self.group_top, experts // self.groups, "the experts in a group")
        eligible = "the experts in the top groups" if self.groups > 1 else "the number of experts"
        require("k", self.k, self.top_groups * (experts // self.groups), eligible)

    def reference(self, *operands: Any) -> tuple[torch.Tensor, ...]:
        logits, bias, scale = operands
        return self.results_from(logits, reference.scores_of(logits, self.score), bias, scale)

    def results_from(
        self, logits: torch.Tensor, scores: torch.Tensor, bias: torch.Tensor | None, scale: float
    ) -> tuple[torch.Tensor, ...]:
        """The reference's, for these scores."""
        sizes = (self.k, self.groups, self.top_groups, self.group_top)
        weights, experts = reference.route_scores(logits, scores, bias, scale, *sizes, self.normalize)
        counts = experts.flatten().bincount(minlength=scores.shape[-1]) if self.return_counts else experts.new_empty(0)
        return weights, experts, scores if self.return_scores else scores.new_empty(0), counts

    def core(self, multiprocessors: int) -> Tokens:
        experts = Experts(self.groups, self.logits.shape[-1] // self.groups)
        return Tokens(self.logits.dtype, rows_of(self.logits), experts, self.k, multiprocessors)

    def plan(self, core: Tokens, config: Tile | None) -> Plan:
        config, (weights, _, scores, _) = config or core.choose_config(), self.results()
        biases = rows_of(self.bias) if self.bias else None
        all_scores = rows_of(scores, like=self.logits) if self.return_scores else None
        experts, counts = Buffer(torch.int64, 4), Buffer(torch.int64, 6) if self.return_counts else None
        steps = [
            launch(
                route_kernel,
                ceil_div(core.src.total, config.rows),
                config.warps,
                buffer_of(core.dtype, 0, core.src),
                self.bias and buffer_of(self.bias.dtype, 1, biases),
                *(Buffer(torch.float32, 3), experts, all_scores and buffer_of(torch.float32, 5, all_scores), counts),
                Number(2, float32_bits),
                *(core.src, biases, rows_of(weights, like=self.logits, wide=False)),
                *(all_scores, self.top_groups, self.group_top if self.groups > 1 else 1),
                EXPERTS=core.experts,
                **_constants(self.score, self.normalize, config, self.k),
            )
        ]
        if counts:
            winners, sizes = core.src.total * self.k, {"BINS": max(ceil_pow2(core.experts.count), 2 * WARP)}
            arguments = (experts, counts, winners, core.experts.count)
            programs = ceil_div(winners, _COUNTED_AT_ONCE)
            steps.append(launch(counts_kernel, programs, 8, *arguments, BLOCK=_COUNTED_AT_ONCE, **sizes))
        return Plan(config, tuple(steps), 0)


@dataclass(frozen=True)
class RouteBackwardCall(FusedCall):
    weights_grad: TensorSpec | None
    scores_grad: TensorSpec | None
    logits: TensorSpec
    experts: TensorSpec
    score: str
    normalize: bool
    op = "route_backward"
    tensors, numbers = 4, 1

    def results(self) -> list[TensorSpec]:
        return [contiguous(self.logits.shape, self.logits.dtype)]

    def reference(self, *operands: Any) -> tuple[torch.Tensor]:
        weights_grad, scores_grad, logits, experts, scale = operands
        result = reference.route_backward(weights_grad, scores_grad, logits, experts, scale, self.score, self.normalize)
        return (result,)

    def core(self, multiprocessors: int) -> Tokens:
        return RouteCall(self.logits, None, self.experts.shape[-1]).core(multiprocessors)

    def plan(self, core: Tokens, _: None) -> Plan:
        # With no rounds to repeat, more threads cost little, and unaligned rows need them to read whole cache lines.
        config, like = core.choose_config(per_thread=16 if core.src.is_aligned else 8), self.logits
        weights_grads = self.weights_grad and rows_of(self.weights_grad, like=like, wide=False)
        scores_grads = self.scores_grad and rows_of(self.scores_grad, like=like)
        chosen, dst = rows_of(self.experts, like=like, wide=False), rows_of(self.results()[0], like=like)
        step = launch(
            route_backward_kernel,
            ceil_div(core.src.total, config.rows),
            config.warps,
            weights_grads and Buffer(torch.float32, 0),
            scores_grads and buffer_of(torch.float32, 1, scores_grads),
            *(buffer_of(core.dtype, 2, core.src), Buffer(torch.int64, 3), buffer_of(core.dtype, 5, dst)),
            Number(4, float32_bits),
            *(weights_grads, scores_grads, core.src, chosen, dst),
            BLOCK=core.experts.slots,
            **_constants(self.score, self.normalize, config, core.k),
        )
        return Plan(config, (step,), 0)


def _constants(score: str, normalize: bool, config: Tile, k: int) -> dict[str, Any]:
    shape = {"ROWS": config.rows, "SPAN": config.span, "PLACES": ceil_pow2(k)}
    return {"SOFTMAX": score == "softmax", "NORMALIZE": normalize, **shape}
