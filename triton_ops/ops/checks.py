"""Checks that every op makes. Each names the function and the argument, and raises the kind that torch would."""

from collections.abc import Sequence

import torch

from triton_ops.configs.notation import dtype_name

REAL_DTYPES = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
)


def check_dtype(function: str, name: str, dtype: torch.dtype, supported: Sequence[torch.dtype]) -> None:
    if dtype not in supported:
        names = ", ".join(map(dtype_name, supported))
        raise NotImplementedError(f"{function}: {name} has dtype {dtype}, which is not one of {names}")


def check_dense(function: str, name: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise NotImplementedError(f"{function}: {name} must be a dense tensor, but it is {kind}")


def check_device(function: str, name: str, device: torch.device) -> None:
    if device.type not in ("cuda", "cpu", "meta"):
        raise NotImplementedError(f"{function}: {name} must be on a CUDA or ROCm device or the CPU, not on {device}")
