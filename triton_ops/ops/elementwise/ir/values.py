"""Expressions as graphs of typed values, and torch's rules of type promotion."""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from triton_ops.core.compilation import TRITON_DTYPES
from triton_ops.core.plan import Number
from triton_ops.core.scalars import Encoder
from triton_ops.device.conversion import convert, float_from_bits, literal
from triton_ops.ops.elementwise.kernels.expression import Expression, Step


class Tier(enum.IntEnum):
    """An operand of a lower tier sets the result's dtype only if it is of a higher kind: bool < integer < float."""

    PYTHON_NUMBER = 0
    ZERO_DIM = 1
    TENSOR = 2


@dataclass(frozen=True)
class Literal:
    """A number that is the same in every call."""

    number: float


@dataclass(frozen=True)
class Operand:
    """One of the call's operands, by position, or a `Literal`."""

    dtype: torch.dtype
    tier: Tier
    source: int | Literal
    label: str = field(compare=False)
    on_host: bool  # a Python number, or a 0-d CPU tensor among GPU tensors


@dataclass(frozen=True, eq=False)  # a comparison would walk every path through the graph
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
        encode = Encoder(value.label, dtype, **encoding)
        passed: Call | Number
        if isinstance(value.source, Literal):
            passed = Call(torch.int64, value.tier, literal, (), encode(value.source.number), takes_scalars=True)
        else:
            passed = Number(value.source, encode)
        if dtype.is_floating_point:
            passed = Call(torch.float64, value.tier, float_from_bits, (passed,))
        return Call(dtype, value.tier, convert, (passed,), TRITON_DTYPES[dtype])
    return value if value.dtype == dtype else apply(convert, value, dtype=dtype, constant=dtype)


def common_dtype(*values: Value) -> torch.dtype:
    def kind(dtype: torch.dtype) -> int:
        return dtype.is_floating_point + (dtype != torch.bool)

    highest, *others = (
        functools.reduce(torch.promote_types, [value.dtype for value in values if value.tier == tier])
        for tier in sorted({value.tier for value in values}, reverse=True)
    )
    for lower in others:
        if kind(lower) > kind(highest):
            highest = torch.promote_types(highest, lower)
    return highest


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the arithmetic on `dtype` is done."""
    return {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.bool: torch.uint8}.get(dtype, dtype)


def linearise(results: Sequence[Value]) -> tuple[list[Operand | Number], Expression]:
    """The kernel's inputs, and the steps from them to `results`. What occurs twice is loaded or computed once."""
    values = _arguments_first(results)
    inputs = [value for value in values if not isinstance(value, Call)]
    number: dict[Value | Number, int] = {value: position for position, value in enumerate(inputs)}
    steps: dict[Step, int] = {}
    for call in values:
        if isinstance(call, Call):
            step = Step(
                call.function, tuple(number[item] for item in call.arguments), call.constant, call.takes_scalars
            )
            number[call] = steps.setdefault(step, len(inputs) + len(steps))
    return inputs, Expression(len(inputs), tuple(steps), tuple(number[result] for result in results))


def _arguments_first(results: Sequence[Value]) -> list[Value | Number]:
    """Depth first, with a stack of its own, because a long chain is deeper than Python's."""
    ordered: dict[Value | Number, None] = {}
    stack: list[Value | Number] = list(reversed(results))
    while stack:
        value = stack[-1]
        if isinstance(value, Call) and (waiting := [each for each in value.arguments if each not in ordered]):
            stack.append(waiting[0])
        else:
            ordered.setdefault(stack.pop())
    return list(ordered)
