"""`topk_mask` with a k for each row. It finds each row's k-th best, and lists no winners."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import REAL_DTYPES, check_dim, check_dtype
from triton_ops.core.device import Gpu
from triton_ops.core.entry import call
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import one_of, per_row, rows, runtime
from triton_ops.core.plan import Buffer, Number, Plan, Scratch, launch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, buffer_of, contiguous, one_for_each_row, without
from triton_ops.kernels.thresholds.keep import KEEPS_NONE, no_cut_kernel
from triton_ops.kernels.topk.order import Order
from triton_ops.ops.elementwise.scalars import fill_encoder
from triton_ops.ops.thresholds import reference
from triton_ops.ops.thresholds.configs import Config, Ranks
from triton_ops.ops.thresholds.cut import Cutting
from triton_ops.ops.thresholds.planning import RankBuffers, rank_steps
from triton_ops.ops.thresholds.ranked import Ranked
from triton_ops.ops.thresholds.space import choose_config
from triton_ops.ops.topk.op import BY, RANKINGS
from triton_ops.ops.topk.operands import COPY_BLOCK, COPY_WARPS
from triton_ops.ops.topk.planning import overlapping
from triton_ops.tuning import data
from triton_ops.tuning.notation import DIM, switch

KEEP_TIES = switch("keep-ties", "keep_ties=True.")


@register
class TopkMaskPerRow(Cutting, Ranked):
    input: TensorSpec = rows()
    ks: TensorSpec = per_row(argument="k")
    fill: Any = runtime()
    dim: int = -1
    by: str = one_of(*RANKINGS)
    keep_ties: bool = False

    name = "topk_mask_per_row"
    schema = "(Tensor input, Tensor ks, Scalar fill, int dim, str by, bool keep_ties) -> (Tensor, Tensor)"
    results_like_first = (0,)
    words = (DIM, BY, KEEP_TIES)

    @property
    def order(self) -> Order:
        return Order(by_abs=self.by == "abs")

    def outputs(self) -> list[TensorSpec]:
        check_dtype("topk_mask", "input", self.input.dtype, REAL_DTYPES)
        check_dim("topk_mask", "input", len(self.input.shape), self.dim)
        self.check_ks("topk_mask", self.ks)
        return [contiguous(self.input.shape, self.input.dtype), self.found(dtype=torch.int64)]

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        input, ks, fill = operands
        fill_encoder("topk_mask", input.dtype)(fill)  # for its checks
        ks = ks.expand(without(input.shape, self.dim)).unsqueeze(self.dim)
        cuts = reference.at_ranks(input.detach(), ks, self.dim, self.order)[1].masked_fill(ks <= 0, KEEPS_NONE.value)
        return self.kept(input, input, cuts, fill), cuts

    def problem(self, gpu: Gpu) -> Ranks:
        return self.ranks(gpu.multiprocessors, order=self.order, ks=one_for_each_row(self.ks, self.input, self.dim))

    def plan(self, problem: Ranks, config: Config | None) -> Plan:
        config, scratch, dtype = config or choose_config(problem), Scratch(), problem.dtype
        input, ks = buffer_of(dtype, 0, problem.src), Buffer(self.ks.dtype, 1)
        result, cuts = ((Buffer(each.dtype, at), each) for at, each in enumerate(self.outputs(), 3))
        fill = Number(2, fill_encoder("topk_mask", dtype))
        marking = {"ks_ptr": ks, "cuts_ptr": cuts[0], "ks": problem.ks, "cuts": problem.dst, "BLOCK": COPY_BLOCK}
        steps = [
            *rank_steps(problem, config, RankBuffers(input, ks, None, cuts[0]), scratch),
            launch(no_cut_kernel, ceil_div(problem.rows, COPY_BLOCK), COPY_WARPS, marking),
            self.keep_step((input, self.input), None, cuts, result, fill, problem.multiprocessors),
        ]
        return Plan(config, tuple(overlapping(steps)), scratch.nbytes)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "TopkMaskPerRow":
        return cls(first, contiguous(without(first.shape, fields["dim"]), torch.int64), **fields)

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [data.varied_ks(self.ks.shape, ceil_div(self.n, 8), self.n, first.device), 0]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return call(TopkMaskPerRow, inputs, (self.dim, self.by, self.keep_ties))[:1]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        (input, ks, fill), dim = inputs, self.dim
        ranked = input.abs() if self.by == "abs" else input
        values, order = ranked.sort(dim, descending=True)
        if self.keep_ties:
            return (input.masked_fill(ranked < values.gather(dim, self.beside(ks) - 1), fill),)
        loses = reference.along(torch.arange(self.n, device=input.device), dim, input.ndim) >= self.beside(ks)
        return (input.masked_fill(torch.empty_like(loses).scatter_(dim, order, loses), fill),)
