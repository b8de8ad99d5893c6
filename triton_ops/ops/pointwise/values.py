"""Expressions as trees of typed values, and torch's rules of type promotion."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from triton_ops.kernels.pointwise.conversion import convert, float_from_bits
from triton_ops.kernels.pointwise.expression import Expression, Step
from triton_ops.ops.pointwise.scalars import Encoder
from triton_ops.runtime.compilation import TRITON_DTYPES
from triton_ops.runtime.plan import Number


class Tier(enum.IntEnum):
    """An operand of a lower tier sets the result's dtype only if it is of a higher kind: bool < integer < float."""

    PYTHON_NUMBER = 0
    ZERO_DIM = 1
    TENSOR = 2


@dataclass(frozen=True)
class Operand:
    """One of the call's operands, by position."""

    dtype: torch.dtype
    tier: Tier
    position: int
    label: str
    on_host: bool  # a Python number, or a 0-d CPU tensor among GPU tensors


@dataclass(frozen=True)
class Call:
    dtype: torch.dtype
    tier: Tier
    function: Any
    arguments: tuple["Value | Number", ...]
    constant: Any = None
    takes_scalars: bool = False
    on_host = False


Value = Operand | Call


def apply(
    function: Any, *arguments: Value, dtype: torch.dtype | None = None, constant: torch.dtype | None = None
) -> Call:
    """A call of a device function. Unless told otherwise, it returns the dtype of its last argument."""
    tier = max(Tier.ZERO_DIM, *(argument.tier for argument in arguments))
    return Call(dtype or arguments[-1].dtype, tier, function, arguments, constant and TRITON_DTYPES[constant])


def cast(value: Value, dtype: torch.dtype, **encoding: Any) -> Value:
    """`value` as `dtype`. For an operand on the host, `encoding` holds the options of its `Encoder`."""
    if isinstance(value, Operand) and value.on_host:
        passed: Call | Number = Number(value.position, Encoder(value.label, dtype, **encoding))
        if dtype.is_floating_point:
            passed = Call(torch.float64, value.tier, float_from_bits, (passed,))
        return Call(dtype, value.tier, convert, (passed,), TRITON_DTYPES[dtype])
    return value if value.dtype == dtype else apply(convert, value, dtype=dtype, constant=dtype)


def common_dtype(a: Value, b: Value) -> torch.dtype:
    def kind(dtype: torch.dtype) -> int:
        return dtype.is_floating_point + (dtype != torch.bool)

    lower, higher = sorted((a, b), key=lambda value: value.tier)
    if a.tier == b.tier or kind(lower.dtype) > kind(higher.dtype):
        return torch.promote_types(a.dtype, b.dtype)
    return higher.dtype


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the arithmetic on `dtype` is done."""
    return {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.bool: torch.uint8}.get(dtype, dtype)


def linearise(results: Sequence[Value]) -> tuple[list[Operand | Number], Expression]:
    """The kernel's inputs, and the steps from them to `results`. What occurs twice is loaded or computed once."""
    seen: dict[Value | Number, None] = {}

    def visit(value: Value | Number) -> None:
        if value not in seen:
            for argument in value.arguments if isinstance(value, Call) else ():
                visit(argument)
            seen[value] = None

    for result in results:
        visit(result)
    inputs = [value for value in seen if not isinstance(value, Call)]
    calls = [value for value in seen if isinstance(value, Call)]
    number = {value: position for position, value in enumerate([*inputs, *calls])}
    steps = tuple(
        Step(call.function, tuple(number[item] for item in call.arguments), call.constant, call.takes_scalars)
        for call in calls
    )
    return inputs, Expression(len(inputs), steps, tuple(number[result] for result in results))
