"""`moe_route`, and its backward pass."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core import checks
from triton_ops.core.autograd import describe
from triton_ops.core.compat import require
from triton_ops.core.entry import call
from triton_ops.core.gpu import WARP, Gpu
from triton_ops.core.integers import ceil_div, ceil_pow2
from triton_ops.core.op import Named, Op, Output, one_of, only_if, per_row, rows, runtime, table
from triton_ops.core.plan import Plan, launch
from triton_ops.core.registration import register
from triton_ops.core.scalars import float32_bits
from triton_ops.core.tensors import TensorSpec, contiguous, one_for_each_row, rows_of
from triton_ops.ops.moe import reference
from triton_ops.ops.moe.configs import Tokens
from triton_ops.ops.moe.kernels.route import Experts, counts_kernel, route_kernel
from triton_ops.ops.moe.kernels.route_backward import route_backward_kernel
from triton_ops.ops.moe.space import ROUTERS
from triton_ops.ops.topk.configs import Tile
from triton_ops.tuning.tunable import Tunable

SCORES = tuple(reference.SCORES)
MAX_EXPERTS = 4096
_COUNTED_AT_ONCE = 1024


class Routing(NamedTuple):
    """What `moe_route` returns.

    Attributes:
        weights: float32, of shape (..., k).
        experts: int64, of shape (..., k), best first. Padding has -1.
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
    top_groups: int | None = None,
    group_top: int = 2,
    normalize: bool = True,
    scale: float = 1.0,
    return_scores: bool = False,
    return_counts: bool = False,
    mask: Tensor | None = None,
    experts: Tensor | None = None,
) -> Routing:
    """Chooses `k` experts for each token, and weighs them. It computes in float32, but ranks float64 logits in float64.

    Gradients flow from the weights and the scores to the logits. `bias` only chooses, and so has none, as in torch.

    Args:
        logits: Floats of shape (..., experts), with up to 4096 experts.
        k: How many experts a token gets. With no bias they are those of the highest logits. Ties go to the lowest.
        score: "softmax", "sigmoid" or "sqrt_softplus" of the logits, or "none" for the logits themselves.
        bias: Floats of shape (experts,), added to the scores for choosing but not for weighing.
        groups: Divides the experts into so many equal runs.
        top_groups: How many of the best groups a token may choose from. It is required where `groups` is above 1.
        group_top: A group ranks by the sum of so many of its best biased scores.
        normalize: Divides a token's weights by their sum.
        scale: A Python number that multiplies the weights.
        return_scores: Also returns all scores, as a balancing loss needs.
        return_counts: Also returns how many tokens each expert was given.
        mask: Bools or integers that broadcast to the shape (...). A token that has False or 0 is padding: its experts
            are -1, its weights and scores are 0, and it has no gradient and no part in the counts.
        experts: Integers of shape (..., k), which replay an earlier choice. They are weighed in their own order, and
            may repeat. A negative one, or the number of experts itself, is padding. A larger one is an `IndexError` on
            the CPU. On a GPU it gets a weight of NaN, and stays past the end.
    """
    scale = checks.as_number("moe_route", "scale", scale)
    checks.check_finite_in_float32("moe_route", "scale", scale)
    operands = (logits, bias, scale * 1.0, mask, experts)  # torch's dispatcher takes no int above 64 bits
    eligible = groups if top_groups is None else top_groups
    options = (k, score, groups, eligible, group_top, normalize, return_scores, return_counts)
    if top_groups is None and experts is None and checks.as_int("moe_route", "groups", groups) > 1:
        describe(MoeRoute, *MoeRoute.checked(operands, options)).outputs()  # any fault in `groups` itself comes first
        raise ValueError(f"moe_route: groups = {groups} needs top_groups, the groups that a token may choose from")
    weights, chosen, scores, counts = call(MoeRoute, operands, options)
    return Routing(weights, chosen, scores if return_scores else None, counts if return_counts else None)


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
    mask: TensorSpec | None = per_row(default=None)
    experts: TensorSpec | None = rows(default=None)

    name = "moe_route"
    schema = (
        "(Tensor logits, Tensor? bias, Scalar scale, SymInt k, str score, SymInt groups, SymInt top_groups,"
        " SymInt group_top, bool normalize, bool return_scores, bool return_counts, Tensor? mask=None,"
        " Tensor? experts=None) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    space, result_names = ROUTERS, ("weights", "chosen", "scores", "counts")

    def outputs(self) -> list[Output]:
        checks.check_has_rows(self.name, "logits", self.logits, checks.FLOAT_DTYPES)
        *tokens, experts = self.logits.shape
        self._check_sizes(experts)
        if self.bias:
            checks.check_dtype(self.name, "bias", self.bias.dtype, checks.FLOAT_DTYPES)
            if len(self.bias.shape) != 1 or not checks.can_be_equal(self.bias.shape[0], experts):
                raise RuntimeError(f"{self.name}: bias has shape {list(self.bias.shape)}, but must have [{experts}]")
        if self.mask:
            checks.check_dtype(self.name, "mask", self.mask.dtype, (torch.bool, *checks.INTEGER_DTYPES))
            checks.check_for_each_row(self.name, "mask", self.mask, "logits", tokens)
        if self.experts:
            checks.check_leading(self.name, "experts", self.experts, "logits", self.logits, trailing=1)
            if not checks.can_be_equal(self.experts.shape[-1], self.k):
                raise RuntimeError(f"{self.name}: experts has shape {list(self.experts.shape)}, but k is {self.k}")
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

    def summed_results(self) -> Sequence[str]:
        return ("counts",) if self.return_counts else ()

    def check_values(self, *operands: Any) -> None:
        given, n = self.by_name(operands), self.logits.shape[-1]
        if given.experts is not None:
            experts = reference.masked(given.experts, given.mask)
            checks.check_index_range(self.name, "experts", experts, n + 1, f"there are {n} experts")

    def reference(self, logits: Tensor, *others: Any) -> Sequence[Tensor | None]:
        return self.results_from(reference.scores_of(logits, self.score), logits, *others)

    def results_from(self, scores: Tensor, *operands: Any) -> Sequence[Tensor | None]:
        (logits, bias, scale, mask, experts), n = operands, scores.shape[-1]
        if experts is None:
            sizes = (self.k, self.groups, self.top_groups, self.group_top)
            experts = reference.choose(logits, scores, bias, self.score, *sizes)
        experts = experts.long().contiguous()
        experts = reference.masked(experts.clamp(-1, n + 1).masked_fill(experts == n, -1), mask, -1)
        counts = (experts.flatten() + 1).bincount(minlength=n + 1)[1 : n + 1].clone() if self.return_counts else None
        weights = reference.weigh(scores := scores.float(), experts, scale, self.normalize)
        return weights, experts, reference.masked(scores, mask) if self.return_scores else None, counts

    def takes_config(self) -> bool:
        """Configs are timed on choosing, which a replay skips."""
        return not self.experts

    def problem(self, gpu: Gpu) -> Tokens:
        experts = Experts(self.groups, self.logits.shape[-1] // self.groups)
        return Tokens(self.logits.dtype, rows_of(self.logits), experts, self.k, gpu.multiprocessors)

    def plan(self, problem: Tokens, config: Tile | None) -> Plan:
        config, src, biases = config or problem.choose_config(), problem.src, self.bias and rows_of(self.bias)
        scores = contiguous(self.logits.shape, torch.float32)
        all_scores = rows_of(scores, like=self.logits) if self.return_scores else None
        common = {
            "logits_ptr": self.buffer("logits", src),
            "bias_ptr": self.buffer("bias", biases),
            "scale": self.number("scale", float32_bits),
            "replayed_ptr": self.buffer("experts"),
            "masks": self.mask and one_for_each_row(self.mask, self.logits),
            "replayed": self.experts and rows_of(self.experts, like=self.logits, wide=False),
            **self.pointers("mask", "weights", "counts"),
            "experts_ptr": self.buffer("chosen"),
            "scores_ptr": self.buffer("scores", all_scores),
            **{"src": src, "biases": biases, "dst": rows_of(self.result, like=self.logits, wide=False)},
            **{"all_scores": all_scores, "top_groups": self.top_groups, "EXPERTS": problem.experts},
            **constants(self.score, self.normalize, config, self.k),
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

    def saved(self) -> Sequence[str | None]:
        if type(self.k) is int and self.k == 1 and self.normalize and self.logits.requires_grad:
            warnings.warn(
                "moe_route: with k=1 and normalize=True every weight is `scale`, so the weights give the logits no "
                "gradient. Pass normalize=False to train the router through them",
                stacklevel=1,  # so that it is shown once, wherever the calls are
            )
        return "logits", "chosen", "mask", "scale"

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor]:
        of_results = grads.weights, only_if(self.return_scores, grads.scores)
        options = (self.score, self.normalize, bool(self.experts))
        return call(RouteBackward, (*of_results, saved.logits, saved.chosen, saved.scale, saved.mask), options)


@register
class RouteBackward(Op):
    weights_grad: TensorSpec | None = rows()
    scores_grad: TensorSpec | None = rows()
    logits: TensorSpec = rows()
    experts: TensorSpec = rows()
    scale: Any = runtime()
    score: str
    normalize: bool
    mask: TensorSpec | None = per_row(default=None)
    may_repeat: bool = False  # whether a token may have an expert twice

    name = "route_backward"
    differentiable = ("weights_grad", "scores_grad", "logits")  # so that a second derivative is refused, and not zero
    schema = (
        "(Tensor? weights_grad, Tensor? scores_grad, Tensor logits, Tensor experts, Scalar scale, str score,"
        " bool normalize, Tensor? mask=None, bool may_repeat=False) -> Tensor"
    )

    def outputs(self) -> list[TensorSpec]:
        return [contiguous(self.logits.shape, self.logits.dtype)]

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        return (reference.route_backward(*operands, score=self.score, normalize=self.normalize),)  # type: ignore[misc]

    def problem(self, gpu: Gpu) -> Tokens:
        experts, k = Experts(1, self.logits.shape[-1]), self.experts.shape[-1]
        return Tokens(self.logits.dtype, rows_of(self.logits), experts, k, gpu.multiprocessors)

    def plan(self, problem: Tokens, _: None) -> Plan:
        # With no rounds to repeat, more threads cost little, and unaligned rows need them to read whole cache lines.
        src, like = problem.src, self.logits
        config, dst = problem.choose_config(16 if src.is_aligned else 8), rows_of(self.outputs()[0], like=like)
        scores_grads = self.scores_grad and rows_of(self.scores_grad, like=like)
        common = {
            **self.pointers("weights_grad", "experts", "mask"),
            "scores_grad_ptr": self.buffer("scores_grad", scores_grads),
            "logits_ptr": self.buffer("logits", src),
            "scale": self.number("scale", float32_bits),
            "result_ptr": self.buffer("result", dst),
            **{"masks": self.mask and one_for_each_row(self.mask, like), "MAY_REPEAT": self.may_repeat},
            "weights_grads": self.weights_grad and rows_of(self.weights_grad, like=like, wide=False),
            **{"scores_grads": scores_grads, "src": src, "chosen": rows_of(self.experts, like=like, wide=False)},
            **constants(self.score, self.normalize, config, problem.k),
        }
        programs, block = ceil_div(src.total, config.rows), problem.experts.padded_count
        return Plan(config, (launch(route_backward_kernel, programs, config.warps, common, dst=dst, BLOCK=block),), 0)


def constants(score: str, normalize: bool, config: Tile, k: int) -> dict[str, Any]:
    shape = {"ROWS": config.rows, "SPAN": config.span, "POSITIONS": ceil_pow2(k)}
    return {"SCORE": score, "NORMALIZE": normalize, **shape}
