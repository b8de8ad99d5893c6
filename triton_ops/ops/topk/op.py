"""`topk`."""

from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import (
    INTEGER_DTYPES,
    REAL_DTYPES,
    check_dim,
    check_dtype,
    check_for_each_row,
)
from triton_ops.core.compat import carrying_tangents, require
from triton_ops.core.device import Gpu
from triton_ops.core.entry import call
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Operands, Run, Saved, one_of, per_row, rows
from triton_ops.core.out import check_out_pair, write_out
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, one_for_each_row, rows_of, without
from triton_ops.kernels.topk.order import Order
from triton_ops.ops.topk import reference
from triton_ops.ops.topk.configs import Config, PerRow, Selection
from triton_ops.ops.topk.planning import plan_topk
from triton_ops.ops.topk.space import TOPK
from triton_ops.tuning import data
from triton_ops.tuning.notation import DIM, K, Word, switch
from triton_ops.tuning.tunable import Tunable

RANKINGS = ("value", "abs")
BY = Word("by", "value or abs.", RANKINGS)
SMALLEST, UNSORTED = switch("smallest", "largest=False.", "largest"), switch("unsorted", "sorted=False.", "sorted")
_LENGTHS, _STARTS = switch("lengths", "with a length for each row."), switch("starts", "with a start for each row.")
_INT32 = switch("int32", "index_dtype=torch.int32.")


def topk(
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: Sequence[Tensor] | None = None,
    by: str = "value",
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    index_dtype: torch.dtype = torch.int64,
) -> torch.return_types.topk:
    """The `k` largest elements along `dim`, or the smallest, as `(values, indices)`.

    Takes the arguments of `torch.topk`, and fixes what that leaves open. The result is the first k of a stable sort:
    ties go to the lowest index, every NaN ranks above +inf, and -0.0 ties with 0.0. Values keep the input's bits.

    Args:
        input: A dense float or integer tensor of any rank and strides.
        k: How many elements to take, from 0 to the size of `dim`. With `lengths` or `starts` it may be more.
        dim: The dimension to select along.
        largest: Whether to take the largest elements rather than the smallest.
        sorted: True puts the best first. False gives the same elements in ascending index order.
        out: Tensors to receive the values and the indices. They are resized if need be.
        by: "value", or "abs" to rank by magnitude. The values keep their signs.
        lengths: An integer for each row, which limits it to so many elements; the rest are not read. The places that
            a short row cannot fill come last, and hold index -1 and the worst value (-inf for the largest floats).
        starts: An integer for each row, at which its elements begin. The indices still count from the tensor's start.
        index_dtype: torch.int64, or torch.int32 for rows of at most 2**31 elements.
    """
    if out is not None:
        check_out_pair("topk", out, input, _as_index_dtype("topk", "index_dtype", index_dtype) or torch.int64)
    result = call(Topk, (input, lengths, starts), (k, dim, largest, sorted, by, index_dtype))
    return torch.return_types.topk(result if out is None else write_out("topk", result, out))


def _as_index_dtype(function: str, name: str, value: Any) -> Any:
    """In the schema, None stands for torch.int64."""
    if not (value is None or value is torch.int64 or value is torch.int32):
        raise TypeError(f"{function}: {name} must be torch.int64 or torch.int32, not {value!r}")
    return value


def winners_shape(function: str, name: str, input: TensorSpec, k: int, dim: int, may_exceed: bool = False) -> list[int]:
    """Each check raises the kind of exception that `torch.topk` does."""
    check_dtype(function, name, input.dtype, REAL_DTYPES)
    check_dim(function, name, len(input.shape), dim)
    shape, rank = input.shape, max(len(input.shape), 1)
    n = shape[dim] if shape else 1
    expected = "expected 0 <= k <= n, and {} has n = {} elements along dim {}"
    for holds in (k >= 0, may_exceed or k <= n):
        require(holds, lambda: f"{function}: k = {k} is out of range: {expected.format(name, n, dim)}")
    return [k if axis == dim % rank else size for axis, size in enumerate(shape)]


@register
class Topk(Tunable):
    input: TensorSpec = rows()
    k: int
    dim: int = -1
    largest: bool = True
    sorted: bool = True
    by: str = one_of(*RANKINGS)
    lengths: TensorSpec | None = per_row(default=None)
    starts: TensorSpec | None = per_row(default=None)
    index_dtype: torch.dtype | None = field(default=torch.int64, metadata={"check": _as_index_dtype})

    name = family = "topk"
    schema = (
        "(Tensor input, SymInt k, int dim, bool largest, bool sorted, str by='value', Tensor? lengths=None,"
        " Tensor? starts=None, ScalarType? index_dtype=None) -> (Tensor values, Tensor indices)"
    )
    space, depends_on_data = TOPK, True
    words = (K, DIM, BY, SMALLEST, UNSORTED, _LENGTHS, _STARTS, _INT32)

    @property
    def has_windows(self) -> bool:
        return bool(self.lengths or self.starts)

    @property
    def int32(self) -> bool:
        return self.index_dtype is torch.int32

    @property
    def n(self) -> int:
        return self.input.shape[self.dim] if self.input.shape else 1

    def outputs(self) -> list[TensorSpec]:
        shape = winners_shape(
            self.name, "input", self.input, self.k, self.dim, self.has_windows and bool(self.input.shape)
        )
        for name, spec in (("lengths", self.lengths), ("starts", self.starts)):
            if spec:
                check_dtype(self.name, name, spec.dtype, INTEGER_DTYPES)
                check_for_each_row(self.name, name, spec, "input", without(self.input.shape, self.dim))
        if self.int32:
            require(self.n <= 2**31, lambda: f"{self.name}: index_dtype torch.int32 cannot count to n = {self.n}")
        return [contiguous(shape, self.input.dtype), contiguous(shape, self.index_dtype or torch.int64)]

    def is_vacuous(self) -> bool:
        return 0 in self.result.shape

    def takes_config(self) -> bool:
        return bool(self.input.shape)

    def bind(self) -> Run:
        """Rows with no elements have nothing to select, but may still have places to mark as unfilled."""
        return super().bind() if self.is_vacuous() or self.n else self.reference

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        values, indices = reference.topk(
            operands[0], self.k, self.dim, self.largest, self.sorted, self.by, *operands[1:]
        )
        return values, indices.to(self.index_dtype or torch.int64)

    def problem(self, gpu: Gpu) -> Selection:
        return self.selection(gpu.multiprocessors)

    def selection(self, multiprocessors: int) -> Selection:
        if not self.input.shape:  # one row of one element, which torch gives back even for k = 0
            return replace(self, input=self.input._replace(shape=(1,), strides=(1,)), k=1).selection(multiprocessors)
        src = rows_of(self.input, self.dim, wide=not self.starts)
        dst = rows_of(self.result, self.dim, like=self.input, wide=False)._replace(length=min(self.k, self.n))
        lengths, starts = (
            PerRow(x.dtype, one_for_each_row(x, self.input, self.dim)) if x else None
            for x in (self.lengths, self.starts)
        )
        order, results = Order(self.largest, self.by == "abs"), (self.index_dtype or torch.int64, self.k - dst.length)
        rows = (self.input.dtype, src, dst, order, self.sorted, multiprocessors, lengths, starts)
        return Selection(*rows, *results, is_input_aligned=not self.input.offset)

    def plan(self, problem: Selection, config: Config | None) -> Plan:
        return plan_topk(problem, config)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return results[1:], ()

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor]:
        indices, grad = saved[0].long(), grads[0]
        if self.has_windows:
            if self.input.shape and self.k > self.n:
                indices, grad = (each.narrow(self.dim, 0, self.n) for each in (indices, grad))
            grad, indices = grad.masked_fill(indices < 0, 0), self._with_free_columns(indices)
        return (scatter_into_zeros(grad, self.dim, indices, self.input.shape, True),)

    def _with_free_columns(self, indices: Tensor) -> Tensor:
        """A row that cannot fill its places gave all its elements, so the columns that follow those are free."""
        places = torch.ones_like(indices).cumsum(self.dim) - 1
        if self.starts and self.input.shape and self.k and self.n:
            first = indices.where(indices >= 0, self.n).amin(self.dim, keepdim=True)
            places = (places + first) % self.n
        return torch.where(indices < 0, places, indices)

    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        indices = saved[0].long()
        with carrying_tangents():
            if not self.has_windows:
                return (tangents[0].gather(self.dim, indices),)
            if not self.n:
                return (tangents[0].new_zeros(indices.shape),)
            return (tangents[0].gather(self.dim, indices.clamp(min=0)).masked_fill(indices < 0, 0),)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "Topk":
        for name in ("lengths", "starts"):
            fields[name] = contiguous(without(first.shape, fields["dim"]), torch.int64) if fields[name] else None
        fields["index_dtype"] = torch.int32 if fields.pop("int32") else torch.int64
        return cls(first, **fields)

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        """Causal. With starts, four sequences are packed into a row."""
        ends = data.causal_lengths(without(first.shape, self.dim), self.n, first.device) if self.has_windows else 0
        each = ceil_div(self.n, 4)
        starts = (ends - 1) // each * each if self.starts else 0
        return [self.lengths and ends - starts, self.starts and starts]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        input, *window = inputs
        ranked = input.abs() if self.by == "abs" else input
        if self.has_windows:
            positions = torch.arange(self.n, device=input.device).view(
                -1, *[1] * (input.ndim - 1 - self.dim % input.ndim)
            )
            is_outside = reference.outside(positions.expand(input.shape), self.dim, *window)
            ranked = ranked.masked_fill(is_outside, reference.unfilled_value(input.dtype, self.largest, "value"))
        values, indices = torch.topk(ranked, min(self.k, self.n), self.dim, self.largest, self.sorted)
        if self.by == "abs":
            values = input.gather(self.dim, indices)
        if self.has_windows:
            indices = indices.masked_fill(reference.outside(indices, self.dim, *window), -1)
        return values, indices.to(self.index_dtype)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        values, indices = super().expected(inputs[0].detach(), *inputs[1:])
        if inputs[0].requires_grad:  # the reference copies bits, which have no gradient
            values = inputs[0].gather(self.dim, indices.long().clamp(min=0)).where(indices >= 0, values)
        return values, indices


# The backward pass of `torch.topk`: differentiable, and in place wherever a transform allows that.
scatter_into_zeros = torch.ops.aten.value_selecting_reduction_backward.default
