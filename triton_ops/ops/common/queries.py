"""What the indexer and attention share: queries with heads that each see a window of their batch's keys."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core import checks
from triton_ops.core.batching import describe_sample, with_rank
from triton_ops.core.compat import require
from triton_ops.core.entry import through_dispatcher
from triton_ops.core.gpu import Gpu
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Op, Operands, Options, Role
from triton_ops.core.tensors import Rows, TensorSpec, broadcast_strides, contiguous, in_order, one_for_each_row
from triton_ops.ops.common.matmul import MATMUL_DTYPES, autocast_dtype

MOST_KEYS = 2**28
_MOST_CHUNKS = 2**14  # in one plan, which lists the steps of each


def under_autocast(*factors: Any) -> Sequence[Any]:
    """Casts the factors as `F.linear` would."""
    if not (dtype := autocast_dtype(factors[0])):
        return factors
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype in MATMUL_DTYPES else x for x in factors]


class OverKeys(Op):
    query: TensorSpec
    key: TensorSpec
    starts: TensorSpec | None
    lengths: TensorSpec | None
    key_mask: TensorSpec | None
    block: int

    @property
    def own_dims(self) -> Mapping[str, int]:
        """How many dimensions of each operand follow the leading ones."""
        raise NotImplementedError

    @property
    def leading(self) -> tuple[int, ...]:
        """The dimensions before the queries."""
        return self.query.shape[:-3]

    @property
    def n(self) -> int:
        return self.key.shape[-self.own_dims["key"]]

    def check_like_query(self, name: str) -> None:
        checks.check_dtype(self.name, name, dtype := self.spec(name).dtype, MATMUL_DTYPES)
        if dtype != self.query.dtype:
            cause = f"{name} has dtype {dtype}, but query has {self.query.dtype}"
            raise RuntimeError(f"{self.name}: {cause}. Outside autocast they must be the same")

    def check_factors(self, key_shape: str) -> None:
        for name in ("query", "key"):
            self.check_like_query(name)
        for name, shape in (("query", "queries, heads, d"), ("key", key_shape)):
            if len(given := self.spec(name).shape) < self.own_dims[name]:
                raise RuntimeError(f"{self.name}: {name} must have shape (..., {shape}), not {list(given)}")
        self.check_for_each_batch("key", self.query.shape[-1:], f"query has width {self.query.shape[-1]}")
        require(self.n <= MOST_KEYS, lambda: f"{self.name}: key has {self.n} keys, and the limit is 2**28")

    def check_visibility(self) -> None:
        for name in ("starts", "lengths"):
            if spec := self.spec(name):
                checks.check_dtype(self.name, name, spec.dtype, checks.INTEGER_DTYPES)
                checks.check_for_each_row(self.name, name, spec, "query", self.query.shape[:-2])
        if self.key_mask:
            checks.check_dtype(self.name, "key_mask", self.key_mask.dtype, (torch.bool,))
            self.check_for_each_batch("key_mask", (self.n,), f"key has {self.n} keys")
        if self.block < 1:
            raise ValueError(f"{self.name}: block must be at least 1, but it is {self.block}")

    def check_for_each_batch(self, name: str, last_sizes: Sequence[int], reason: str) -> None:
        shape, count = self.spec(name).shape, self.own_dims[name]
        if len(shape) < count or not all(map(checks.can_be_equal, shape[-len(last_sizes) :], last_sizes)):
            raise RuntimeError(f"{self.name}: {name} has shape {list(shape)}, but {reason}")
        if not checks.broadcasts_to(shape[:-count], self.leading):
            raise RuntimeError(
                f"{self.name}: {name} has shape {list(shape)}, whose leading dimensions do not broadcast to "
                f"{list(self.leading)}, those of query {list(self.query.shape)}"
            )

    def visibility_arguments(self) -> dict[str, Any]:
        each_query = contiguous((*self.query.shape[:-2], 1), torch.int64)
        return {
            **self.pointers("starts", "lengths", "key_mask"),
            **{
                name: self.spec(name) and one_for_each_row(self.spec(name), each_query)
                for name in ("starts", "lengths")
            },
            "masks": self.key_mask and batch_rows(self.key_mask, 1, self.leading),
        }

    def chunk_starts(self, total: int, size: int) -> range:
        if ceil_div(total, size) > _MOST_CHUNKS:
            raise RuntimeError(
                f"{self.function}: query is too large: its shape {list(self.query.shape)} against {self.n} keys needs "
                f"more than {_MOST_CHUNKS} chunks. Pass fewer queries in a call"
            )
        return range(0, total, size)


def as_leading_dimension(
    op: type[OverKeys], operands: Operands, dims: Sequence[int | None], options: Options, batch_size: int
) -> Any:
    """The rule for `vmap`: the batch becomes one more leading dimension, over which what is not batched broadcasts."""
    sample, given = describe_sample(op, operands, dims, options), []
    outputs = sample.outputs()
    for x, dim, each in zip(operands, dims, op.operand_parameters, strict=True):
        if dim is not None:
            x = with_rank(x.movedim(dim, 0), 1 + len(sample.leading) + sample.own_dims[each.name])
        elif x is not None and each.role is Role.ROWS:
            x = x.expand(batch_size, *x.shape)
        given.append(x)
    return through_dispatcher(op, given, options), (0,) * len(outputs)


def batch_rows(tensor: TensorSpec, own_dims: int, leading: Sequence[int], vector: int = 1) -> Rows:
    """The first row of each batch, in a tensor whose dimensions before its `own_dims` broadcast to `leading`."""
    strides = broadcast_strides(tensor.shape[:-own_dims], tensor.strides[:-own_dims], leading)
    return in_order(TensorSpec((*leading, tensor.shape[-1]), (*strides, tensor.strides[-1]), tensor.dtype), vector)


def in_whole_waves(programs: int, total: int, gpu: Gpu) -> int:
    """Rounds a chunk's `programs` down to as many for each multiprocessor, unless it is the only chunk."""
    return programs - programs % gpu.multiprocessors * (gpu.multiprocessors < programs < total)
