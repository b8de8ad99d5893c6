"""`topk_mask`, and `keep`, which gives its derivatives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from triton_ops.core.checks import REAL_DTYPES, as_number, check_dim, check_dtype
from triton_ops.core.entry import call
from triton_ops.core.gpu import WARP, Gpu
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Named, Op, one_of, only_if, per_row, rows, runtime
from triton_ops.core.plan import COPY_BLOCK, COPY_WARPS, Launch, Number, Plan, Scratch, TensorRef, launch, with_pdl
from triton_ops.core.registration import register
from triton_ops.core.scalars import fill_encoder
from triton_ops.core.tensors import TensorSpec, contiguous, one_for_each_row, rows_of, without
from triton_ops.device.keys import Order
from triton_ops.ops.common.elementwise_steps import elementwise_step
from triton_ops.ops.common.streaming import Pass
from triton_ops.ops.elementwise.ir.symbol import Symbol
from triton_ops.ops.thresholds import reference
from triton_ops.ops.thresholds.base import Cutting, Ranked
from triton_ops.ops.thresholds.configs import Ranks, RanksConfig, choose_ranks_config
from triton_ops.ops.thresholds.kernels.masks import KEEPS_NONE, keep_kernel, keep_reaching, no_cut_kernel
from triton_ops.ops.thresholds.plan import RankBuffers, rank_steps
from triton_ops.ops.topk import reference as topk_reference
from triton_ops.ops.topk.arguments import TopkBuffers
from triton_ops.ops.topk.configs import Config
from triton_ops.ops.topk.heuristic import choose_config
from triton_ops.ops.topk.plan import topk_steps
from triton_ops.ops.topk.problem import Selection
from triton_ops.ops.topk.reference import ranking, reaches
from triton_ops.ops.topk.space import TOPK
from triton_ops.ops.topk.topk import RANKINGS, Topk, winners_shape
from triton_ops.tuning.tunable import Tunable


def topk_mask(
    input: Tensor, k: int | Tensor, dim: int = -1, *, fill: float = 0.0, by: str = "value", keep_ties: bool = False
) -> Tensor:
    """`input` with all but its `k` largest elements along `dim` replaced by `fill`. The gradient goes to those kept.

    Args:
        input: A dense float or integer tensor of any rank and strides.
        k: How many elements to keep, from 0 to the size of `dim`. They are those that `topk` takes.
            A tensor of integers gives each row its own, which is clamped to that range.
        dim: The dimension to select along.
        fill: A Python number that fits the dtype.
        by: "value", or "abs" to rank by magnitude.
        keep_ties: Also keeps whatever ties with the k-th element.
    """
    if isinstance(input, Tensor) and not isinstance(input, Symbol) and input.ndim == 0:
        return topk_mask(input[None], k, dim, fill=fill, by=by, keep_ties=keep_ties)[0]
    fill = as_number("topk_mask", "fill", fill)
    if isinstance(k, Tensor):
        return call(TopkMaskPerRow, (input, k, fill), (dim, by, keep_ties))[0]
    return call(TopkMask, (input, fill), (k, dim, by, keep_ties))[0]


class _Keeping(Op):
    """Keeping is linear and its own transpose, so `keep` gives every derivative."""

    dim: int
    by: str
    ranked_name: ClassVar[str]  # the operand whose elements were compared

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        grad, *_ = grads
        ranked = getattr(saved, self.ranked_name)
        operands = (grad, saved.kept, ranked if ranked is None else ranked.detach())
        return (None,) if grad is None else call(Keep, operands, (self.dim, self.by))

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor | None]:
        return self.backward(saved, tangents)


@register
class TopkMask(_Keeping, Tunable):
    """The second result says what was kept: the winners' indices, or with `keep_ties` the worst winner."""

    input: TensorSpec = rows()
    fill: Any = runtime()
    k: int
    dim: int = -1
    by: str = one_of(*RANKINGS)
    keep_ties: bool = False

    name, ranked_name = "topk_mask", "input"
    schema = "(Tensor input, Scalar fill, SymInt k, int dim, str by, bool keep_ties) -> (Tensor, Tensor)"
    space, result_names, results_like_first = TOPK, ("result", "kept"), ("result",)

    @property
    def _by_value(self) -> bool:
        return bool(self.keep_ties and self.k > 0)

    @property
    def as_topk(self) -> Topk:
        return Topk(self.input, self.k, self.dim, sorted=False, by=self.by)

    def outputs(self) -> list[TensorSpec]:
        kept, dtype = winners_shape(self.name, "input", self.input, self.k, self.dim), self.input.dtype
        if self._by_value:
            kept[self.dim] = 1
        return [contiguous(self.input.shape, dtype), contiguous(kept, dtype if self._by_value else torch.int64)]

    def takes_config(self) -> bool:
        return self.k > 0

    def reference(self, input: Tensor, fill: float) -> Sequence[Tensor]:
        fill_encoder(self.name, input.dtype)(fill)  # for its checks
        values, kept = self.as_topk.reference(input)
        if self._by_value:
            kept, _ = topk_reference.topk(values, 1, self.dim, largest=False, sorted=True, by=self.by)
        return _kept(input, kept, input if self._by_value else None, self.dim, self.by, fill), kept

    def problem(self, gpu: Gpu) -> Selection:
        return self.as_topk.problem(gpu)

    def plan(self, problem: Selection, config: Config | None) -> Plan:
        scratch, size = Scratch(), problem.multiprocessors
        source = (self.buffer("input", problem.src), self.input)
        fill = self.number("fill", fill_encoder(self.name, problem.dtype))
        result, kept = self.ref("result"), self.ref("kept")
        if self.k == 0:
            return Plan(None, (_keep_at(source, kept, result, fill, self.dim, size, gather=False),), 0)
        config, winners = config or choose_config(problem), self.as_topk.result
        values = scratch.take(problem.dtype, problem.rows * problem.k)
        indices = scratch.take(torch.int64, values.numel) if self.keep_ties else kept[0]
        steps = topk_steps(problem, config, TopkBuffers(source[0], values, indices), scratch)
        if self.keep_ties:
            worst = Topk(winners, 1, self.dim, False, by=self.by).selection(size)
            steps += topk_steps(worst, choose_config(worst), TopkBuffers(values, kept[0], indices), scratch)
            steps.append(elementwise_step(keep_reaching, [source, source, kept, fill], result, problem.order))
        else:
            steps.append(_keep_at((values, winners), kept, result, fill, self.dim, size, gather=False))
        return Plan(config, tuple(steps), scratch.nbytes)

    def constant_results(self) -> Sequence[str]:
        return ("kept",) if self._by_value else ()

    def saved(self) -> Sequence[str | None]:
        return "kept", only_if(self._by_value, "input")


@register
class Keep(_Keeping):
    """Keeps of `source` what a `topk_mask` kept, and zeros the rest. `ranked` is that call's input, if it kept ties."""

    source: TensorSpec = rows()
    kept: TensorSpec = rows()
    ranked: TensorSpec | None = rows()
    dim: int
    by: str

    ranked_name = "ranked"
    name, schema = "keep", "(Tensor source, Tensor kept, Tensor? ranked, int dim, str by) -> Tensor"

    def outputs(self) -> list[TensorSpec]:
        return [contiguous(self.source.shape, self.source.dtype)]

    def reference(self, source: Tensor, kept: Tensor, ranked: Tensor | None) -> Sequence[Tensor]:
        return (_kept(source, kept, ranked, self.dim, self.by),)

    def plan(self, problem: int, config: None) -> Plan:
        source, kept, ranked, result = map(self.ref, ("source", "kept", "ranked", "result"))
        if ranked is None:
            return Plan(None, (_keep_at(source, kept, result, None, self.dim, problem, gather=True),), 0)
        zero = self.number("source", lambda _: 0)  # a number must come from some operand
        step = elementwise_step(keep_reaching, [source, ranked, kept, zero], result, Order(by_abs=self.by == "abs"))
        return Plan(None, (step,), 0)

    def saved(self) -> Sequence[str | None]:
        return "kept", "ranked"


def _kept(source: Tensor, kept: Tensor, ranked: Tensor | None, dim: int, by: str, fill: float = 0) -> Tensor:
    """`source` at the indices `kept` or, given `ranked`, wherever that is as good as the value `kept`."""
    if ranked is None:
        mask = torch.zeros(source.shape, dtype=torch.bool, device=source.device).scatter_(dim, kept, True)
    else:
        mask = reaches(ranking(ranked, by), ranking(kept, by))
    return source.clone(memory_format=torch.contiguous_format).masked_fill_(~mask, fill)


def _keep_at(
    source: TensorRef,
    indices: TensorRef,
    result: TensorRef,
    fill: Number | None,
    dim: int,
    multiprocessors: int,
    gather: bool,
) -> Launch:
    src, chosen = (rows_of(spec, dim, like=result[1], wide=False) for _, spec in (source, indices))
    whole = Pass(result[1].dtype, rows_of(result[1], dim), multiprocessors)
    config = replace(whole.choose_config(), blocks=1)  # short segments are still in the cache when their winners come
    programs, _, common = whole.segments(config)
    common |= {"source_ptr": source[0], "indices_ptr": indices[0], "src": src, "chosen": chosen, "dst": whole.rows}
    common["result_ptr"] = result[0].aligned_for(whole.rows)
    width = max(WARP * config.warps // config.rows, 1)
    return launch(keep_kernel, programs, config.warps, common, fill=fill, GATHER=gather, WIDTH=width)


@register
class TopkMaskPerRow(Cutting, Ranked):
    """`topk_mask` with a k for each row. It finds each row's k-th best, and lists no winners."""

    input: TensorSpec = rows()
    ks: TensorSpec = per_row(argument="k")
    fill: Any = runtime()
    dim: int = -1
    by: str = one_of(*RANKINGS)
    keep_ties: bool = False

    name = "topk_mask_per_row"
    schema = "(Tensor input, Tensor ks, Scalar fill, int dim, str by, bool keep_ties) -> (Tensor, Tensor)"
    result_names, results_like_first = ("result", "cuts"), ("result",)

    @property
    def order(self) -> Order:
        return Order(by_abs=self.by == "abs")

    def outputs(self) -> list[TensorSpec]:
        check_dtype("topk_mask", "input", self.input.dtype, REAL_DTYPES)
        check_dim("topk_mask", "input", len(self.input.shape), self.dim)
        self.check_ks("topk_mask", self.ks)
        return [contiguous(self.input.shape, self.input.dtype), self.found(dtype=torch.int64)]

    def reference(self, input: Tensor, ks: Tensor, fill: float) -> Sequence[Tensor]:
        fill_encoder("topk_mask", input.dtype)(fill)  # for its checks
        ks = ks.expand(without(input.shape, self.dim)).unsqueeze(self.dim)
        cuts = reference.at_ranks(input.detach(), ks, self.dim, self.order)[1].masked_fill(ks <= 0, KEEPS_NONE.value)
        return self.kept(input, input, cuts, fill), cuts

    def problem(self, gpu: Gpu) -> Ranks:
        return self.ranks(gpu, order=self.order, ks=one_for_each_row(self.ks, self.input, self.dim))

    def plan(self, problem: Ranks, config: RanksConfig | None) -> Plan:
        config, scratch = config or choose_ranks_config(problem), Scratch()
        buffers = RankBuffers(self.ref("input", wide=True)[0], self.buffer("ks"), None, self.buffer("cuts"))
        fill = self.number("fill", fill_encoder("topk_mask", problem.dtype))
        marking = {"ks": problem.ks, "cuts": problem.dst, "BLOCK": COPY_BLOCK} | self.pointers("ks", "cuts")
        steps = [
            *rank_steps(problem, config, buffers, scratch),
            launch(no_cut_kernel, ceil_div(problem.rows, COPY_BLOCK), COPY_WARPS, marking),
            self.keep_step(self.ref("input"), None, fill, problem.multiprocessors),
        ]
        return Plan(config, tuple(with_pdl(steps)), scratch.nbytes)
