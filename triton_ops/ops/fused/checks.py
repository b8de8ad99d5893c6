"""Checks that the training ops share."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from triton_ops.configs.notation import TensorSpec
from triton_ops.ops.checks import check_dtype


def as_number(function: str, name: str, value: Any) -> Any:
    """A Python number, from NumPy's too. A tensor is refused, because reading it would synchronise."""
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        return value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{function}: {name} must be a Python number, not {type(value).__name__}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def check_has_rows(function: str, name: str, tensor: TensorSpec, dtypes: Sequence[torch.dtype]) -> None:
    check_dtype(function, name, tensor.dtype, dtypes)
    if not tensor.shape:
        raise RuntimeError(f"{function}: {name} must have a dimension to choose along, but it is 0-d")


def check_leading(function: str, name: str, tensor: TensorSpec, of_name: str, of: TensorSpec, trailing: int) -> None:
    """`tensor` has a row of `trailing` dimensions for each row of `of`."""
    leading = of.shape[:-1]
    if len(tensor.shape) != len(leading) + trailing or tensor.shape[: len(leading)] != leading:
        wanted = ", ".join([*map(str, leading), *["any"] * trailing])
        raise RuntimeError(
            f"{function}: {name} has shape {list(tensor.shape)}, but {of_name} {list(of.shape)} need [{wanted}]"
        )
