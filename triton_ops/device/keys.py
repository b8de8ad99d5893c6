"""The one order of top-k, as unsigned integer keys: a larger key is better, and equal keys are ties.

A float's key is its magnitude bits with its sign applied, counted from -inf:

    -inf ... -0.0 = 0.0 ... +inf    every NaN
     0          INF         2 INF   2 INF + 1      INF is the bit pattern of +inf

By magnitude the sign is dropped, and for the smallest the scale is mirrored. In every order the worst value has key 0,
so it serves as padding. A key fits in as many bits as its value has, and is held in at least 32.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from triton_ops.core.gpu import INTERPRETED
from triton_ops.device.portable import half_to_float32
from triton_ops.device.target import is_hopper_or_later

# The interpreter runs a custom reduction as a Python loop over the elements.
_REDUCE_AS_FLOATS = tl.constexpr(not INTERPRETED)


@dataclass(frozen=True, repr=False)
class Order:
    largest: bool = True
    by_abs: bool = False

    def __repr__(self) -> str:
        return ("largest" if self.largest else "smallest") + "_abs" * self.by_abs  # goes into the names of functions


@triton.constexpr_function
def largest() -> Order:
    return Order()


@triton.constexpr_function
def smallest() -> Order:
    return Order(largest=False)


@triton.constexpr_function
def by_value(order: Order) -> Order:
    return Order(order.largest)


@triton.constexpr_function
def unsigned_type(bits: int) -> tl.dtype:
    return getattr(tl, f"uint{bits}")


@triton.constexpr_function
def key_type(dtype: tl.dtype) -> tl.dtype:
    return unsigned_type(max(dtype.primitive_bitwidth, 32))


@triton.constexpr_function
def _infinity_bits(dtype: tl.dtype) -> int:
    return (1 << (dtype.primitive_bitwidth - 1)) - (1 << dtype.fp_mantissa_width)


@triton.constexpr_function
def _nan_key(dtype: tl.dtype, order: Order) -> int:
    """Returns the key of a NaN among the largest."""
    return (1 if order.by_abs else 2) * _infinity_bits(dtype) + 1


@triton.constexpr_function
def _worst_bits(dtype: tl.dtype, order: Order) -> int:
    sign = 1 << (dtype.primitive_bitwidth - 1)
    if order.by_abs and order.largest:
        return 0
    if dtype.is_floating():
        return sign | _infinity_bits(dtype) if order.largest else sign - 1
    lowest = sign if dtype.is_int_signed() else 0
    return lowest if order.largest or (order.by_abs and lowest) else lowest ^ (2 * sign - 1)


@triton.jit
def as_key(bits: tl.tensor) -> tl.tensor:
    """The same bits in the type of a key."""
    return bits.to(unsigned_type(bits.dtype.primitive_bitwidth), bitcast=True).to(key_type(bits.dtype))


@triton.jit
def bit_length(key: tl.tensor) -> tl.tensor:
    """Returns the bits that one key needs, or now and then one more, from the exponent of the nearest float32."""
    exponent = key.to(tl.float32).to(tl.int32, bitcast=True) >> 23
    return tl.minimum(tl.maximum(exponent - 126, 0), key.dtype.primitive_bitwidth)


@triton.jit
def to_key(x: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    SIGN: tl.constexpr = 1 << (x.dtype.primitive_bitwidth - 1)
    bits = as_key(x)
    if x.dtype.is_floating():
        INF: tl.constexpr = _infinity_bits(x.dtype)
        NAN: tl.constexpr = _nan_key(x.dtype, ORDER)
        # A negative NaN wraps around zero to a huge number, so one minimum catches the NaNs of both signs.
        key = bits & (SIGN - 1) if ORDER.by_abs else tl.where(bits >= SIGN, SIGN - bits, bits) + INF
        key = tl.minimum(key, tl.full((), NAN, key.dtype))
        return key if ORDER.largest else NAN - key
    elif ORDER.by_abs and x.dtype.is_int_signed():
        magnitude = as_key(tl.abs(x))  # the lowest integer wraps to itself, which unsigned is its magnitude
        return magnitude if ORDER.largest else SIGN - magnitude
    else:
        return bits ^ _worst_bits(x.dtype, ORDER)


@triton.constexpr_function
def _flipping_signs(dtype: tl.dtype, order: Order) -> str:
    """Returns PTX that maps floats to unsigned integers of the same order, which the smallest then invert.

        | 0 | magnitude |  ->  | 1 | magnitude |        | 1 | magnitude |  ->  | 0 | ~magnitude |

    Adding zero first makes every NaN the largest positive one, and -0.0 into 0.0.
    """
    kind = {"fp32": "f32", "fp16": "f16x2", "bf16": "bf16x2"}[dtype.name]
    spreading, sign = (0xBBBB, 0x80000000) if kind == "f32" else (0xBB99, 0x80008000)
    return (
        f"{{ .reg .b32 x, signs; mov.b32 x, 0; add.rn.{kind} x, $1, x; prmt.b32 signs, x, 0, {spreading}; "
        f"lop3.b32 $0, x, signs, {sign}, {0x1E if order.largest else 0xE1}; }}"  # x ^ (signs | sign), or its inverse
    )


@triton.jit
def order_bits(x: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """Returns integers that sort as the keys do and are no wider than `x`. Unlike a key, the worst may not be 0.

    A float takes half the instructions that its key does, and two of 16 bits share them.
    """
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    if is_hopper_or_later() and x.dtype.is_floating() and BITS == 16 and not ORDER.by_abs:
        return tl.inline_asm_elementwise(_flipping_signs(x.dtype, ORDER), "=r,r", [x], tl.uint16, is_pure=True, pack=2)
    elif is_hopper_or_later() and x.dtype == tl.float32 and not ORDER.by_abs:
        return tl.inline_asm_elementwise(_flipping_signs(x.dtype, ORDER), "=r,r", [x], tl.uint32, is_pure=True, pack=1)
    else:
        return to_key(x, ORDER).to(unsigned_type(max(BITS, 16)))


@triton.jit
def from_bits(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return bits.to(unsigned_type(DTYPE.primitive_bitwidth)).to(DTYPE, bitcast=True)


@triton.jit
def float_of_key(key: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Undoes `to_key` for the largest floats, but for the sign of a zero and the bits of a NaN."""
    INF: tl.constexpr = _infinity_bits(DTYPE)
    return from_bits(tl.where(key >= INF, key - INF, _worst_bits(DTYPE, largest()) - key), DTYPE)


@triton.jit
def worst_value(DTYPE: tl.constexpr, ORDER: tl.constexpr) -> tl.tensor:
    return tl.full((), _worst_bits(DTYPE, ORDER), unsigned_type(DTYPE.primitive_bitwidth)).to(DTYPE, bitcast=True)


@triton.jit
def _larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def best_float(x: tl.tensor, AXIS: tl.constexpr, ORDER: tl.constexpr) -> tl.tensor:
    """The best float32 along `AXIS`. Comparing floats as floats takes one instruction an element in place of four."""
    if not _REDUCE_AS_FLOATS:
        key = tl.max(to_key(x, ORDER), AXIS)
        return float_of_key(key if ORDER.largest else _nan_key(x.dtype, ORDER) - key, x.dtype)
    elif ORDER.largest:
        return tl.reduce(x, AXIS, _larger_or_nan)
    else:
        return tl.min(x, AXIS)  # NaN only if all are NaN, as befits the worst value


@triton.jit
def best_key(x: tl.tensor, AXIS: tl.constexpr, ORDER: tl.constexpr) -> tl.tensor:
    if _REDUCE_AS_FLOATS and x.dtype.is_floating() and x.dtype.primitive_bitwidth <= 32:
        floats = tl.abs(x.to(tl.float32)) if ORDER.by_abs else x.to(tl.float32)
        return to_key(best_float(floats, AXIS, ORDER).to(x.dtype), ORDER)
    else:
        return tl.max(to_key(x, ORDER), AXIS)


@triton.jit
def outranks(x: tl.tensor, other: tl.tensor, wins_ties: tl.tensor) -> tl.tensor:
    """1 where `x` comes before `other` among the largest, and otherwise 0.

    Floats are compared as floats, in half the instructions that keys take. A NaN is never at or below the threshold.
    """
    if x.dtype.is_floating():
        if x.dtype.primitive_bitwidth == 16:
            x, other = half_to_float32(x), half_to_float32(other)
        key = to_key(other, largest())
        just_below = tl.where(key == 0, float("nan"), float_of_key(key - 1, x.dtype))
        threshold = tl.where(wins_ties, just_below, other)
        return tl.where(x <= threshold, 0, tl.where(wins_ties, 1, (other == other).to(tl.int32)))
    else:
        return ((x > other) | (wins_ties & (x == other))).to(tl.int32)


@triton.jit
def _as_threshold(key: tl.tensor, DTYPE: tl.constexpr, ORDER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the float that the largest must exceed and the smallest must not, and whether any float can pass."""
    NAN: tl.constexpr = _nan_key(DTYPE, ORDER)
    level = tl.minimum(key if ORDER.largest else NAN - 1 - key, tl.full((), NAN, key.dtype))
    return from_bits(level, DTYPE) if ORDER.by_abs else float_of_key(level, DTYPE), level < NAN


@triton.jit
def exceeds(x: tl.tensor, key: tl.tensor, ORDER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`to_key(x) > key` for one key, as a mask and a flag that must both hold. The flag is cheaper to apply to a sum.

    Floats are compared with the float behind the key, so they need no keys of their own.
    """
    if x.dtype.is_floating() and x.dtype.primitive_bitwidth <= 32:
        threshold, is_possible = _as_threshold(key, x.dtype, ORDER)
        at_or_below = (tl.abs(half_to_float32(x)) if ORDER.by_abs else half_to_float32(x)) <= half_to_float32(threshold)
        return at_or_below == 0 if ORDER.largest else at_or_below, is_possible
    else:
        return to_key(x, ORDER) > key, True


@triton.constexpr_function
def _comparing_pairs(dtype: tl.dtype, order: Order) -> str:
    """Returns PTX that compares two 16-bit floats with a threshold in one instruction."""
    kind = {"fp16": "f16x2", "bf16": "bf16x2"}[dtype.name]
    ranked = "mov.b32 pair, {$1, $2};" + f" abs.{kind} pair, pair;" * order.by_abs
    return f"{{ .reg .b32 pair; {ranked} set.{'gtu' if order.largest else 'le'}.u32.{kind} $0, pair, $3; }}"


@triton.jit
def pairs_exceed(pairs: tl.tensor, key: tl.tensor, ORDER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Is `exceeds` for Hopper, on a last axis of two 16-bit floats. Each gives its half of a uint32:

    | 0xFFFF if the second passes | 0xFFFF if the first passes |
    """
    threshold, is_possible = _as_threshold(key, pairs.dtype, ORDER)
    first, second = tl.split(pairs.to(tl.uint16, bitcast=True))
    operands = [first, second, as_key(threshold) * 0x10001]
    halves = tl.inline_asm_elementwise(_comparing_pairs(pairs.dtype, ORDER), "=r,h,h,r", operands, tl.uint32, True, 1)
    return halves, is_possible


@triton.jit
def count_above(x: tl.tensor, key: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    if x.dtype.is_floating() or key.dtype == tl.uint64:
        mask, is_possible = exceeds(x, key, ORDER)
        return tl.where(is_possible, tl.sum(mask.to(tl.int32)), 0)
    else:
        # Adding up the carries of each key + ~key takes a third fewer instructions than adding up comparisons.
        return tl.sum(((to_key(x, ORDER).to(tl.uint64) + (key ^ 0xFFFFFFFF)) >> 32).to(tl.int32))
