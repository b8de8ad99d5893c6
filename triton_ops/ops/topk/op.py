"""`topk`."""

from collections.abc import Sequence
from dataclasses import replace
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
from triton_ops.core.op import Operands, Saved, one_of, per_row, rows
from triton_ops.core.out import check_out_pair, write_out
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, one_for_each_row, rows_of, without
from triton_ops.kernels.topk.order import Order
from triton_ops.ops.topk import reference
from triton_ops.ops.topk.configs import Config, Lengths, Selection
from triton_ops.ops.topk.planning import plan_topk
from triton_ops.ops.topk.space import TOPK
from triton_ops.tuning import data
from triton_ops.tuning.notation import DIM, K, Word, switch
from triton_ops.tuning.tunable import Tunable

RANKINGS = ("value", "abs")
BY = Word("by", "value or abs.", RANKINGS)
SMALLEST, UNSORTED = switch("smallest", "largest=False.", "largest"), switch("unsorted", "sorted=False.", "sorted")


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
) -> torch.return_types.topk:
    """The `k` largest elements along `dim`, or the smallest, as `(values, indices)`.

    Takes the arguments of `torch.topk`, and fixes what that leaves open. The result is the first k of a stable sort:
    ties go to the lowest index, every NaN ranks above +inf, and -0.0 ties with 0.0. Values keep the input's bits.

    Args:
        input: A dense float or integer tensor of any rank and strides.
        k: How many elements to take, from 0 to the size of `dim`.
        dim: The dimension to select along.
        largest: Whether to take the largest elements rather than the smallest.
        sorted: True puts the best first. False gives the same elements in ascending index order.
        out: Tensors to receive the values and the int64 indices. They are resized if need be.
        by: "value", or "abs" to rank by magnitude. The values keep their signs.
        lengths: An integer for each row, which limits it to its first elements; the rest are not read. The places that
            a short row cannot fill come last, and hold index -1 and the worst value (-inf for the largest floats).
    """
    if out is not None:
        check_out_pair("topk", out, input)
    result = call(Topk, (input, lengths), (k, dim, largest, sorted, by))
    return torch.return_types.topk(result if out is None else write_out("topk", result, out))


def winners_shape(function: str, name: str, input: TensorSpec, k: int, dim: int) -> list[int]:
    """Each check raises the kind of exception that `torch.topk` does."""
    check_dtype(function, name, input.dtype, REAL_DTYPES)
    check_dim(function, name, len(input.shape), dim)
    shape, rank = input.shape, max(len(input.shape), 1)
    n = shape[dim] if shape else 1
    expected = "expected 0 <= k <= n, and {} has n = {} elements along dim {}"
    for holds in (k >= 0, k <= n):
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

    name = family = "topk"
    schema = (
        "(Tensor input, SymInt k, int dim, bool largest, bool sorted, str by='value', Tensor? lengths=None)"
        " -> (Tensor values, Tensor indices)"
    )
    space, depends_on_data = TOPK, True
    words = (K, DIM, BY, SMALLEST, UNSORTED, switch("lengths", "with a length for each row."))

    def outputs(self) -> list[TensorSpec]:
        shape = winners_shape(self.name, "input", self.input, self.k, self.dim)
        if self.lengths:
            check_dtype(self.name, "lengths", self.lengths.dtype, INTEGER_DTYPES)
            check_for_each_row(self.name, "lengths", self.lengths, "input", without(self.input.shape, self.dim))
        return [contiguous(shape, self.input.dtype), contiguous(shape, torch.int64)]

    def is_vacuous(self) -> bool:
        return 0 in self.result.shape

    def takes_config(self) -> bool:
        return bool(self.input.shape)

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        return reference.topk(operands[0], self.k, self.dim, self.largest, self.sorted, self.by, operands[1])

    def problem(self, gpu: Gpu) -> Selection:
        return self.selection(gpu.multiprocessors)

    def selection(self, multiprocessors: int) -> Selection:
        if not self.input.shape:  # one row of one element, which torch gives back even for k = 0
            return replace(self, input=self.input._replace(shape=(1,), strides=(1,)), k=1).selection(multiprocessors)
        src, dst = rows_of(self.input, self.dim), rows_of(self.result, self.dim, like=self.input, wide=False)
        lengths = self.lengths and Lengths(self.lengths.dtype, one_for_each_row(self.lengths, self.input, self.dim))
        order = Order(self.largest, self.by == "abs")
        return Selection(self.input.dtype, src, dst, order, self.sorted, multiprocessors, lengths or None)

    def plan(self, problem: Selection, config: Config | None) -> Plan:
        return plan_topk(problem, config)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return results[1:], ()

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor]:
        (indices,), grad = saved, grads[0]
        if self.lengths:
            # A row that cannot fill its places gave all its elements, so the column of such a place's number is free.
            grad, places = grad.masked_fill(indices < 0, 0), torch.ones_like(indices).cumsum(self.dim) - 1
            indices = torch.where(indices < 0, places, indices)
        return (scatter_into_zeros(grad, self.dim, indices, self.input.shape, True),)

    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        (indices,) = saved
        with carrying_tangents():
            if self.lengths:
                return (tangents[0].gather(self.dim, indices.clamp(min=0)).masked_fill(indices < 0, 0),)
            return (tangents[0].gather(self.dim, indices),)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "Topk":
        has_lengths = fields.pop("lengths")
        return cls(
            first,
            **fields,
            lengths=contiguous(without(first.shape, fields["dim"]), torch.int64) if has_lengths else None,
        )

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [self.lengths and data.causal_lengths(self.lengths.shape, first.shape[self.dim], first.device)]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        input, lengths = inputs
        ranked = input.abs() if self.by == "abs" else input
        if self.lengths:
            lengths = lengths.unsqueeze(self.dim)
            positions = torch.arange(input.shape[self.dim], device=input.device)
            outside = positions.view(-1, *[1] * (input.ndim - 1 - self.dim % input.ndim)) >= lengths
            ranked = ranked.masked_fill(outside, reference.unfilled_value(input.dtype, self.largest, "value"))
        values, indices = torch.topk(ranked, self.k, self.dim, self.largest, self.sorted)
        if self.by == "abs":
            values = input.gather(self.dim, indices)
        return values, indices.masked_fill(indices >= lengths, -1) if self.lengths else indices

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        values, indices = super().expected(inputs[0].detach(), inputs[1])
        if inputs[0].requires_grad:  # the reference copies bits, which have no gradient
            values = inputs[0].gather(self.dim, indices.clamp(min=0)).where(indices >= 0, values)
        return values, indices


# The backward pass of `torch.topk`: differentiable, and in place wherever a transform allows that.
scatter_into_zeros = torch.ops.aten.value_selecting_reduction_backward.default
