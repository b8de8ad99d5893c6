"""`moe_route`, and its gradient."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core.checks import FLOAT_DTYPES, as_number, can_be_equal, check_dtype, check_has_rows
from triton_ops.core.compat import require
from triton_ops.core.device import WARP, Gpu
from triton_ops.core.entry import call
from triton_ops.core.integers import ceil_div, ceil_pow2
from triton_ops.core.op import Op, Operands, Options, Output, Saved, float32_bits, one_of, rows, runtime, table
from triton_ops.core.plan import Buffer, Number, Plan, launch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, buffer_of, contiguous, rows_of
from triton_ops.kernels.moe_route.backward import route_backward_kernel
from triton_ops.kernels.moe_route.forward import Experts, counts_kernel, route_kernel
from triton_ops.ops.moe_route import reference
from triton_ops.ops.moe_route.space import ROUTERS, Tokens
from triton_ops.ops.topk.configs import Tile
from triton_ops.tuning import data, verify
from triton_ops.tuning.notation import BIAS, K, Word, switch
from triton_ops.tuning.tunable import Tunable

SCORES = ("softmax", "sigmoid")
MAX_EXPERTS = 1024
_COUNTED_AT_ONCE = 1024
_FLOAT32_MAX = torch.finfo(torch.float32).max


class Routing(NamedTuple):
    """What `moe_route` returns.

    Attributes:
        weights: float32, of shape (..., k).
        experts: int64, of shape (..., k), best first.
        scores: float32, of shape (..., experts), without the bias. None unless they are asked for.
        counts: int64, of shape (experts,): the tokens that each expert was given. None unless they are asked for.
    """

    weights: Tensor
    experts: Tensor
    scores: Tensor | None
    counts: Tensor | None


def moe_route(
    logits: Tensor,
    k: int,
    *,
    score: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_top: int = 2,
    normalize: bool = True,
    scale: float = 1.0,
    return_scores: bool = False,
    return_counts: bool = False,
) -> Routing:
    """Chooses `k` experts for each token, and weighs them. All arithmetic is in float32.

    Gradients flow from the weights and the scores to the logits, and never to `bias`.

    Args:
        logits: Floats of shape (..., experts), with up to 1024 experts.
        k: How many experts a token gets. With no bias they are those of the highest logits. Ties go to the lowest.
        score: "softmax" or "sigmoid" of the logits.
        bias: Floats of shape (experts,), added to the scores for choosing but not for weighing.
        groups: Divides the experts into so many equal runs.
        top_groups: How many of the best groups a token may choose from. Set it whenever you set `groups`.
        group_top: A group ranks by the sum of so many of its best biased scores.
        normalize: Divides a token's weights by their sum.
        scale: A Python number that multiplies the weights.
        return_scores: Also returns all scores, as a balancing loss needs.
        return_counts: Also returns how many tokens each expert was given.
    """
    if not abs(scale := as_number("moe_route", "scale", scale)) <= _FLOAT32_MAX:
        raise ValueError(f"moe_route: scale must be finite in float32, not {scale}")
    options = (k, score, groups, top_groups, group_top, normalize, return_scores, return_counts)
    weights, experts, scores, counts = call(MoeRoute, (logits, bias, scale), options)
    return Routing(weights, experts, scores if return_scores else None, counts if return_counts else None)


@register
class MoeRoute(Tunable):
    logits: TensorSpec = rows()
    bias: TensorSpec | None = table()
    scale: Any = runtime()
    k: int
    score: str = one_of(*SCORES)
    groups: int = 1
    top_groups: int = 1
    group_top: int = 2
    normalize: bool = True
    return_scores: bool = False
    return_counts: bool = False

    name = "moe_route"
    schema = (
        "(Tensor logits, Tensor? bias, Scalar scale, SymInt k, str score, SymInt groups, SymInt top_groups,"
        " SymInt group_top, bool normalize, bool return_scores, bool return_counts) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    space, is_rounded = ROUTERS, True
    words = (
        *(K, Word("score", "softmax or sigmoid.", SCORES), BIAS),
        *(Word("groups", "the groups of experts.", 1), Word("top-groups", "the groups that a token may use.", 1)),
        Word("group-top", "the scores that rank a group: 2, or 1 in groups of one.", None),
        switch("unnormalized", "normalize=False.", "normalize"),
        *(switch("return-scores", "with all scores."), switch("return-counts", "with the experts' counts.")),
    )

    def outputs(self) -> list[Output]:
        check_has_rows(self.name, "logits", self.logits, FLOAT_DTYPES)
        *tokens, experts = self.logits.shape
        self._check_sizes(experts)
        if self.bias:
            check_dtype(self.name, "bias", self.bias.dtype, FLOAT_DTYPES)
            if len(self.bias.shape) != 1 or not can_be_equal(self.bias.shape[0], experts):
                raise RuntimeError(f"{self.name}: bias has shape {list(self.bias.shape)}, but must have [{experts}]")
        return [
            *(contiguous((*tokens, self.k), dtype) for dtype in (torch.float32, torch.int64)),
            contiguous(self.logits.shape, torch.float32) if self.return_scores else torch.float32,
            contiguous((experts,), torch.int64) if self.return_counts else torch.int64,
        ]

    def _check_sizes(self, experts: int) -> None:
        def within(name: str, value: int, most: int, reason: str) -> None:
            for holds in (value >= 1, value <= most):
                require(holds, lambda: f"{self.name}: {name} = {value} must be from 1 to {most}, {reason}")

        within("the last size of logits", experts, MAX_EXPERTS, "the limit on experts")
        within("groups", self.groups, experts, "the number of experts")
        divides = experts % self.groups == 0
        require(divides, lambda: f"{self.name}: groups = {self.groups} does not divide {experts} experts")
        within("top_groups", self.top_groups, self.groups, "the number of groups")
        if self.groups > 1:
            within("group_top", self.group_top, experts // self.groups, "the experts in a group")
        eligible = "the experts in the top groups" if self.groups > 1 else "the number of experts"
        within("k", self.k, self.top_groups * (experts // self.groups), eligible)

    def summed_results(self) -> Sequence[int]:
        return (3,) if self.return_counts else ()

    def reference(self, *operands: Any) -> Sequence[Tensor | None]:
        return self._results_from(reference.scores_of(operands[0], self.score), *operands)

    def _results_from(self, scores: Tensor, logits: Tensor, bias: Any, scale: float) -> Sequence[Tensor | None]:
        sizes = (self.k, self.groups, self.top_groups, self.group_top)
        weights, experts = reference.route_scores(logits, scores, bias, scale, *sizes, self.normalize)
        counts = experts.flatten().bincount(minlength=scores.shape[-1]) if self.return_counts else None
        return weights, experts, scores if self.return_scores else None, counts

    def problem(self, gpu: Gpu) -> Tokens:
        experts = Experts(self.groups, self.logits.shape[-1] // self.groups)
        return Tokens(self.logits.dtype, rows_of(self.logits), experts, self.k, gpu.multiprocessors)

    def plan(self, problem: Tokens, config: Tile | None) -> Plan:
        config, src, biases = config or problem.choose_config(), problem.src, self.bias and rows_of(self.bias)
        scores = contiguous(self.logits.shape, torch.float32)
        all_scores = rows_of(scores, like=self.logits) if self.return_scores else None
        common = {
            "logits_ptr": buffer_of(problem.dtype, 0, src),
            "bias_ptr": self.bias and buffer_of(self.bias.dtype, 1, biases),
            "scale": Number(2, float32_bits),
            "weights_ptr": Buffer(torch.float32, 3),
            "experts_ptr": Buffer(torch.int64, 4),
            "scores_ptr": all_scores and buffer_of(torch.float32, 5, all_scores),
            "counts_ptr": Buffer(torch.int64, 6) if self.return_counts else None,
            **{"src": src, "biases": biases, "dst": rows_of(self.result, like=self.logits, wide=False)},
            **{"all_scores": all_scores, "top_groups": self.top_groups, "EXPERTS": problem.experts},
            **_constants(self.score, self.normalize, config, self.k),
        }
        group_top = self.group_top if self.groups > 1 else 1
        steps = [launch(route_kernel, ceil_div(src.total, config.rows), config.warps, common, group_top=group_top)]
        if self.return_counts:
            total, experts = src.total * self.k, problem.experts.count
            common |= {"BUCKETS": max(ceil_pow2(experts), 2 * WARP), "BLOCK": _COUNTED_AT_ONCE}
            steps.append(
                launch(counts_kernel, ceil_div(total, _COUNTED_AT_ONCE), 8, common, total=total, experts=experts)
            )
        return Plan(config, tuple(steps), 0)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        if type(self.k) is int and self.k == 1 and self.normalize and operands[0].requires_grad:
            warnings.warn(
                "moe_route: with k=1 and normalize=True every weight is `scale`, so the weights give the logits no "
                "gradient. Pass normalize=False to train the router through them",
                stacklevel=1,  # so that it is shown once, wherever the calls are
            )
        return (operands[0], results[1]), operands[2:]

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor]:
        scores_grad = grads[2] if self.return_scores else None
        return call(RouteBackward, (grads[0], scores_grad, *saved), (self.score, self.normalize))

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "MoeRoute":
        bias = contiguous(first.shape[-1:], torch.float32) if fields.pop("bias") else None
        if fields["group_top"] is None:
            fields["group_top"] = _usual_group_top(first, fields["groups"])
        return cls(first, bias, **fields)

    def spelled(self, word: Word) -> str:
        if word.field == "top_groups" and self.groups > 1:
            return f" --top-groups {self.top_groups}"
        is_usual = self.groups == 1 or self.group_top == _usual_group_top(self.logits, self.groups)
        return "" if word.field == "group_top" and is_usual else super().spelled(word)

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [self.bias and data.make_input("randn", self.bias.shape, torch.float32, 0, first.device, 1) / 10, 1.0]

    def baseline(self, *inputs: Any) -> Sequence[Tensor | None]:
        logits, bias, _ = inputs
        scores = logits.softmax(-1, dtype=torch.float32) if self.score == "softmax" else logits.float().sigmoid()
        choice, counts = scores if bias is None else scores + bias, None
        if self.groups > 1:
            choice = choice.unflatten(-1, (self.groups, -1))
            ranks = choice.topk(self.group_top).values.sum(-1)
            kept = torch.zeros_like(ranks, dtype=torch.bool).scatter(-1, ranks.topk(self.top_groups).indices, True)
            choice = choice.masked_fill(~kept[..., None], -torch.inf).flatten(-2)
        weights, experts = choice.topk(self.k)
        if bias is not None or self.groups > 1:
            weights = scores.gather(-1, experts)
        if self.return_counts:
            chosen = experts.flatten()
            counts = chosen.new_zeros(logits.shape[-1]).scatter_add_(0, chosen, torch.ones_like(chosen))
        weights = weights / weights.sum(-1, keepdim=True) if self.normalize else weights
        return weights, experts, scores if self.return_scores else None, counts

    def expected(self, *inputs: Any) -> Sequence[Tensor | None]:
        """Our own scores decide, if they are right, because their last bit can settle a near tie."""
        scores = reference.scores_of(inputs[0], self.score)
        ours: Any = moe_route(
            inputs[0].detach(), 1, score=self.score, groups=self.groups, group_top=1, return_scores=True
        )[2]
        return self._results_from(
            ours + (scores - scores.detach()) if verify.is_close(ours, scores) else scores, *inputs
        )


def _usual_group_top(logits: TensorSpec, groups: int) -> int:
    return 1 if logits.shape[-1:] == (groups,) else 2


@register
class RouteBackward(Op):
    weights_grad: TensorSpec | None = rows()
    scores_grad: TensorSpec | None = rows()
    logits: TensorSpec = rows()
    experts: TensorSpec = rows()
    scale: Any = runtime()
    score: str
    normalize: bool

    name = "route_backward"
    schema = (
        "(Tensor? weights_grad, Tensor? scores_grad, Tensor logits, Tensor experts, Scalar scale, str score,"
        " bool normalize) -> Tensor"
    )

    def outputs(self) -> list[TensorSpec]:
        return [contiguous(self.logits.shape, self.logits.dtype)]

    @classmethod
    def differentiable(cls, operands: Operands, options: Options) -> Sequence[int]:
        return 0, 1, 2  # so that a second derivative is refused, and not silently zero

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        weights_grad, scores_grad, logits, experts, scale = operands
        return (
            reference.route_backward(weights_grad, scores_grad, logits, experts, scale, self.score, self.normalize),
        )

    def problem(self, gpu: Gpu) -> Tokens:
        return MoeRoute(self.logits, None, self.experts.shape[-1]).problem(gpu)

    def plan(self, problem: Tokens, _: None) -> Plan:
        # With no rounds to repeat, more threads cost little, and unaligned rows need them to read whole cache lines.
        src, like = problem.src, self.logits
        config, dst = problem.choose_config(16 if src.is_aligned else 8), rows_of(self.outputs()[0], like=like)
        scores_grads = self.scores_grad and rows_of(self.scores_grad, like=like)
        common = {
            "weights_grad_ptr": self.weights_grad and Buffer(torch.float32, 0),
            "scores_grad_ptr": scores_grads and buffer_of(torch.float32, 1, scores_grads),
            "logits_ptr": buffer_of(problem.dtype, 2, src),
            "experts_ptr": Buffer(torch.int64, 3),
            "scale": Number(4, float32_bits),
            "result_ptr": buffer_of(problem.dtype, 5, dst),
            "weights_grads": self.weights_grad and rows_of(self.weights_grad, like=like, wide=False),
            **{"scores_grads": scores_grads, "src": src, "chosen": rows_of(self.experts, like=like, wide=False)},
            **_constants(self.score, self.normalize, config, problem.k),
        }
        programs, block = ceil_div(src.total, config.rows), problem.experts.slots
        return Plan(config, (launch(route_backward_kernel, programs, config.warps, common, dst=dst, BLOCK=block),), 0)


def _constants(score: str, normalize: bool, config: Tile, k: int) -> dict[str, Any]:
    shape = {"ROWS": config.rows, "SPAN": config.span, "PLACES": ceil_pow2(k)}
    return {"SOFTMAX": score == "softmax", "NORMALIZE": normalize, **shape}
