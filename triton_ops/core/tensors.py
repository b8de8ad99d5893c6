"""What a plan knows of a tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from triton_ops.core.device import INTERPRETED
from triton_ops.core.plan import Buffer
from triton_ops.core.rows import VECTOR_BYTES, Rows, rows_along
from triton_ops.core.strides import broadcast_strides, row_major


class TensorSpec(NamedTuple):
    """A tensor without its values. Sizes may be symbolic."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0  # elements past a 16-byte boundary
    device: torch.device = torch.device("cpu" if INTERPRETED else "meta")  # either is planned for as a GPU is
    requires_grad: bool = False

    @property
    def extent(self) -> int:
        """Elements from that boundary to the tensor's end."""
        if 0 in self.shape:
            return self.offset
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    def empty(self, device: torch.device) -> torch.Tensor:
        if self.offset:
            return torch.empty(self.extent, dtype=self.dtype, device=device).as_strided(*self[:2], self.offset)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def spec_of(tensor: torch.Tensor, requires_grad: bool = False) -> TensorSpec:
    """Of a tensor that may have no address."""
    return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, 0, tensor.device, requires_grad)


def contiguous(shape: Sequence[int], dtype: torch.dtype) -> TensorSpec:
    return TensorSpec(tuple(shape), row_major(shape), dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def signed_like(dtype: torch.dtype) -> torch.dtype:
    """The signed integer dtype of the same width."""
    return {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers, on which no operation can alter a NaN or confuse the two zeros."""
    return tensor.view(signed_like(tensor.dtype))


def rows_of(tensor: TensorSpec, dim: int = -1, like: TensorSpec | None = None, wide: bool = True) -> Rows:
    """The rows along `dim`, numbered as those of `like` are.

    Only `wide` rows get 16-byte accesses. Rows of k elements go without, so that k does not select a compilation.
    """
    vector = VECTOR_BYTES // tensor.dtype.itemsize if wide and not tensor.offset else 1
    return rows_along(tensor.shape, tensor.strides, dim % len(tensor.shape), (like or tensor).strides, vector)


def one_for_each_row(tensor: TensorSpec, like: TensorSpec, dim: int = -1) -> Rows:
    """A tensor that broadcasts to `like` without `dim`, as rows of one element."""
    shape = without(like.shape, dim)
    strides = broadcast_strides(tensor.shape, tensor.strides, shape)
    shape.insert(dim % len(like.shape), 1)
    strides.insert(dim % len(like.shape), 1)
    return rows_of(TensorSpec(tuple(shape), tuple(strides), tensor.dtype), dim, like, wide=False)


def without(shape: Sequence[Any], dim: int) -> list[Any]:
    return [size for axis, size in enumerate(shape) if axis != dim % len(shape)]


def buffer_of(dtype: torch.dtype, operand: int | None, rows: Rows | None = None) -> Buffer:
    """The call's operand at this position, with the alignment that its `rows` count on."""
    return Buffer(dtype, operand, alignment=VECTOR_BYTES if rows and rows.is_aligned else 0)
