"""What the matmuls with a table share: autocast and their checks.

An op's option `autocast` is the dtype to which its factors are rounded as they are read. With None they must all have
one dtype. Either way that is the matmul's `dtype`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from triton_ops.core.checks import can_be_equal, check_dtype, check_has_rows, check_index_range
from triton_ops.core.compat import require
from triton_ops.core.op import Run
from triton_ops.core.tensors import TensorSpec
from triton_ops.tuning.tunable import Tunable

MATMUL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def autocast_dtype(first: object) -> torch.dtype | None:
    if not isinstance(first, Tensor) or not (first.is_cuda or first.is_cpu):
        return None
    kind = "cuda" if first.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


class Matmul(Tunable):
    autocast: torch.dtype | None
    table_name: ClassVar[str]  # the operand of shape (n, d), or a stack of those

    @property
    def dtype(self) -> torch.dtype:
        return self.autocast or self.specs[0].dtype

    @functools.cached_property
    def table_spec(self) -> TensorSpec:
        return getattr(self, self.table_name)

    @property
    def leading(self) -> tuple[int, ...]:
        return self.specs[0].shape[:-1]

    def check_dtypes(self, names: Sequence[str]) -> None:
        """Checks the dtypes of the first operand and of these others."""
        check_has_rows(self.name, first := self.operand_names[0], self.specs[0], MATMUL_DTYPES)
        for name in names:
            if factor := getattr(self, name):
                check_dtype(self.name, self.argument(name), factor.dtype, MATMUL_DTYPES)
                if not self.autocast and factor.dtype != self.dtype:
                    raise RuntimeError(
                        f"{self.name}: {self.argument(name)} has dtype {factor.dtype}, but {first} has {self.dtype}. "
                        "Outside autocast they must be the same"
                    )

    def check_factors(self) -> None:
        first, n_and_d, bias = self.operand_names[0], self.table_spec.shape, getattr(self, "bias", None)
        self.check_dtypes([self.table_name, *["bias"] * bool(bias)])
        table = self.argument(self.table_name)
        if len(n_and_d) != 2:
            raise RuntimeError(f"{self.name}: {table} must have shape (n, d), but it has {list(n_and_d)}")
        if first == "input" and not can_be_equal(width := self.specs[0].shape[-1], n_and_d[1]):
            raise RuntimeError(
                f"{self.name}: input has width {width}, but {table} has shape {list(n_and_d)} and so width {n_and_d[1]}"
            )
        if bias and (len(bias.shape) != 1 or not can_be_equal(bias.shape[0], n_and_d[0])):
            raise RuntimeError(
                f"{self.name}: {self.argument('bias')} has shape {list(bias.shape)}, "
                f"but {table} {list(n_and_d)} needs [{n_and_d[0]}]"
            )

    def winners_shape(self, k: int) -> tuple[int, ...]:
        n, expected = self.table_spec.shape[0], "expected 0 <= k <= n, and weight has n = {} rows"
        for holds in (k >= 0, k <= n):
            require(holds, lambda: f"{self.name}: k = {k} is out of range: {expected.format(n)}")
        return (*self.leading, k)

    def as_float32(self, inputs: Sequence[Any]) -> list[Any]:
        """Rounds the factors to the matmul's dtype, once, so that a reference's gradients also add up in float32."""
        return [x.to(self.dtype).float() if x is not None and x.is_floating_point() else x for x in inputs]


class IndexedMatmul(Matmul):
    """A matmul whose caller chooses the table's rows. A negative index is padding, and one past the end a mistake."""

    index_name: ClassVar[str] = "indices"
    sums_slots: ClassVar[bool] = True  # whether a row of the result is one sum over all of the row's indices
    padding_past_end: ClassVar[int] = 0  # how many indices right after the table's end are padding too

    @property
    def first_invalid_index(self) -> int:
        return self.table_spec.shape[0] + self.padding_past_end

    def check_values(self, *operands: Any) -> None:
        table = self.argument(self.table_name)
        indices, limit = operands[self.position(self.index_name)], f"{table} has shape {list(self.table_spec.shape)}"
        check_index_range(self.name, self.index_name, indices, self.first_invalid_index, limit)

    def vacuous_results(self, *operands: Any) -> Sequence[Tensor | None]:
        """An index can be past the end of an empty table too."""
        results: Any = super().vacuous_results(*operands)
        is_mistake = operands[self.position(self.index_name)].long() >= self.first_invalid_index
        results[0].masked_fill_(is_mistake.any(-1, keepdim=True) if self.sums_slots else is_mistake, torch.nan)
        return results


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def following_tf32(bind: Callable[[], Run], dtype: torch.dtype) -> Run:
    """Binds a float32 call once for each TF32 setting, which may change between two calls that share a plan."""
    if dtype != torch.float32:
        return bind()
    runs = {allows_tf32(): bind()}

    def run(*operands: Any) -> Any:
        if (setting := allows_tf32()) not in runs:
            runs[setting] = bind()
        return runs[setting](*operands)

    return run
