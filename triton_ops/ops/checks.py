"""Checks that every op makes. Each names the function and the argument, and raises the kind that torch would."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch

from triton_ops.configs.notation import dtype_name
from triton_ops.ops.memory import PLAIN_TYPES
from triton_ops.ops.symbol import Symbol

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
REAL_DTYPES = (*FLOAT_DTYPES, *INTEGER_DTYPES)
ELEMENTWISE_DTYPES = (torch.bool, *REAL_DTYPES)
NUMBER_TYPES = frozenset((float, int, bool))
SYMBOLIC_TYPES = {torch.SymFloat: float, torch.SymInt: int, torch.SymBool: bool}


def as_int(function: str, name: str, value: Any) -> Any:
    """An int, from anything that torch takes for one; a symbolic size stays symbolic."""
    if isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{function}: {name} must be an int, not {type(value).__name__}")
    return operator.index(value)


def as_number(function: str, name: str, value: Any, wanted: str = "a Python number") -> Any:
    """From NumPy's scalars and subclasses of Python's too. A tensor is refused: reading it would synchronise."""
    if type(value) in NUMBER_TYPES or type(value) in SYMBOLIC_TYPES:
        return value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{function}: {name} must be {wanted}, not {type(value).__name__}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def as_operand(function: str, name: str, value: Any) -> Any:
    """Of an elementwise op."""
    if isinstance(value, torch.Tensor):
        check_dense(function, name, value)
        return value
    if isinstance(value, complex):
        raise NotImplementedError(f"{function}: {name} is complex, and only real numbers are supported")
    return as_number(function, name, value, wanted="a Tensor or a number")


def check_bool(function: str, name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{function}: {name} must be a bool, not {type(value).__name__}")


def check_choice(function: str, name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{function}: {name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_tensor(function: str, name: str, value: object) -> None:
    if type(value) not in PLAIN_TYPES and isinstance(value, Symbol | torch.fx.Proxy):
        raise NotImplementedError(f"fuse does not support {function}, nor does torch.fx. Do it outside the function")
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{function}: {name} must be a Tensor, not {type(value).__name__}")
    check_dense(function, name, value)


def check_beside(function: str, name: str, tensor: object, first_name: str, first: torch.Tensor) -> None:
    """Copying a further tensor to the device of the first would synchronise, so that is left to the caller."""
    check_tensor(function, name, tensor)
    if isinstance(tensor, torch.Tensor) and tensor.device != first.device:
        raise RuntimeError(f"{function}: {name} is on {tensor.device}, but {first_name} is on {first.device}")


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
