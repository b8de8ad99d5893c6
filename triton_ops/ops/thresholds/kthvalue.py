"""`kthvalue`, `median` and `nanmedian`."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from triton_ops.core.checks import REAL_DTYPES, check_dtype
from triton_ops.core.compat import carrying_tangents, is_known, require
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Named, per_row, rows
from triton_ops.core.out import check_out_pair, write_out
from triton_ops.core.plan import Plan, Scratch, with_pdl
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, one_for_each_row, without
from triton_ops.ops.thresholds import reference
from triton_ops.ops.thresholds.base import Ranked, as_rows
from triton_ops.ops.thresholds.configs import Ranks, RanksConfig, choose_ranks_config
from triton_ops.ops.thresholds.kernels.ranks import QuantileMethod
from triton_ops.ops.thresholds.plan import RankBuffers, rank_steps
from triton_ops.ops.topk.topk import scatter_into_zeros


def kthvalue(
    input: Tensor, k: int | Tensor, dim: int = -1, keepdim: bool = False, *, out: Sequence[Tensor] | None = None
) -> torch.return_types.kthvalue:
    """The `k`-th smallest element along `dim`, as `(values, indices)`. It is the last of `topk(largest=False)`.

    Args:
        input: A dense float or integer tensor of any rank and strides.
        k: From 1 to the size of `dim`. A tensor of integers gives each row its own, which is clamped to that range.
        dim: The dimension to select along.
        keepdim: Whether the results keep `dim`, with size 1.
        out: Tensors to receive the values and the int64 indices. They are resized if need be.
    """
    lined_up, dim = as_rows("kthvalue", input, -1 if dim is None else dim, keepdim)
    if out is not None:
        check_out_pair("kthvalue", out, input)
    ks, k = (k, 1) if isinstance(k, Tensor) else (None, k)
    results = _reduced(call(Kthvalue, (lined_up, ks), (k, dim)), input, dim, keepdim)
    return torch.return_types.kthvalue(results if out is None else write_out("kthvalue", results, out))


@overload
def median(input: Tensor, dim: None = None, keepdim: bool = False) -> Tensor: ...
@overload
def median(
    input: Tensor, dim: int, keepdim: bool = False, *, out: Sequence[Tensor] | None = None
) -> torch.return_types.median: ...
def median(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Sequence[Tensor] | None = None) -> Any:
    """The middle element along `dim` as `(values, indices)`, or with no `dim` the middle value of all.

    Of two middle elements it is the lower. A row that holds a NaN gives the first one.

    Args:
        input: A dense float or integer tensor of any rank and strides.
        dim: The dimension to select along. With None, all elements that tie with the median share its gradient.
        keepdim: Whether the results keep `dim`, or with None every dimension, with size 1.
        out: With a `dim`, tensors to receive the values and the int64 indices. They are resized if need be.
    """
    return _median(Median, torch.return_types.median, input, dim, keepdim, out)


@overload
def nanmedian(input: Tensor, dim: None = None, keepdim: bool = False) -> Tensor: ...
@overload
def nanmedian(
    input: Tensor, dim: int, keepdim: bool = False, *, out: Sequence[Tensor] | None = None
) -> torch.return_types.nanmedian: ...
def nanmedian(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Sequence[Tensor] | None = None
) -> Any:
    """The `median` of the elements that are no NaN. A row of nothing but NaNs gives its first.

    Args:
        input: A dense float or integer tensor of any rank and strides.
        dim: The dimension to select along. With None, all elements that tie with the median share its gradient.
        keepdim: Whether the results keep `dim`, or with None every dimension, with size 1.
        out: With a `dim`, tensors to receive the values and the int64 indices. They are resized if need be.
    """
    return _median(Nanmedian, torch.return_types.nanmedian, input, dim, keepdim, out)


def _median(op: type["Median"], pair_type: Any, input: Tensor, dim: Any, keepdim: bool, out: Any) -> Any:
    lined_up, along = as_rows(op.name, input, dim, keepdim)
    if dim is None:
        if out is not None:
            raise TypeError(f"{op.name}: out needs a dim, as it does in torch")
        return _median_of_all(op, lined_up).reshape([1] * (input.ndim * keepdim))
    if out is not None:
        check_out_pair(op.name, out, input)
    results = _reduced(call(op, (lined_up,), (along, False)), input, along, keepdim)
    return pair_type(results if out is None else write_out(op.name, results, out))


def _median_of_all(op: type["Median"], flat: Tensor) -> Tensor:
    if is_known(flat.numel() == 0) and flat.is_floating_point():  # torch gives NaN
        check_dtype(op.name, "input", flat.dtype, REAL_DTYPES)
        return flat.sum(dtype=flat.dtype) + torch.nan
    return call(op, (flat,), (0, True))[0]


def _reduced(results: Sequence[Tensor], input: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    values, indices = results
    return (values, indices) if keepdim and input.ndim else (values.squeeze(dim), indices.squeeze(dim))


class OneRank(Ranked):
    result_names = ("values", "indices")

    def plan(self, problem: Ranks, config: RanksConfig | None) -> Plan:
        config, scratch = config or choose_ranks_config(problem), Scratch()
        ks = self.buffer("ks") if problem.ks else None
        buffers = RankBuffers(self.ref("input", wide=True)[0], ks, **self.pointers("values", "indices"))
        return Plan(config, tuple(with_pdl(rank_steps(problem, config, buffers, scratch))), scratch.nbytes)

    def saved(self) -> Sequence[str | None]:
        return ("indices",)

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor]:
        return (scatter_into_zeros(grads.values, self.dim, saved.indices, self.input.shape, True),)

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor]:
        with carrying_tangents():
            return (tangents.input.gather(self.dim, saved.indices),)


@register
class Kthvalue(OneRank):
    input: TensorSpec = rows()
    k: int
    dim: int = -1
    ks: TensorSpec | None = per_row(default=None, argument="k")

    name = "kthvalue"
    schema = "(Tensor input, SymInt k, int dim, Tensor? ks=None) -> (Tensor values, Tensor indices)"

    def outputs(self) -> list[TensorSpec]:
        self.check_input()
        if self.ks:
            self.check_ks(self.name, self.ks)
        expected = "expected 1 <= k <= n, and input has n = {} elements along dim {}"
        for holds in (self.k >= 1, self.k <= self.n):
            require(holds, lambda: f"{self.name}: k = {self.k} is out of range: {expected.format(self.n, self.dim)}")
        return [self.found(), self.found(dtype=torch.int64)]

    def reference(self, input: Tensor, ks: Tensor | None) -> Sequence[Tensor]:
        ranks = input.new_full((), self.k, dtype=torch.int64) if ks is None else ks
        return reference.at_ranks(input, ranks.expand(without(input.shape, self.dim)).unsqueeze(self.dim), self.dim)

    def problem(self, gpu: Gpu) -> Ranks:
        wanted = {"ks": one_for_each_row(self.ks, self.input, self.dim)} if self.ks else {"k": self.k}
        return self.ranks(gpu, **wanted)


@register
class Median(OneRank):
    """Where it `shares_gradient`, as torch's median of all elements does, the ties get equal parts of it."""

    input: TensorSpec = rows()
    dim: int = -1
    shares_gradient: bool = False

    name = "median"
    schema = "(Tensor input, int dim, bool shares_gradient=False) -> (Tensor values, Tensor indices)"

    def outputs(self) -> list[TensorSpec]:
        self.check_input()
        return [self.found(), self.found(dtype=torch.int64)]

    def reference(self, input: Tensor) -> Sequence[Tensor]:
        rank = input.new_full([1] * input.ndim, (self.n + 1) // 2, dtype=torch.int64)
        return reference.at_ranks(input, rank, self.dim, nan_wins=True)

    def problem(self, gpu: Gpu) -> Ranks:
        return self.ranks(gpu, k=(self.n + 1) // 2, nans="win" if self.input.dtype.is_floating_point else "last")

    def saved(self) -> Sequence[str | None]:
        return ("input", "values") if self.shares_gradient else ("indices",)

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor]:
        if not self.shares_gradient:
            return super().backward(saved, grads)
        ties = are_equal(saved.input, saved.values)
        return (torch.where(ties, share_of(grads.values, ties.sum(self.dim, keepdim=True)), 0),)

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor]:
        if not self.shares_gradient:
            return super().jvp(saved, tangents)
        with carrying_tangents():
            ties = are_equal(saved.input, saved.values)
            shares = share_of(tangents.input, ties.sum(self.dim, keepdim=True))
            return (shares.where(ties, 0).sum(self.dim, keepdim=True, dtype=shares.dtype),)


@register
class Nanmedian(Median):
    name = "nanmedian"

    def reference(self, input: Tensor) -> Sequence[Tensor]:
        return reference.at_ranks(input, (reference.numbers_in(input, self.dim) + 1) // 2, self.dim)

    def problem(self, gpu: Gpu) -> Ranks:
        if not self.input.dtype.is_floating_point:
            return super().problem(gpu)
        lower = QuantileMethod("lower", in_float32=False)
        return self.ranks(gpu, k=(self.n + 1) // 2, nans="skip", method=lower, q=0.5)


def are_equal(input: Tensor, value: Tensor) -> Tensor:
    return (input == value) | (input.isnan() & value.isnan())


def share_of(grad: Tensor, count: Tensor) -> Tensor:
    """float16 cannot hold every count."""
    return (grad.to(reference.wide_dtype(grad.dtype)) / count).to(grad.dtype)
