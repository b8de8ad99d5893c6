"""What the cases of all matmuls with a table share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.entry import call
from triton_ops.core.registration import REGISTRY
from triton_ops.core.tensors import TensorSpec, contiguous, rows_of
from triton_ops.ops.common.matmul import Matmul
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.notation import MAX_ELEMENTS, Flag, K, switch

N = Flag("n", "the rows of the table.", None, is_required=True)
FLOAT32_TABLE = switch("float32-table", "a float32 table under autocast to --dtype.")
TABLE_FLAGS = (K, N, FLOAT32_TABLE)
TRANSPOSED = switch("transposed", "with the table's columns contiguous.")


def table_from(first: TensorSpec, n: int, float32_table: bool, transposed: bool = False) -> tuple[TensorSpec, Any]:
    """The table that the flags describe, and the option `autocast`."""
    if float32_table and first.dtype == torch.float32:
        raise ValueError("--float32-table needs --dtype bfloat16 or float16")
    if n * first.shape[-1] > MAX_ELEMENTS:
        raise ValueError(f"--n {n} is too large: the limit of a table is 2**40 elements")
    table = contiguous((n, first.shape[-1]), torch.float32 if float32_table else first.dtype)
    return table._replace(strides=(1, n)) if transposed else table, first.dtype if float32_table else None


def is_same_sum(result: Tensor, expected: Tensor, rounding: torch.dtype) -> bool:
    """Allows one rounding, and float32's error in another order, which goes with the terms and not with their sum."""
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return False
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(result, expected, torch.finfo(rounding).eps, 1e-5 * scale, equal_nan=True)


class MatmulCase(OpCase, Matmul):
    family = "products"

    @property
    def float32_table(self) -> bool:
        return self.table_spec.dtype == torch.float32 != self.dtype

    @property
    def transposed(self) -> bool:
        return rows_of(self.table_spec).lie_across

    @property
    def shown(self) -> TensorSpec:
        return contiguous((math.prod(self.leading), self.table_spec.shape[-1]), self.dtype)

    def spelled(self, flag: Flag) -> str:
        return flag.spelled(self.table_spec.shape[0]) if flag.field == "n" else super().spelled(flag)

    @property
    def elements(self) -> int:
        return max(math.prod(self.table_spec.shape), math.prod(self.shown.shape) * self.k)  # type: ignore[attr-defined]

    @property
    def differentiated(self) -> Sequence[int]:
        return [at for at in self.differentiable_positions(self.options) if self.spec(self.operand_names[at])]

    def ours(self, *inputs: Any, **_: Any) -> Sequence[Any]:
        return call(REGISTRY[self.name], inputs, self.options)

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return is_same_sum(result, expected, result.dtype)

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        return is_same_sum(result, expected, self.dtype)
