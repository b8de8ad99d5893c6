"""From a tensor to what a plan knows of it."""

from collections.abc import Sequence

import torch

from triton_ops.configs.notation import TensorSpec
from triton_ops.runtime.plan import Buffer
from triton_ops.runtime.rows import VECTOR_BYTES, Rows, rows_along
from triton_ops.runtime.strides import broadcast_strides


def spec_of(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, aligned: bool = True) -> TensorSpec:
    """All misalignments have the same plan."""
    return TensorSpec(tuple(shape), tuple(strides), dtype, offset=0 if aligned else 1)


def rows_of(tensor: TensorSpec, dim: int = -1, like: TensorSpec | None = None, wide: bool = True) -> Rows:
    """The rows along `dim`, numbered as those of `like` are.

    Only `wide` rows get 16-byte accesses. Rows of k elements go without, so that k does not select a compilation.
    """
    vector = VECTOR_BYTES // tensor.dtype.itemsize if wide and not tensor.offset else 1
    return rows_along(tensor.shape, tensor.strides, dim % len(tensor.shape), (like or tensor).strides, vector)


def one_for_each_row(tensor: TensorSpec, like: TensorSpec, dim: int = -1) -> Rows:
    """A tensor that broadcasts to `like` without `dim`, as rows of one element."""
    shape = list(like.shape)
    del shape[dim]
    strides = broadcast_strides(tensor.shape, tensor.strides, shape)
    shape.insert(dim % len(like.shape), 1)
    strides.insert(dim % len(like.shape), 1)
    return rows_of(spec_of(shape, strides, tensor.dtype), dim, like, wide=False)


def buffer_of(dtype: torch.dtype, operand: int | None, rows: Rows | None = None) -> Buffer:
    """The call's operand at this position, with the alignment that its `rows` count on."""
    return Buffer(dtype, operand, alignment=VECTOR_BYTES if rows and rows.is_aligned else 0)
