"""What the descriptions of the ops on ranks share, and those of the masks that keep a row up to a cut."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from triton_ops.core import checks
from triton_ops.core.compat import is_known, require
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Named, Op, rows
from triton_ops.core.plan import Launch, Number, Plan, TensorRef, launch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, rows_of, without
from triton_ops.device.keys import Order
from triton_ops.ops.common.streaming import Pass
from triton_ops.ops.thresholds.configs import Ranks
from triton_ops.ops.thresholds.kernels.masks import KEEPS_ALL, keep_to_cut_kernel
from triton_ops.ops.thresholds.reference import SMALLEST, along
from triton_ops.ops.thresholds.space import RANKS
from triton_ops.ops.topk.reference import ranking, reaches
from triton_ops.tuning.tunable import Tunable


def as_rows(function: str, input: Tensor, dim: Any, keepdim: Any) -> tuple[Tensor, int]:
    """A tensor with at least one dimension, and the one to select along. With no `dim`, that has all elements."""
    checks.check_tensor(function, "input", input)
    checks.as_bool(function, "keepdim", keepdim)
    if dim is None:
        return (input if input.ndim == 1 else input.reshape(-1)), 0
    checks.check_dim(function, "input", input.ndim, dim := checks.as_int(function, "dim", dim))
    return (input, dim % input.ndim) if input.ndim else (input[None], 0)


class Ranked(Tunable):
    """An op on ranks. Its results keep `dim`, which the public function may then drop."""

    input: TensorSpec
    dim: int

    space = RANKS
    dtypes: ClassVar[tuple[torch.dtype, ...]] = checks.REAL_DTYPES
    empty_error: ClassVar[type[Exception]] = IndexError  # as in torch

    @property
    def n(self) -> int:
        return self.input.shape[self.dim]

    def check_input(self) -> None:
        checks.check_dtype(self.function, "input", self.input.dtype, self.dtypes)
        checks.check_dim(self.function, "input", len(self.input.shape), self.dim)
        if not self.input.shape:
            raise RuntimeError(f"{self.function}: input must have a dimension to choose along, but it is 0-d")
        if is_known(self.n == 0):
            raise self.empty_error(f"{self.function}: input has no elements along dim {self.dim} to choose from")
        require(self.n > 0)

    def check_ks(self, function: str, ks: TensorSpec) -> None:
        checks.check_dtype(function, "k", ks.dtype, checks.INTEGER_DTYPES)
        checks.check_for_each_row(function, "k", ks, "input", without(self.input.shape, self.dim))

    def found(self, count: int = 1, dtype: torch.dtype | None = None) -> TensorSpec:
        """Describes a result with `count` values or indices for each row."""
        shape = list(self.input.shape)
        shape[self.dim] = count
        return contiguous(shape, dtype or self.input.dtype)

    def ranks(self, gpu: Gpu, count: int = 1, order: Order = SMALLEST, **wanted: Any) -> Ranks:
        src, dst = rows_of(self.input, self.dim), rows_of(self.found(count), self.dim, like=self.input, wide=False)
        wanted["largest_cluster"] = gpu.largest_cluster
        return Ranks(self.input.dtype, src, dst, order, gpu.multiprocessors, **wanted).with_any_copy()


class Cutting(Op):
    """Keeps each row of its first operand up to a *cut*, the column of the last kept element in top-k's order.

    Keeping is linear and its own transpose, so `keep_to_cut` gives every derivative.
    """

    dim: int
    by: str
    keep_ties: bool

    def saved(self) -> Sequence[str | None]:
        return self.operand_names[0], "cuts"

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        (ranked, cuts), (grad, *_) = saved, grads
        return call(KeepToCut, (grad, ranked.detach(), cuts), (self.dim, self.by, self.keep_ties))

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor | None]:
        return self.backward(saved, tangents)

    def kept(self, source: Tensor, ranked: Tensor, cuts: Tensor, fill: float = 0) -> Tensor:
        """Keeps `source` up to the cuts, in plain torch."""
        ranks = ranking(ranked.detach(), self.by)
        last = ranks.gather(self.dim, cuts.clamp(min=0))
        columns = along(torch.arange(ranked.shape[self.dim], device=ranked.device), self.dim, ranked.ndim)
        is_kept = torch.where((columns <= cuts) | self.keep_ties, reaches(ranks, last), ~reaches(last, ranks))
        is_kept = torch.where(cuts < 0, cuts == KEEPS_ALL.value, is_kept)
        return source.clone(memory_format=torch.contiguous_format).masked_fill_(~is_kept, fill)

    def keep_step(
        self, ranked: TensorRef, source: TensorRef | None, fill: Number | None, multiprocessors: int
    ) -> Launch:
        """Returns the launch that writes the result. With no `source`, what is kept comes from `ranked`."""
        whole = Pass(self.result.dtype, rows_of(self.result, self.dim), multiprocessors)
        config = replace(whole.choose_config(), blocks=1)
        programs, _, common = whole.segments(config)
        common |= self.keeping(ranked, source, common["VECTOR"], like=self.result) | self.pointers("cuts")
        common |= {"cuts": rows_of(self.spec("cuts"), self.dim, like=self.result, wide=False), "fill": fill}
        constants = {"ORDER": Order(by_abs=self.by == "abs"), "KEEP_TIES": self.keep_ties}
        return launch(keep_to_cut_kernel, programs, config.warps, common | constants)

    def keeping(self, ranked: TensorRef, source: TensorRef | None, vector: int, like: TensorSpec) -> dict[str, Any]:
        """Returns the tensors of `keep_segment`, with their rows numbered as those of `like`."""
        read, given = {"ranked": ranked, "source": source or ranked}, dict[str, Any]()
        for name, (buffer, layout) in read.items():
            given["src" if name == "source" else name] = placed = rows_of(layout, self.dim, like=like)
            given[f"{name}_ptr"] = buffer.aligned_for(placed)
        given["dst"] = rows_of(self.result, self.dim, like=like)
        given |= {"result_ptr": self.buffer("result", given["dst"]), "source_ptr": source and given["source_ptr"]}
        return given | {"IN_STEP": vector > 1 and all(each[:4] == self.result[:4] for _, each in read.values())}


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

    def reference(self, source: Tensor, ranked: Tensor, cuts: Tensor) -> Sequence[Tensor]:
        return (self.kept(source, ranked, cuts),)

    def plan(self, problem: int, config: None) -> Plan:
        return Plan(None, (self.keep_step(self.ref("ranked"), self.ref("source"), None, problem),), 0)

    def saved(self) -> Sequence[str | None]:
        return "ranked", "cuts"
