"""What the descriptions of all ops on ranks share."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from triton_ops.core.checks import (
    INTEGER_DTYPES,
    REAL_DTYPES,
    as_bool,
    as_int,
    check_dim,
    check_dtype,
    check_for_each_row,
    check_tensor,
)
from triton_ops.core.compat import is_known, require
from triton_ops.core.tensors import TensorSpec, contiguous, rows_of, without
from triton_ops.kernels.topk.order import Order
from triton_ops.ops.thresholds.configs import Ranks
from triton_ops.ops.thresholds.reference import SMALLEST
from triton_ops.ops.thresholds.space import RANKS
from triton_ops.tuning.tunable import Tunable


def as_rows(function: str, input: Tensor, dim: Any, keepdim: Any) -> tuple[Tensor, int]:
    """A tensor with at least one dimension, and the one to select along. With no `dim`, that has all elements."""
    check_tensor(function, "input", input)
    as_bool(function, "keepdim", keepdim)
    if dim is None:
        return (input if input.ndim == 1 else input.reshape(-1)), 0
    check_dim(function, "input", input.ndim, dim := as_int(function, "dim", dim))
    return (input, dim % input.ndim) if input.ndim else (input[None], 0)


class Ranked(Tunable):
    """Its results keep `dim`, which the public function may then drop."""

    input: TensorSpec
    dim: int

    family, space, depends_on_data = "thresholds", RANKS, True
    dtypes: ClassVar[tuple[torch.dtype, ...]] = REAL_DTYPES
    empty_error: ClassVar[type[Exception]] = IndexError  # as in torch

    @property
    def n(self) -> int:
        return self.input.shape[self.dim]

    def check_input(self) -> None:
        check_dtype(self.function, "input", self.input.dtype, self.dtypes)
        check_dim(self.function, "input", len(self.input.shape), self.dim)
        if not self.input.shape:
            raise RuntimeError(f"{self.function}: input must have a dimension to choose along, but it is 0-d")
        if is_known(self.n == 0):
            raise self.empty_error(f"{self.function}: input has no elements along dim {self.dim} to choose from")
        require(self.n > 0)

    def check_ks(self, function: str, ks: TensorSpec) -> None:
        check_dtype(function, "k", ks.dtype, INTEGER_DTYPES)
        check_for_each_row(function, "k", ks, "input", without(self.input.shape, self.dim))

    def found(self, count: int = 1, dtype: torch.dtype | None = None) -> TensorSpec:
        """So many values for each row, or indices."""
        shape = list(self.input.shape)
        shape[self.dim] = count
        return contiguous(shape, dtype or self.input.dtype)

    def ranks(self, multiprocessors: int, count: int = 1, order: Order = SMALLEST, **wanted: Any) -> Ranks:
        src, dst = rows_of(self.input, self.dim), rows_of(self.found(count), self.dim, like=self.input, wide=False)
        return Ranks(self.input.dtype, src, dst, order, multiprocessors, **wanted)

    def beside(self, per_row: Tensor) -> Tensor:
        """A tensor with a value for each row, with an axis at `dim`."""
        return per_row.expand(without(self.input.shape, self.dim)).unsqueeze(self.dim)
