"""Checks that every op makes. Each names the function and the argument, and raises the kind that torch would."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch

from triton_ops.core.compat import is_known, require
from triton_ops.core.tensors import TensorSpec, dtype_name

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
REAL_DTYPES = (*FLOAT_DTYPES, *INTEGER_DTYPES)
ELEMENTWISE_DTYPES = (torch.bool, *REAL_DTYPES)
NUMBER_TYPES = frozenset((float, int, bool))
SYMBOLIC_TYPES = {torch.SymFloat: float, torch.SymInt: int, torch.SymBool: bool}
_FLOAT32_MAX = torch.finfo(torch.float32).max


def is_concrete_int(value: Any) -> bool:
    """To Dynamo a symbolic size is an int too, and comparing it would add a guard."""
    return type(value) is int and not torch.compiler.is_dynamo_compiling()


def as_int(function: str, name: str, value: Any) -> Any:
    """An int, from anything that torch takes for one; a symbolic size stays symbolic."""
    is_int = isinstance(value, int | torch.SymInt)
    if isinstance(value, bool) or not (is_int or hasattr(value, "__index__")):
        raise TypeError(f"{function}: {name} must be an int, not {type(value).__name__}")
    if not is_int:
        try:
            value = operator.index(value)
        except TypeError:  # every tensor and array has that method
            kind = f"{type(value).__name__} of dtype {value.dtype} and shape {list(value.shape)}"
            raise TypeError(f"{function}: {name} must be an int, not a {kind}") from None
    if is_concrete_int(value) and not -(2**63) <= value < 2**63:
        raise ValueError(f"{function}: {name} must fit in int64, but it is {value}")
    return value


def as_number(function: str, name: str, value: Any, wanted: str = "a Python number") -> Any:
    """Accepts NumPy's scalars and subclasses of Python's too. A tensor is refused: reading it would synchronise."""
    if type(value) in NUMBER_TYPES or type(value) in SYMBOLIC_TYPES:
        return value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{function}: {name} must be {wanted}, not {type(value).__name__}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def check_finite_in_float32(function: str, name: str, number: float) -> None:
    if not abs(number) <= _FLOAT32_MAX:
        raise ValueError(f"{function}: {name} must be finite in float32, not {number}")


def as_operand(function: str, name: str, value: Any) -> Any:
    """Checks an operand of an elementwise op, which is a tensor or a number."""
    if isinstance(value, torch.Tensor):
        check_dense(function, name, value)
        return value
    if isinstance(value, complex):
        raise NotImplementedError(f"{function}: {name} is complex, and only real numbers are supported")
    return as_number(function, name, value, wanted="a Tensor or a number")


def as_bool(function: str, name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{function}: {name} must be a bool, not {type(value).__name__}")
    return value


def as_choice(
    function: str, name: str, value: object, choices: Sequence[str], error: type[Exception] = ValueError
) -> str:
    if not isinstance(value, str) or value not in choices:
        raise error(f"{function}: {name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices[choices.index(value)]  # and not a subclass of it


def check_tensor(function: str, name: str, value: object) -> None:
    if isinstance(value, torch.fx.Proxy):
        raise NotImplementedError(f"{function}: torch.fx.symbolic_trace is not supported; use torch.export")
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{function}: {name} must be a Tensor, not {type(value).__name__}")
    check_dense(function, name, value)


def check_beside(function: str, name: str, tensor: torch.Tensor, first_name: str, first: torch.Tensor) -> None:
    """Copying a further tensor to the device of the first would synchronise, so that is left to the caller."""
    if tensor.device != first.device:
        raise RuntimeError(f"{function}: {name} is on {tensor.device}, but {first_name} is on {first.device}")


def check_dtype(function: str, name: str, dtype: torch.dtype, supported: Sequence[torch.dtype]) -> None:
    if dtype not in supported:
        names = ", ".join(map(dtype_name, supported))
        raise NotImplementedError(f"{function}: {name} has dtype {dtype}, which is not one of {names}")


def check_dim(function: str, name: str, ndim: int, dim: int) -> None:
    if not -(rank := max(ndim, 1)) <= dim < rank:
        raise IndexError(
            f"{function}: dim = {dim} is out of range for a {ndim}-d {name}: expected {-rank} to {rank - 1}"
        )


def check_dense(function: str, name: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise NotImplementedError(f"{function}: {name} must be a dense tensor, but it is {kind}")


def check_device(function: str, name: str, device: torch.device) -> None:
    if device.type not in ("cuda", "cpu", "meta"):
        raise NotImplementedError(f"{function}: {name} must be on a CUDA or ROCm device or the CPU, not on {device}")


def can_be_equal(size: Any, other: Any) -> bool:
    """Whether two sizes may be equal. Where only the data can tell, as for `x[mask]`, the compiled code asserts it."""
    if is_known(size != other):
        return False
    require(size == other)
    return True


def check_has_rows(function: str, name: str, tensor: TensorSpec, dtypes: Sequence[torch.dtype]) -> None:
    check_dtype(function, name, tensor.dtype, dtypes)
    if not tensor.shape:
        raise RuntimeError(f"{function}: {name} must have a dimension to choose along, but it is 0-d")


def check_leading(function: str, name: str, tensor: TensorSpec, of_name: str, of: TensorSpec, trailing: int) -> None:
    """`tensor` has integers, and a row of `trailing` dimensions for each row of `of`."""
    check_dtype(function, name, tensor.dtype, INTEGER_DTYPES)
    leading = of.shape[:-1]
    if len(tensor.shape) != len(leading) + trailing or not all(map(can_be_equal, tensor.shape, leading)):
        wanted = ", ".join([*map(str, leading), *["any"] * trailing])
        raise RuntimeError(
            f"{function}: {name} has shape {list(tensor.shape)}, but {of_name} {list(of.shape)} need [{wanted}]"
        )


def check_index_range(function: str, name: str, indices: torch.Tensor, end: int, limit: str) -> None:
    """An index from `end` up is a mistake. `limit` is a clause that says where that end comes from."""
    if indices.numel() and (largest := int(indices.max())) >= end:
        raise IndexError(f"{function}: {name} holds {largest}, which is out of range: {limit}. To pad, use -1")


def has_shape(tensor: TensorSpec, shape: Sequence[Any]) -> bool:
    return len(tensor.shape) == len(shape) and all(map(can_be_equal, tensor.shape, shape))


def check_same_shape(function: str, name: str, tensor: TensorSpec, of_name: str, of: TensorSpec) -> None:
    if not has_shape(tensor, of.shape):
        raise RuntimeError(f"{function}: {name} has shape {list(tensor.shape)}, but {of_name} has {list(of.shape)}")


def check_for_each_row(function: str, name: str, tensor: TensorSpec, of_name: str, leading: Sequence[Any]) -> None:
    """`tensor` broadcasts to the `leading` dimensions of another."""
    if not broadcasts_to(tensor.shape, leading):
        raise RuntimeError(
            f"{function}: {name} has shape {list(tensor.shape)}, which does not broadcast to {list(leading)}, "
            f"the shape of the rows of {of_name}"
        )


def broadcasts_to(shape: Sequence[Any], target: Sequence[Any]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(is_known(a == 1) or can_be_equal(a, b) for a, b in pairs)
