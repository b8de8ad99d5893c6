"""Binary ops by number."""

import enum
import numbers
from typing import Any

from triton_ops.ops.elementwise.primitives import BINARY_NAMES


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
