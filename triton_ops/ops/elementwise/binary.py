"""`where`, `select` and the binary ops. Each gives what the torch function of its name gives on the same device."""

import enum
import numbers
from collections.abc import Callable
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from triton_ops.core.entry import call
from triton_ops.core.registration import REGISTRY
from triton_ops.ops.elementwise.calls import apply
from triton_ops.ops.elementwise.ir.primitives import BINARY_NAMES
from triton_ops.ops.elementwise.ir.symbol import Symbol


class Opcode(enum.IntEnum):
    """The numbers of MNN's `BinaryOpOperation`. The results are torch's, which differ from MNN's in a few cases."""

    ADD = 0
    SUB = 1
    MUL = 2
    DIV = 3
    MAX_TEMP = 4
    MIN_TEMP = 5
    POW = 6
    REALDIV = 7
    MINIMUM = 8
    MAXIMUM = 9
    GREATER = 10
    GREATER_EQUAL = 11
    LESS = 12
    FLOORDIV = 13
    SQUARED_DIFFERENCE = 14
    EQUAL = 15
    LESS_EQUAL = 16
    FLOORMOD = 17
    MOD = 19
    ATAN2 = 20
    LOGICALOR = 21
    NOTEQUAL = 22
    BITWISE_AND = 23
    BITWISE_OR = 24
    BITWISE_XOR = 25
    LOGICALXOR = 26
    LEFTSHIFT = 27
    RIGHTSHIFT = 28


# The opcodes that are not an op's name in capitals.
_RENAMED = {
    "REALDIV": "div",
    "MAX_TEMP": "fmax",
    "MAXIMUM": "fmax",
    "MIN_TEMP": "fmin",
    "MINIMUM": "fmin",
    "GREATER": "gt",
    "GREATER_EQUAL": "ge",
    "LESS": "lt",
    "LESS_EQUAL": "le",
    "EQUAL": "eq",
    "NOTEQUAL": "ne",
    "FLOORDIV": "floor_divide",
    "FLOORMOD": "remainder",
    "MOD": "fmod",
    "LOGICALOR": "logical_or",
    "LOGICALXOR": "logical_xor",
    "LEFTSHIFT": "bitwise_left_shift",
    "RIGHTSHIFT": "bitwise_right_shift",
}
_NAMES = frozenset(BINARY_NAMES)
_BY_NUMBER = {int(code): _RENAMED.get(code.name, code.name.lower()) for code in Opcode}


def name_of(function: str, op: Any) -> str:
    """The name of the binary op that `op` stands for."""
    if isinstance(op, str):
        if op not in _NAMES:
            raise ValueError(f"{function}: op = {op!r} is not one of {', '.join(BINARY_NAMES)}")
        return op
    if isinstance(op, bool) or not isinstance(op, int | numbers.Integral):
        raise TypeError(f"{function}: op must be a name, an Opcode or its number, not {type(op).__name__}")
    if int(op) not in _BY_NUMBER:
        raise ValueError(f"{function}: op = {op} is not an Opcode: those are 0 to 28, without 18")
    return _BY_NUMBER[int(op)]


Operand = Tensor | float


def where(condition: Tensor, input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input` where `condition` holds, and `other` elsewhere. The branch not taken gets a gradient of exactly 0."""
    return apply("where", (condition, input, other), out)


def select(
    op: str | Opcode | int, a: Operand, b: Operand, input: Operand, other: Operand, *, out: Tensor | None = None
) -> Tensor:
    """`where(binary(op, a, b), input, other)` in one kernel, with no mask in memory. `op` must give bool."""
    return apply("select_" + name_of("select", op), (a, b, input, other), out)


def binary(op: str | Opcode | int, a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """The binary op with this name, `Opcode` or number."""
    return _BY_NAME[name_of("binary", op)](a, b, out=out)


def add(a: Operand, b: Operand, *, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    """`a + alpha * b`."""
    if type(alpha) is int and alpha == 1:
        return call(REGISTRY["pointwise"], (a, b), ("add",))[0] if out is None else apply("add", (a, b), out)
    return apply("add_scaled", (a, b, _number("add", alpha)), out)


def sub(a: Operand, b: Operand, *, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    """`a - alpha * b`."""
    if type(alpha) is int and alpha == 1:
        return call(REGISTRY["pointwise"], (a, b), ("sub",))[0] if out is None else apply("sub", (a, b), out)
    return apply("sub_scaled", (a, b, _number("sub", alpha)), out)


def _number(function: str, alpha: Operand) -> Operand:
    if not isinstance(alpha, Tensor) or isinstance(alpha, Symbol):
        return alpha
    if alpha.ndim > 0 or alpha.requires_grad or not alpha.is_cpu:
        raise TypeError(f"{function}: alpha must be a number, or a 0-d CPU tensor that needs no gradient")
    return alpha.item()


def div(
    a: Operand, b: Operand, *, rounding_mode: Literal["trunc", "floor"] | None = None, out: Tensor | None = None
) -> Tensor:
    """`a / b`, which `rounding_mode` rounds toward zero or down. An integer so divided by zero gives 0."""
    if rounding_mode is not None and not (isinstance(rounding_mode, str) and rounding_mode in ("trunc", "floor")):
        raise RuntimeError(f"div: rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    return apply("div" if rounding_mode is None else "div_" + rounding_mode, (a, b), out)


def pow(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a ** b`. Under autocast it runs in float32."""
    return apply("pow_float32" if _autocast_dtypes(a, b, out) else "pow", (a, b), out)


def atan2(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """The angle of the point (b, a). Under autocast it runs in float32 if either operand is that."""
    return apply("atan2_float32" if torch.float32 in _autocast_dtypes(a, b, out) else "atan2", (a, b), out)


def _autocast_dtypes(a: Operand, b: Operand, out: Tensor | None) -> list[torch.dtype]:
    """The dtypes of the operands that autocast has a say in."""
    if out is not None or not torch.is_autocast_enabled("cuda"):
        return []
    return [x.dtype for x in (a, b) if isinstance(x, Tensor) and x.is_cuda]


class BinaryFunction(Protocol):
    def __call__(self, a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor: ...


def _function(name: str, doc: str) -> BinaryFunction:
    options = (name,)

    def function(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
        return call(REGISTRY["pointwise"], (a, b), options)[0] if out is None else apply(name, (a, b), out)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


mul = _function("mul", "`a * b`.")
floor_divide = _function("floor_divide", "`a // b`, rounded down. An integer divided by zero gives 0.")
remainder = _function("remainder", "`a % b`, with the sign of `b`. For integers, a zero `b` gives 0.")
fmod = _function("fmod", "The remainder with the sign of `a`. For integers, a zero `b` gives 0.")
minimum = _function("minimum", "The smaller operand, or NaN if either is.")
maximum = _function("maximum", "The larger operand, or NaN if either is.")
fmin = _function("fmin", "The smaller operand, passing over a NaN.")
fmax = _function("fmax", "The larger operand, passing over a NaN.")
squared_difference = _function("squared_difference", "`(a - b) * (a - b)`.")
eq = _function("eq", "`a == b`.")
ne = _function("ne", "`a != b`.")
gt = _function("gt", "`a > b`.")
ge = _function("ge", "`a >= b`.")
lt = _function("lt", "`a < b`.")
le = _function("le", "`a <= b`.")
logical_and = _function("logical_and", "Whether both are nonzero.")
logical_or = _function("logical_or", "Whether either is nonzero.")
logical_xor = _function("logical_xor", "Whether exactly one is nonzero.")
bitwise_and = _function("bitwise_and", "`a & b`.")
bitwise_or = _function("bitwise_or", "`a | b`.")
bitwise_xor = _function("bitwise_xor", "`a ^ b`.")
bitwise_left_shift = _function("bitwise_left_shift", "`a << b`. A count out of range gives 0.")
bitwise_right_shift = _function("bitwise_right_shift", "`a >> b`. A count out of range leaves only the sign.")

_BY_NAME: dict[str, Callable[..., Tensor]] = {name: globals()[name] for name in BINARY_NAMES}
