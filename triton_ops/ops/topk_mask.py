"""`topk_mask`, and `keep`, which gives its derivatives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import as_number
from triton_ops.core.device import WARP, Gpu
from triton_ops.core.entry import call
from triton_ops.core.op import Op, Operands, Saved, one_of, rows, runtime
from triton_ops.core.plan import Buffer, Launch, Number, Plan, Scratch, launch
from triton_ops.core.registration import register
from triton_ops.core.symbol import Symbol
from triton_ops.core.tensors import TensorSpec, buffer_of, contiguous, rows_of
from triton_ops.kernels.topk.order import Order
from triton_ops.kernels.topk_mask import keep_kernel, keep_reaching
from triton_ops.ops.elementwise.embedded import Placed, elementwise_step
from triton_ops.ops.elementwise.scalars import fill_encoder
from triton_ops.ops.streaming import Pass
from triton_ops.ops.thresholds.mask_per_row import KEEP_TIES, TopkMaskPerRow
from triton_ops.ops.topk import reference
from triton_ops.ops.topk.configs import Config, Selection
from triton_ops.ops.topk.heuristic import choose_config
from triton_ops.ops.topk.op import BY, RANKINGS, Topk, winners_shape
from triton_ops.ops.topk.operands import TopkBuffers
from triton_ops.ops.topk.planning import topk_steps
from triton_ops.ops.topk.space import TOPK
from triton_ops.tuning.notation import DIM, K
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

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor | None]:
        return (None,) if grads[0] is None else call(Keep, (grads[0], *saved), (self.dim, self.by))

    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor | None]:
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

    name = "topk_mask"
    schema = "(Tensor input, Scalar fill, SymInt k, int dim, str by, bool keep_ties) -> (Tensor, Tensor)"
    space, depends_on_data, results_like_first = TOPK, True, (0,)
    words = (K, DIM, BY, KEEP_TIES)

    @property
    def _by_value(self) -> bool:
        return bool(self.keep_ties and self.k > 0)

    @property
    def _selection(self) -> Topk:
        return Topk(self.input, self.k, self.dim, sorted=False, by=self.by)

    def outputs(self) -> list[TensorSpec]:
        kept, dtype = winners_shape(self.name, "input", self.input, self.k, self.dim), self.input.dtype
        if self._by_value:
            kept[self.dim] = 1
        return [contiguous(self.input.shape, dtype), contiguous(kept, dtype if self._by_value else torch.int64)]

    def takes_config(self) -> bool:
        return self.k > 0

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        input, fill = operands
        fill_encoder(self.name, input.dtype)(fill)  # for its checks
        values, kept = self._selection.reference(input)
        if self._by_value:
            kept, _ = reference.topk(values, 1, self.dim, largest=False, sorted=True, by=self.by)
        return _kept(input, kept, input if self._by_value else None, self.dim, self.by, fill), kept

    def problem(self, gpu: Gpu) -> Selection:
        return self._selection.problem(gpu)

    def plan(self, problem: Selection, config: Config | None) -> Plan:
        scratch, fill, size = Scratch(), Number(1, fill_encoder(self.name, problem.dtype)), problem.multiprocessors
        source = buffer_of(problem.dtype, 0, problem.src), self.input
        result, kept = ((Buffer(each.dtype, at), each) for at, each in enumerate(self.outputs(), 2))
        if self.k == 0:
            return Plan(None, (_keep_at(source, kept, result, fill, self.dim, size, gather=False),), 0)
        config, winners = config or choose_config(problem), self._selection.result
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

    def constant_results(self) -> Sequence[int]:
        return (1,) if self._by_value else ()

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return (results[1], operands[0].detach() if self._by_value else None), ()

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [0]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        input, fill = inputs
        values, indices = self._selection.baseline(input)
        if self.keep_ties:
            ranked, winners = (each.abs() if self.by == "abs" else each for each in (input, values))
            return (input.masked_fill(ranked < winners.amin(self.dim, keepdim=True), fill),)
        return (torch.full_like(input, fill).scatter_(self.dim, indices, values),)


@register
class Keep(_Keeping):
    """Keeps of `source` what a `topk_mask` kept, and zeros the rest. `ranked` is that call's input, if it kept ties."""

    source: TensorSpec = rows()
    kept: TensorSpec = rows()
    ranked: TensorSpec | None = rows()
    dim: int
    by: str

    name, schema = "keep", "(Tensor source, Tensor kept, Tensor? ranked, int dim, str by) -> Tensor"

    def outputs(self) -> list[TensorSpec]:
        return [contiguous(self.source.shape, self.source.dtype)]

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        return (_kept(operands[0], operands[1], operands[2], self.dim, self.by),)

    def plan(self, problem: int, config: None) -> Plan:
        source, kept = (Buffer(self.source.dtype, 0), self.source), (Buffer(self.kept.dtype, 1), self.kept)
        result = Buffer(self.source.dtype, 3), self.outputs()[0]
        if self.ranked is None:
            return Plan(None, (_keep_at(source, kept, result, None, self.dim, problem, gather=True),), 0)
        ranked, zero = (Buffer(self.ranked.dtype, 2), self.ranked), Number(0, lambda _: 0)
        step = elementwise_step(keep_reaching, [source, ranked, kept, zero], result, Order(by_abs=self.by == "abs"))
        return Plan(None, (step,), 0)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return operands[1:], ()


def _kept(source: Tensor, kept: Tensor, ranked: Tensor | None, dim: int, by: str, fill: float = 0) -> Tensor:
    """`source` at the indices `kept` or, given `ranked`, wherever that is as good as the value `kept`."""
    if ranked is None:
        mask = torch.zeros(source.shape, dtype=torch.bool, device=source.device).scatter_(dim, kept, True)
    else:
        mask = reference.reaches(reference.ranking(ranked, by), reference.ranking(kept, by))
    return source.clone(memory_format=torch.contiguous_format).masked_fill_(~mask, fill)


def _keep_at(
    source: Placed, indices: Placed, result: Placed, fill: Number | None, dim: int, multiprocessors: int, gather: bool
) -> Launch:
    src, chosen = (rows_of(spec, dim, like=result[1], wide=False) for _, spec in (source, indices))
    whole = Pass(result[1].dtype, rows_of(result[1], dim), multiprocessors)
    config = replace(whole.choose_config(), blocks=1)  # short segments are still in the cache when their winners come
    programs, _, common = whole.segments(config)
    common |= {"source_ptr": source[0], "indices_ptr": indices[0], "src": src, "chosen": chosen, "dst": whole.rows}
    common["result_ptr"] = buffer_of(whole.dtype, result[0].operand, whole.rows)
    width = max(WARP * config.warps // config.rows, 1)
    return launch(keep_kernel, programs, config.warps, common, fill=fill, GATHER=gather, WIDTH=width)
