"""Checks that the training ops share."""

from collections.abc import Sequence

import torch

from triton_ops.configs.notation import TensorSpec
from triton_ops.ops.checks import check_dtype
from triton_ops.ops.sizes import can_be_equal


def check_has_rows(function: str, name: str, tensor: TensorSpec, dtypes: Sequence[torch.dtype]) -> None:
    check_dtype(function, name, tensor.dtype, dtypes)
    if not tensor.shape:
        raise RuntimeError(f"{function}: {name} must have a dimension to choose along, but it is 0-d")


def check_leading(function: str, name: str, tensor: TensorSpec, of_name: str, of: TensorSpec, trailing: int) -> None:
    """`tensor` has a row of `trailing` dimensions for each row of `of`."""
    leading = of.shape[:-1]
    if len(tensor.shape) != len(leading) + trailing or not all(map(can_be_equal, tensor.shape, leading)):
        wanted = ", ".join([*map(str, leading), *["any"] * trailing])
        raise RuntimeError(
            f"{function}: {name} has shape {list(tensor.shape)}, but {of_name} {list(of.shape)} need [{wanted}]"
        )
