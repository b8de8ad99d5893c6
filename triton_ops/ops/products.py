"""What the products with a table share: autocast, their checks, and their words on the command line.

An op's option `autocast` is the dtype to which its factors are rounded as they are read. With None they must all have
one dtype. Either way that is the product's `dtype`.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from triton_ops.core.checks import can_be_equal, check_dtype, check_has_rows, check_index_range
from triton_ops.core.compat import require
from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Options
from triton_ops.core.rows import VECTOR_BYTES, Rows, packed_rows, rows_along
from triton_ops.core.strides import row_major
from triton_ops.core.tensors import TensorSpec, contiguous, rows_of
from triton_ops.tuning.notation import MAX_ELEMENTS, K, Word, switch
from triton_ops.tuning.tunable import Tunable

PRODUCT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
N = Word("n", "the rows of the table.", None, is_required=True)
FLOAT32_TABLE = switch("float32-table", "a float32 table under autocast to --dtype.")
TABLE_WORDS = (K, N, FLOAT32_TABLE)
TRANSPOSED = switch("transposed", "with the table's columns contiguous.")


def autocast_dtype(first: object) -> torch.dtype | None:
    if not isinstance(first, Tensor) or not (first.is_cuda or first.is_cpu):
        return None
    kind = "cuda" if first.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def in_order(tensor: TensorSpec, vector: int = 1) -> Rows:
    """Its rows, numbered as they would be if it were contiguous."""
    return rows_along(tensor.shape, tensor.strides, len(tensor.shape) - 1, row_major(tensor.shape), vector)


def in_vectors(tensor: TensorSpec) -> Rows:
    """As `in_order`, with the widest accesses that its width and its strides allow."""
    vector = 1 if tensor.offset else VECTOR_BYTES // tensor.dtype.itemsize
    while vector > 1 and not in_order(tensor, vector).is_aligned:
        vector //= 2
    return in_order(tensor, vector)


def matrix_rows(total: int, length: int, dtype: torch.dtype) -> Rows:
    """Of a contiguous matrix that starts on a 16-byte boundary."""
    return packed_rows(total, length, VECTOR_BYTES // dtype.itemsize)


def table_from(first: TensorSpec, n: int, float32_table: bool, transposed: bool = False) -> tuple[TensorSpec, Any]:
    """The table that the words describe, and the option `autocast`."""
    if float32_table and first.dtype == torch.float32:
        raise ValueError("--float32-table needs --dtype bfloat16 or float16")
    if n * first.shape[-1] > MAX_ELEMENTS:
        raise ValueError(f"--n {n} is too large: the limit of a table is 2**40 elements")
    table = contiguous((n, first.shape[-1]), torch.float32 if float32_table else first.dtype)
    return table._replace(strides=(1, n)) if transposed else table, first.dtype if float32_table else None


class Product(Tunable):
    autocast: torch.dtype | None
    table_name: ClassVar[str]  # the operand of shape (n, d), or a stack of those
    factor_names: ClassVar[tuple[str, ...]] = ("values", "input", "weight", "table", "bias")  # these have gradients

    family = "products"

    @property
    def dtype(self) -> torch.dtype:
        return self.autocast or self.specs[0].dtype

    @property
    def table_spec(self) -> TensorSpec:
        return getattr(self, self.table_name)

    @property
    def leading(self) -> tuple[int, ...]:
        return self.specs[0].shape[:-1]

    def check_dtypes(self, names: Sequence[str]) -> None:
        """Of the first operand, and of these others."""
        check_has_rows(self.name, first := self.operand_names[0], self.specs[0], PRODUCT_DTYPES)
        for name in names:
            if factor := getattr(self, name):
                check_dtype(self.name, name, factor.dtype, PRODUCT_DTYPES)
                if not self.autocast and factor.dtype != self.dtype:
                    raise RuntimeError(
                        f"{self.name}: {name} has dtype {factor.dtype}, but {first} has {self.dtype}. "
                        "Outside autocast they must be the same"
                    )

    def check_factors(self) -> None:
        (first, *names), (n_and_d, bias) = self.operand_names, (self.table_spec.shape, getattr(self, "bias", None))
        self.check_dtypes([name for name in names if name in self.factor_names])
        if len(n_and_d) != 2:
            raise RuntimeError(f"{self.name}: {self.table_name} must have shape (n, d), but it has {list(n_and_d)}")
        if first == "input" and not can_be_equal(width := self.specs[0].shape[-1], n_and_d[1]):
            raise RuntimeError(
                f"{self.name}: input has width {width}, but weight has shape {list(n_and_d)} and so width {n_and_d[1]}"
            )
        if bias and (len(bias.shape) != 1 or not can_be_equal(bias.shape[0], n_and_d[0])):
            raise RuntimeError(
                f"{self.name}: bias has shape {list(bias.shape)}, but weight {list(n_and_d)} needs [{n_and_d[0]}]"
            )

    def winners_shape(self, k: int) -> tuple[int, ...]:
        n, expected = self.table_spec.shape[0], "expected 0 <= k <= n, and weight has n = {} rows"
        for holds in (k >= 0, k <= n):
            require(holds, lambda: f"{self.name}: k = {k} is out of range: {expected.format(n)}")
        return (*self.leading, k)

    @classmethod
    def differentiable(cls, operands: Operands, options: Options) -> Sequence[int]:
        return cls.positions_of(*cls.factor_names)

    # For the command line, sweeps and the benchmark.

    @property
    def float32_table(self) -> bool:
        return self.table_spec.dtype == torch.float32 != self.dtype

    @property
    def transposed(self) -> bool:
        return rows_of(self.table_spec).lie_across

    @property
    def shown(self) -> TensorSpec:
        return contiguous((math.prod(self.leading), self.table_spec.shape[-1]), self.dtype)

    def spelled(self, word: Word) -> str:
        return word.spelled(self.table_spec.shape[0]) if word.field == "n" else super().spelled(word)

    @property
    def elements(self) -> int:
        return max(math.prod(self.table_spec.shape), math.prod(self.shown.shape) * self.k)  # type: ignore[attr-defined]

    @property
    def differentiated(self) -> Sequence[int]:
        return [at for at in self.differentiable((), ()) if getattr(self, self.operand_names[at])]

    def ours(self, *inputs: Any) -> Sequence[Any]:
        return call(type(self), inputs, tuple([getattr(self, each.name) for each in self.option_parameters]))

    def as_float32(self, inputs: Sequence[Any]) -> list[Any]:
        """Rounded to the product's dtype, once, so that the gradients of a reference also add up in float32."""
        return [x.to(self.dtype).float() if x is not None and x.is_floating_point() else x for x in inputs]

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return is_same_sum(result, expected, result.dtype)

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        return is_same_sum(result, expected, self.dtype)


class IndexedProduct(Product):
    """A product whose caller chooses the table's rows. A negative index is padding, and one past the end a mistake."""

    index_name: ClassVar[str] = "indices"
    sums_slots: ClassVar[bool] = True  # whether a row of the result is one sum over all of the row's indices
    padding_past_end: ClassVar[int] = 0  # how many indices right after the table's end are padding too

    @property
    def first_invalid_index(self) -> int:
        return self.table_spec.shape[0] + self.padding_past_end

    def check_values(self, *operands: Any) -> None:
        table = next(each.argument for each in self.operand_parameters if each.name == self.table_name)
        indices, limit = self._indices_among(operands), f"{table} has shape {list(self.table_spec.shape)}"
        check_index_range(self.name, self.index_name, indices, self.first_invalid_index, limit)

    def vacuous_results(self, *operands: Any) -> Sequence[Tensor | None]:
        """An index can be past the end of an empty table too."""
        results: Any = super().vacuous_results(*operands)
        is_mistake = self._indices_among(operands).long() >= self.first_invalid_index
        results[0].masked_fill_(is_mistake.any(-1, keepdim=True) if self.sums_slots else is_mistake, torch.nan)
        return results

    def _indices_among(self, operands: Operands) -> Tensor:
        return operands[self.operand_names.index(self.index_name)]


def is_same_sum(result: Tensor, expected: Tensor, rounding: torch.dtype) -> bool:
    """But for one rounding, and float32's error in another order, which goes with the terms and not with their sum."""
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return False
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(result, expected, torch.finfo(rounding).eps, 1e-5 * scale, equal_nan=True)
