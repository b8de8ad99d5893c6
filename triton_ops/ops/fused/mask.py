"""`topk_mask` and its gradient: their checks and their plans."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from triton_ops import reference
from triton_ops.configs.notation import TensorSpec, call_line, contiguous
from triton_ops.kernels.fused.mask import keep_kernel, keep_reaching
from triton_ops.kernels.topk.order import Order
from triton_ops.ops.fused.call import FusedCall
from triton_ops.ops.fused.elementwise import Placed, elementwise_step
from triton_ops.ops.fused.streaming import Pass, Stream
from triton_ops.ops.pointwise.scalars import Encoder
from triton_ops.ops.tensors import buffer_of, rows_of
from triton_ops.ops.topk.checks import result_shape
from triton_ops.ops.topk.configs import Config, Problem
from triton_ops.ops.topk.heuristic import choose_config
from triton_ops.ops.topk.operands import Operands
from triton_ops.ops.topk.planning import topk_steps
from triton_ops.ops.topk.tuning import TopkCall
from triton_ops.runtime.device import WARP
from triton_ops.runtime.plan import Buffer, Launch, Number, Plan, Scratch, Step, launch


@dataclass(frozen=True)
class TopkMaskCall(FusedCall):
    """The second result says what was kept: the winners' indices, or with `keep_ties` the worst winner."""

    input: TensorSpec
    k: int
    dim: int = -1
    by: str = "value"
    keep_ties: bool = False  # only with a k above 0
    op = "topk_mask"
    tensors, numbers = 1, 1

    def __str__(self) -> str:
        return call_line(self.op, self.input, self.k, self.selection.ranking_options | {"--keep-ties": self.keep_ties})

    @property
    def selection(self) -> TopkCall:
        return TopkCall(self.input, self.k, self.dim, sorted=False, by=self.by)

    @property
    def _fill_encoder(self) -> Encoder:
        return Encoder(f"{self.op}: fill", self.input.dtype, fits=self.input.dtype)

    def results(self) -> list[TensorSpec]:
        shape, _, dtype, _ = self.input
        kept = result_shape(shape, dtype, self.k, self.dim, self.op)
        if self.keep_ties:
            kept[self.dim] = 1
        return [contiguous(shape, dtype), contiguous(kept, dtype if self.keep_ties else torch.int64)]

    def is_tunable(self) -> bool:
        return self.k > 0

    def reference(self, *operands: Any) -> tuple[torch.Tensor, ...]:
        input, fill = operands
        self._fill_encoder(fill)  # for its checks
        return reference.topk_mask(input, fill, self.k, self.dim, self.by, self.keep_ties)

    def core(self, multiprocessors: int) -> Problem:
        return self.selection.problem(multiprocessors)

    def plan(self, core: Problem, config: Config | None) -> Plan:
        scratch, fill, input = Scratch(), Number(1, self._fill_encoder), buffer_of(core.dtype, 0, core.src)
        result, kept = ((Buffer(each.dtype, at), each) for at, each in enumerate(self.results(), 2))
        if self.k == 0:
            filling = _keep_at((input, self.input), kept, result, fill, self.dim, core.multiprocessors, gather=False)
            return Plan(None, (filling,), 0)
        config, winners = config or choose_config(core), self.selection.result
        values = scratch.take(core.dtype, core.rows * core.k)
        indices = scratch.take(torch.int64, values.numel) if self.keep_ties else kept[0]
        steps: list[Step] = topk_steps(core, config, Operands(input, values, indices), scratch)
        if self.keep_ties:
            worst = TopkCall(winners, 1, self.dim, False, by=self.by).problem(core.multiprocessors)
            steps += topk_steps(worst, choose_config(worst), Operands(values, kept[0], indices), scratch)
            source = (input, self.input)
            steps.append(elementwise_step(keep_reaching, [source, source, kept, fill], result, core.order))
        else:
            steps.append(_keep_at((values, winners), kept, result, fill, self.dim, core.multiprocessors, gather=False))
        return Plan(config, tuple(steps), scratch.nbytes)


@dataclass(frozen=True)
class KeepCall(FusedCall):
    """Keeps of `source` what a `topk_mask` kept, and zeros the rest. `ranked` is that call's input, if it kept ties."""

    source: TensorSpec
    kept: TensorSpec
    ranked: TensorSpec | None
    dim: int
    by: str
    op = "keep"
    tensors = 3

    def results(self) -> list[TensorSpec]:
        return [contiguous(self.source.shape, self.source.dtype)]

    def reference(self, *operands: Any) -> tuple[torch.Tensor]:
        source, kept, ranked = operands
        return (reference.keep(source, kept, ranked, self.dim, self.by),)

    def plan(self, core: int, config: None) -> Plan:
        source, kept = (Buffer(self.source.dtype, 0), self.source), (Buffer(self.kept.dtype, 1), self.kept)
        result = Buffer(self.source.dtype, 3), self.results()[0]
        if self.ranked is None:
            return Plan(None, (_keep_at(source, kept, result, None, self.dim, core, gather=True),), 0)
        ranked, zero = (Buffer(self.ranked.dtype, 2), self.ranked), Number(0, lambda _: 0)
        step = elementwise_step(keep_reaching, [source, ranked, kept, zero], result, Order(by_abs=self.by == "abs"))
        return Plan(None, (step,), 0)


def _keep_config(whole: Pass) -> Stream:
    """Short segments are still in the cache when their winners come."""
    return replace(whole.choose_config(), blocks=1)


def _keep_at(
    source: Placed, indices: Placed, result: Placed, fill: Number | None, dim: int, multiprocessors: int, gather: bool
) -> Launch:
    src, chosen = (rows_of(spec, dim, like=result[1], wide=False) for _, spec in (source, indices))
    whole = Pass(result[1].dtype, rows_of(result[1], dim), multiprocessors)
    config = _keep_config(whole)
    segments = whole.segments(config)
    return launch(
        keep_kernel,
        segments.programs,
        config.warps,
        *(source[0], indices[0], buffer_of(whole.dtype, result[0].operand, whole.rows), fill),
        *(src, chosen, whole.rows, segments.per_row, segments.blocks),
        GATHER=gather,
        WIDTH=max(WARP * config.warps // config.rows, 1),
        **segments.sizes,
    )
