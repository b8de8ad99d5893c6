"""Keeping each row up to its *cut*, which is the column of its last kept element in top-k's order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.entry import call
from triton_ops.core.op import Op, Operands, Saved, rows
from triton_ops.core.plan import Buffer, Launch, Number, Plan, launch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, buffer_of, contiguous, rows_of
from triton_ops.kernels.thresholds.keep import KEEPS_ALL, keep_to_cut_kernel
from triton_ops.kernels.topk.order import Order
from triton_ops.ops.elementwise.embedded import Placed
from triton_ops.ops.streaming import Pass
from triton_ops.ops.thresholds.reference import along
from triton_ops.ops.topk.reference import ranking, reaches


class Cutting(Op):
    """The first operand is ranked, and the second result has the cuts. Keeping is linear and its own transpose."""

    dim: int
    by: str
    keep_ties: bool

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return (operands[0].detach(), results[1]), ()

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor | None]:
        return call(KeepToCut, (grads[0], *saved), (self.dim, self.by, self.keep_ties))

    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor | None]:
        return self.backward(saved, tangents)

    def kept(self, source: Tensor, ranked: Tensor, cuts: Tensor, fill: float = 0) -> Tensor:
        """The reference."""
        ranks = ranking(ranked.detach(), self.by)
        last = ranks.gather(self.dim, cuts.clamp(min=0))
        columns = along(torch.arange(ranked.shape[self.dim], device=ranked.device), self.dim, ranked.ndim)
        is_kept = torch.where((columns <= cuts) | self.keep_ties, reaches(ranks, last), ~reaches(last, ranks))
        is_kept = torch.where(cuts < 0, cuts == KEEPS_ALL.value, is_kept)
        return source.clone(memory_format=torch.contiguous_format).masked_fill_(~is_kept, fill)

    def keep_step(
        self, ranked: Placed, source: Placed | None, cuts: Placed, result: Placed, fill: Number | None, size: int
    ) -> Launch:
        """For a GPU of this `size`. With no `source`, what is kept comes from `ranked`."""
        spec = result[1]
        whole = Pass(spec.dtype, rows_of(spec, self.dim), size)
        config = replace(whole.choose_config(), blocks=1)
        programs, _, common = whole.segments(config)
        read = {"ranked": ranked, "source": source or ranked}
        for name, (buffer, layout) in read.items():
            common["src" if name == "source" else name] = placed = rows_of(layout, self.dim, like=spec)
            common[f"{name}_ptr"] = buffer_of(layout.dtype, buffer.operand, placed)
        common |= {"cuts_ptr": cuts[0], "cuts": rows_of(cuts[1], self.dim, like=spec, wide=False), "dst": whole.rows}
        common |= {"result_ptr": buffer_of(spec.dtype, result[0].operand, whole.rows), "fill": fill}
        common["IN_STEP"] = common["VECTOR"] > 1 and all(each[:4] == spec[:4] for _, each in read.values())
        constants = {"ORDER": Order(by_abs=self.by == "abs"), "KEEP_TIES": self.keep_ties}
        return launch(
            keep_to_cut_kernel, programs, config.warps, common | constants, source_ptr=source and common["source_ptr"]
        )


@register
class KeepToCut(Cutting):
    """Keeps of `source` what a mask kept of `ranked`, and zeros the rest."""

    source: TensorSpec = rows()
    ranked: TensorSpec = rows()
    cuts: TensorSpec = rows()
    dim: int
    by: str
    keep_ties: bool

    name = "keep_to_cut"
    schema = "(Tensor source, Tensor ranked, Tensor cuts, int dim, str by, bool keep_ties) -> Tensor"

    def outputs(self) -> list[TensorSpec]:
        return [contiguous(self.source.shape, self.source.dtype)]

    def reference(self, *operands: Tensor) -> Sequence[Tensor]:
        return (self.kept(operands[0], operands[1], operands[2]),)

    def plan(self, problem: int, config: None) -> Plan:
        source, ranked, cuts, result = ((Buffer(x.dtype, at), x) for at, x in enumerate([*self.specs, *self.outputs()]))
        return Plan(None, (self.keep_step(ranked, source, cuts, result, None, problem),), 0)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return operands[1:], ()
