"""Python numbers on their way into a kernel."""

import functools
import math
import struct
from dataclasses import dataclass, field
from typing import Any

import torch

_pack_float, _unpack_int = struct.Struct("d").pack, struct.Struct("q").unpack
_FLOAT32, _INT32 = struct.Struct("f"), struct.Struct("i")


@dataclass(frozen=True)
class Encoder:
    """Checks a number, and makes an int64 of it: for a floating `dtype` the bits of a float64, otherwise the integer.

    It runs on every call, because a plan serves all values.
    """

    label: str = field(compare=False)  # such as "add: alpha"
    dtype: torch.dtype  # what the kernel converts it to
    fits: torch.dtype | None = None  # where torch refuses a number that would overflow
    exponent: bool = False  # of an integer power
    negate: bool = False
    invert: bool = False

    @functools.cached_property
    def _plain_up_to(self) -> float:
        """The size up to which a float needs nothing but packing."""
        if self.exponent or self.negate or self.invert or not self.dtype.is_floating_point:
            return -1
        return torch.finfo(self.fits or torch.float64).max

    def __call__(self, value: Any) -> int:
        if type(value) is float and abs(value) <= self._plain_up_to:
            return _unpack_int(_pack_float(value))[0]
        if isinstance(value, torch.Tensor):
            value = value.item()  # on the CPU, so nothing synchronises
        if type(value) is int and not -(2**63) <= value < 2**64:
            raise OverflowError(f"{self.label} = {value} does not fit in 64 bits")
        if self.negate:
            value = -value
        if self.exponent and value < 0:
            raise RuntimeError(f"{self.label} = {value}, but integers to negative integer powers are not allowed")
        if self.fits and _overflows(value, self.fits):
            raise RuntimeError(f"{self.label} = {value} cannot be converted to {self.fits} without overflow")
        if self.dtype == torch.bool:
            return int(value != 0)
        if not self.dtype.is_floating_point:
            return value - 2**64 if value >= 2**63 else int(value)
        if self.invert:
            value = 1 / value if value else math.copysign(math.inf, value)
        elif type(value) is int and abs(value) > 2**53 and self.dtype != torch.float64:
            value = (value >> 11 | bool(value & 2047)) << 11  # rounding to odd keeps two roundings equal to one
        return _unpack_int(_pack_float(value))[0]


def fill_encoder(function: str, dtype: torch.dtype) -> Encoder:
    """Returns the encoder of what a mask puts in place of an element."""
    return Encoder(f"{function}: fill", dtype, fits=dtype)


def _overflows(value: float, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return torch.finfo(dtype).max < abs(value) < math.inf
    if dtype == torch.bool:
        return False
    limits = torch.iinfo(dtype)
    return not (limits.min or -limits.max) <= value <= limits.max  # torch lets negative numbers wrap into uint8


def float32_bits(value: float) -> int:
    """The bits of a float32 as an int, which is how a kernel takes a float whose value may change."""
    return _INT32.unpack(_FLOAT32.pack(value))[0]
