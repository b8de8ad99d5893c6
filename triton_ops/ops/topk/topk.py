"""`topk`."""

from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import INTEGER_DTYPES, REAL_DTYPES, check_dim, check_dtype, check_for_each_row
from triton_ops.core.compat import carrying_tangents, require
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Named, Run, one_of, per_row, rows
from triton_ops.core.out import check_out_pair, write_out
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, one_for_each_row, rows_of, without
from triton_ops.device.keys import Order
from triton_ops.ops.topk import reference
from triton_ops.ops.topk.arguments import TopkBuffers
from triton_ops.ops.topk.configs import Config
from triton_ops.ops.topk.heuristic import choose_config
from triton_ops.ops.topk.plan import plan_topk
from triton_ops.ops.topk.problem import Selection
from triton_ops.ops.topk.space import TOPK
from triton_ops.tuning.tunable import Tunable

RANKINGS = ("value", "abs")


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
        lengths: An integer for each row, which limits it to so many elements; the rest are not read. The positions that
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

    name, result_names = "topk", ("values", "indices")
    schema = (
        "(Tensor input, SymInt k, int dim, bool largest, bool sorted, str by='value', Tensor? lengths=None,"
        " Tensor? starts=None, ScalarType? index_dtype=None) -> (Tensor values, Tensor indices)"
    )
    space = TOPK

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
        may_exceed = self.has_windows and bool(self.input.shape)
        shape = winners_shape(self.name, "input", self.input, self.k, self.dim, may_exceed)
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
        """Rows with no elements have nothing to select, but may still have positions to mark as unfilled."""
        return super().bind() if self.is_vacuous() or self.n else self.reference

    def reference(self, input: Tensor, lengths: Any = None, starts: Any = None) -> Sequence[Tensor]:
        values, indices = reference.topk(input, self.k, self.dim, self.largest, self.sorted, self.by, lengths, starts)
        return values, indices.to(self.index_dtype or torch.int64)

    def problem(self, gpu: Gpu) -> Selection:
        return replace(self.selection(gpu.multiprocessors), largest_cluster=gpu.largest_cluster)

    def selection(self, multiprocessors: int) -> Selection:
        if not self.input.shape:  # one row of one element, which torch gives back even for k = 0
            return replace(self, input=self.input._replace(shape=(1,), strides=(1,)), k=1).selection(multiprocessors)
        src = rows_of(self.input, self.dim, wide=not self.starts)
        dst = rows_of(self.result, self.dim, like=self.input, wide=False)._replace(length=min(self.k, self.n))
        lengths, starts = (x and one_for_each_row(x, self.input, self.dim) for x in (self.lengths, self.starts))
        order, results = Order(self.largest, self.by == "abs"), (self.index_dtype or torch.int64, self.k - dst.length)
        rows = (self.input.dtype, src, dst, order, self.sorted, multiprocessors, lengths, starts)
        return Selection(*rows, *results, is_input_aligned=not self.input.offset)

    def plan(self, problem: Selection, config: Config | None) -> Plan:
        buffers = TopkBuffers(self.buffer("input", problem.src), **self.pointers("values", "indices", "lengths"))
        return plan_topk(problem, config or choose_config(problem), buffers, self.buffer("starts"))

    def saved(self) -> Sequence[str | None]:
        return ("indices",)

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor]:
        indices, grad = saved.indices.long(), grads.values
        if self.has_windows:
            if self.input.shape and self.k > self.n:
                indices, grad = (each.narrow(self.dim, 0, self.n) for each in (indices, grad))
            grad, indices = grad.masked_fill(indices < 0, 0), self._with_free_columns(indices)
        return (scatter_into_zeros(grad, self.dim, indices, self.input.shape, True),)

    def _with_free_columns(self, indices: Tensor) -> Tensor:
        """A row that cannot fill its positions gave all its elements, so the columns that follow those are free."""
        positions = torch.ones_like(indices).cumsum(self.dim) - 1
        if self.starts and self.input.shape and self.k and self.n:
            first = indices.where(indices >= 0, self.n).amin(self.dim, keepdim=True)
            positions = (positions + first) % self.n
        return torch.where(indices < 0, positions, indices)

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor]:
        indices = saved.indices.long()
        with carrying_tangents():
            if not self.has_windows:
                return (tangents.input.gather(self.dim, indices),)
            if not self.n:
                return (tangents.input.new_zeros(indices.shape),)
            return (tangents.input.gather(self.dim, indices.clamp(min=0)).masked_fill(indices < 0, 0),)


# The backward pass of `torch.topk`: differentiable, and in place wherever a transform allows that.
scatter_into_zeros = torch.ops.aten.value_selecting_reduction_backward.default
