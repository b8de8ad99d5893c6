"""`kthvalue` and `median`."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from triton_ops.core.checks import REAL_DTYPES, check_dtype
from triton_ops.core.compat import carrying_tangents, is_known, require
from triton_ops.core.device import Gpu
from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Saved, per_row, rows
from triton_ops.core.out import check_out_pair, write_out
from triton_ops.core.plan import Buffer, Plan, Scratch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, buffer_of, contiguous, one_for_each_row, without
from triton_ops.ops.thresholds import reference
from triton_ops.ops.thresholds.configs import Config, Ranks
from triton_ops.ops.thresholds.planning import RankBuffers, rank_steps
from triton_ops.ops.thresholds.ranked import Ranked, as_rows
from triton_ops.ops.thresholds.space import choose_config
from triton_ops.ops.topk.op import scatter_into_zeros
from triton_ops.ops.topk.planning import overlapping
from triton_ops.tuning import data
from triton_ops.tuning.notation import DIM, K, Word

PER_ROW = Word("per-row", "with a k for each row, which is --k on average.", False, stands_for="ks")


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
    lined_up, along = as_rows("median", input, dim, keepdim)
    if dim is None:
        if out is not None:
            raise TypeError("median: out needs a dim, as it does in torch")
        return _median_of_all(lined_up).reshape([1] * (input.ndim * keepdim))
    if out is not None:
        check_out_pair("median", out, input)
    results = _reduced(call(Median, (lined_up,), (along, False)), input, along, keepdim)
    return torch.return_types.median(results if out is None else write_out("median", results, out))


def _median_of_all(flat: Tensor) -> Tensor:
    if is_known(flat.numel() == 0) and flat.is_floating_point():  # torch gives NaN
        check_dtype("median", "input", flat.dtype, REAL_DTYPES)
        return flat.sum(dtype=flat.dtype) + torch.nan
    return call(Median, (flat,), (0, True))[0]


def _reduced(results: Sequence[Tensor], input: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    values, indices = results
    return (values, indices) if keepdim and input.ndim else (values.squeeze(dim), indices.squeeze(dim))


class _OneRank(Ranked):
    def plan(self, problem: Ranks, config: Config | None) -> Plan:
        config, scratch, first = config or choose_config(problem), Scratch(), len(self.operand_names)
        ks = Buffer(self.specs[1].dtype, 1) if problem.ks else None
        results = Buffer(problem.dtype, first), Buffer(torch.int64, first + 1)
        steps = rank_steps(
            problem, config, RankBuffers(buffer_of(problem.dtype, 0, problem.src), ks, *results), scratch
        )
        return Plan(config, tuple(overlapping(steps)), scratch.nbytes)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return results[1:], ()

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor]:
        return (scatter_into_zeros(grads[0], self.dim, saved[0], self.input.shape, True),)

    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        with carrying_tangents():
            return (tangents[0].gather(self.dim, saved[0]),)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        values, indices = super().expected(inputs[0].detach(), *inputs[1:])
        return inputs[0].gather(self.dim, indices) if inputs[0].requires_grad else values, indices


@register
class Kthvalue(_OneRank):
    input: TensorSpec = rows()
    k: int
    dim: int = -1
    ks: TensorSpec | None = per_row(default=None, argument="k")

    name = "kthvalue"
    schema = "(Tensor input, SymInt k, int dim, Tensor? ks=None) -> (Tensor values, Tensor indices)"
    words = (K, DIM, PER_ROW)

    def outputs(self) -> list[TensorSpec]:
        self.check_input()
        if self.ks:
            self.check_ks(self.name, self.ks)
        expected = "expected 1 <= k <= n, and input has n = {} elements along dim {}"
        for holds in (self.k >= 1, self.k <= self.n):
            require(holds, lambda: f"{self.name}: k = {self.k} is out of range: {expected.format(self.n, self.dim)}")
        return [self.found(), self.found(dtype=torch.int64)]

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        input, ks = operands
        ranks = input.new_full((), self.k, dtype=torch.int64) if ks is None else ks
        return reference.at_ranks(input, ranks.expand(without(input.shape, self.dim)).unsqueeze(self.dim), self.dim)

    def problem(self, gpu: Gpu) -> Ranks:
        wanted = {"ks": one_for_each_row(self.ks, self.input, self.dim)} if self.ks else {"k": self.k}
        return self.ranks(gpu.multiprocessors, **wanted)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "Kthvalue":
        ks = contiguous(without(first.shape, fields["dim"]), torch.int64) if fields.pop("ks") else None
        return cls(first, **fields, ks=ks)

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [self.ks and data.varied_ks(self.ks.shape, self.k, self.n, first.device)]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return kthvalue(inputs[0], inputs[1] if self.ks else self.k, self.dim, keepdim=True)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        input, ks = inputs
        if ks is None:
            return torch.kthvalue(input, self.k, self.dim, keepdim=True)
        return [each.gather(self.dim, self.beside(ks) - 1) for each in input.sort(self.dim)]


@register
class Median(_OneRank):
    """Where it `shares_gradient`, as torch's median of all elements does, the ties get equal parts of it."""

    input: TensorSpec = rows()
    dim: int = -1
    shares_gradient: bool = False

    name = "median"
    schema = "(Tensor input, int dim, bool shares_gradient=False) -> (Tensor values, Tensor indices)"
    words = (DIM,)

    def outputs(self) -> list[TensorSpec]:
        self.check_input()
        return [self.found(), self.found(dtype=torch.int64)]

    def reference(self, *operands: Tensor) -> Sequence[Tensor]:
        (input,) = operands
        rank = input.new_full([1] * input.ndim, (self.n + 1) // 2, dtype=torch.int64)
        return reference.at_ranks(input, rank, self.dim, nan_wins=True)

    def problem(self, gpu: Gpu) -> Ranks:
        return self.ranks(gpu.multiprocessors, k=(self.n + 1) // 2, nan_wins=self.input.dtype.is_floating_point)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return (operands[0].detach(), results[0].detach()) if self.shares_gradient else results[1:], ()

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor]:
        if not self.shares_gradient:
            return super().backward(saved, grads)
        ties = are_equal(*saved)
        return (torch.where(ties, share_of(grads[0], ties.sum(self.dim, keepdim=True)), 0),)

    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        if not self.shares_gradient:
            return super().jvp(saved, tangents)
        with carrying_tangents():
            ties = are_equal(*saved)
            shares = share_of(tangents[0], ties.sum(self.dim, keepdim=True))
            return (shares.where(ties, 0).sum(self.dim, keepdim=True, dtype=shares.dtype),)

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return median(inputs[0], self.dim, keepdim=True)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return torch.median(inputs[0], self.dim, keepdim=True)


def are_equal(input: Tensor, value: Tensor) -> Tensor:
    return (input == value) | (input.isnan() & value.isnan())


def share_of(grad: Tensor, count: Tensor) -> Tensor:
    """float16 cannot hold every count."""
    return (grad.to(reference.wide_dtype(grad.dtype)) / count).to(grad.dtype)
