"""What Triton's interpreter lacks or gets wrong. On a GPU each of these is the plain operation."""

import math
from collections.abc import Iterator

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from triton_ops.core.compat import in_interpreter
from triton_ops.core.gpu import INTERPRETED
from triton_ops.device.target import is_hopper_or_later, is_nvidia

_INTERPRETED = tl.constexpr(INTERPRETED)


def _steps_in_python(start: tl.tensor, end: tl.tensor, step: tl.tensor, flatten: bool) -> Iterator[tl.tensor]:
    """Triton 3.6's interpreter has no `for` with a run-time bound, and a `while` is never pipelined."""
    start = end * 0 + start  # a tensor, as in a compiled loop
    while start < end:
        yield start
        start = start + step


pipelined_range = _steps_in_python if INTERPRETED else tl.range


@triton.constexpr_function
def _in_numpy(name: str, *operands: tl.tensor) -> tl.tensor:
    """libdevice does not run in the interpreter, whose tensors are NumPy arrays."""
    own = {"fma": lambda a, b, c: a * b + c, "dot_accumulate": lambda total, a, b: total + a @ b}
    function = own.get(name) or getattr(np, name, None) or np.vectorize(getattr(math, name))
    return in_interpreter(lambda *arrays: function(*(each.astype(np.float64) for each in arrays)), *operands)


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return _in_numpy("fma", a, b, c) if _INTERPRETED else tl.fma(a, b, c)


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's own `%` on floats is inexact."""
    return _in_numpy("fmod", a, b) if _INTERPRETED else libdevice.fmod(a, b)


@triton.jit
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return _in_numpy("power", a, b) if _INTERPRETED else libdevice.pow(a, b)


@triton.jit
def atan2(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return _in_numpy("arctan2", a, b) if _INTERPRETED else libdevice.atan2(a, b)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Is as exact as torch's exponential, which `tl.exp` is not."""
    return _in_numpy("exp", x) if _INTERPRETED else libdevice.exp(x)


@triton.jit
def flushing_exp2(x: tl.tensor) -> tl.tensor:
    """May give 0 for a denormal. To keep those, `tl.exp2` takes four instructions in place of one."""
    if is_hopper_or_later():
        return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        return tl.exp2(x)


@triton.jit
def flushing_reciprocal(x: tl.tensor) -> tl.tensor:
    """Is exact to within a last bit, for a float32 whose reciprocal is far from a denormal."""
    if is_hopper_or_later():
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        return 1 / x


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return _in_numpy("log", x) if _INTERPRETED else libdevice.log(x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    return _in_numpy("expm1", x) if _INTERPRETED else libdevice.expm1(x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    return _in_numpy("log1p", x) if _INTERPRETED else libdevice.log1p(x)


@triton.jit
def erf(x: tl.tensor) -> tl.tensor:
    return _in_numpy("erf", x) if _INTERPRETED else libdevice.erf(x)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return _in_numpy("tanh", x) if _INTERPRETED else libdevice.tanh(x)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    """`tl.rsqrt` takes a denormal for zero."""
    return 1 / tl.sqrt(x) if _INTERPRETED else libdevice.rsqrt(x)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor, NAN: tl.constexpr) -> tl.tensor:
    """`NAN` says whether a NaN wins. A GPU ranks -0.0 below 0.0, which a later step of a chain can bring to light."""
    if _INTERPRETED:
        return tl.where((a < b) | ((a != a) if NAN else (b != b)), a, b)
    else:
        return tl.minimum(a, b, tl.PropagateNan.ALL if NAN else tl.PropagateNan.NONE)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor, NAN: tl.constexpr) -> tl.tensor:
    if _INTERPRETED:
        return tl.where((a > b) | ((a != a) if NAN else (b != b)), a, b)
    else:
        return tl.maximum(a, b, tl.PropagateNan.ALL if NAN else tl.PropagateNan.NONE)


@triton.constexpr_function
def _selection(comparison: str) -> str:
    return f"{{ .reg .pred holds; setp.{comparison}.u32 holds, $1, $2; selp.f32 $0, $3, $4, holds; }}"


@triton.jit
def where_compared(a: tl.tensor, COMPARISON: tl.constexpr, b: tl.tensor, x: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Is `tl.where(a < b, x, other)` for "lt", and the same with `!=` for "ne". It takes uint32s and float32s.

    LLVM would pack a thread's conditions into the bits of a register and unpack them, at four instructions for each.
    """
    a, b, other = tl.cast(a, tl.uint32), tl.cast(b, tl.uint32), tl.cast(other, tl.float32)
    if is_hopper_or_later():
        operands = [a, b, x, other]
        return tl.inline_asm_elementwise(
            _selection(COMPARISON), "=f,r,r,f,f", operands, tl.float32, is_pure=True, pack=1
        )
    else:
        return tl.where(a < b if COMPARISON == "lt" else a != b, x, other)


@triton.jit
def half_to_float32(x: tl.tensor) -> tl.tensor:
    if _INTERPRETED and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def float32_to_half(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even, where the interpreter would truncate."""
    if _INTERPRETED and DTYPE == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tl.where(x != x, 0x7FFF, rounded).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def rounded_to_half(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds a float32 to a 16-bit float's precision, and returns it as a float32.

    Left to itself, Triton rounds to bfloat16 in the slow unit that also takes the exponentials.
    """
    if DTYPE == tl.bfloat16 and is_hopper_or_later():
        return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [x], tl.float32, True, 1)
    else:
        return half_to_float32(float32_to_half(x, DTYPE))


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """Returns a float32 unchanged, but hides its origin from LLVM's optimiser. It needs an NVIDIA GPU."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _rounded_to_tf32(x: tl.tensor) -> tl.tensor:
    """Rounds to nearest, as cuBLAS does. The matmul instruction itself would cut the last bits off.

    | sign | exponent, 8 bits | fraction, 10 bits | 13 bits that are dropped, of which 0x1000 is half |
    """
    bits = (x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
    return tl.where(x != x, float("nan"), bits.to(tl.float32, bitcast=True))


@triton.jit
def dot_accumulate(total: tl.tensor, a: tl.tensor, b: tl.tensor, TF32_PRODUCTS: tl.constexpr = 0) -> tl.tensor:
    """Returns `total + a @ b` in float32, which is one step of a GEMM's main loop on the tensor cores.

    float32 factors take those only with `TF32_PRODUCTS`. With 1 they are rounded to TF32. With 3 each is split into
    two such terms, which is about as exact as float32 (3xTF32).
    """
    if TF32_PRODUCTS == 1:
        a, b = _rounded_to_tf32(a), _rounded_to_tf32(b)
    if _INTERPRETED:
        return _in_numpy("dot_accumulate", total, half_to_float32(a), half_to_float32(b))
    else:
        # Left unstated, the precision would depend on the target and on the variable TRITON_F32_DEFAULT.
        IN_FULL: tl.constexpr = (a.dtype == tl.float32 and not TF32_PRODUCTS) or not is_nvidia()
        return tl.dot(a, b, total, input_precision="ieee" if IN_FULL else "tf32x3" if TF32_PRODUCTS == 3 else "tf32")


@triton.jit
def interleaved(first: tl.tensor, second: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Deals the fields of two uint32s, each `WIDTH` bits wide, out into the upper fields and the lower ones.

        first  | a1 | a0 |       upper  | b1 | a1 |
        second | b1 | b0 |  ->   lower  | b0 | a0 |

    LLVM would spend two or three instructions on each result, where one or two do.
    """
    LOWER: tl.constexpr = 0xFFFFFFFF // (2**WIDTH + 1)
    if not is_hopper_or_later():
        differing = ((first >> WIDTH) ^ second) & LOWER
        return second ^ differing, first ^ (differing << WIDTH)
    elif WIDTH >= 8:
        upper = _on_words("prmt.b32 $0, $1, $2, $3;", first, second, 0x7632 if WIDTH == 16 else 0x7351)
        return upper, _on_words("prmt.b32 $0, $1, $2, $3;", first, second, 0x5410 if WIDTH == 16 else 0x6240)
    else:
        upper = _on_words("lop3.b32 $0, $1, $2, $3, 0xE4;", first >> WIDTH, second, LOWER)
        return upper, _on_words("lop3.b32 $0, $1, $2, $3, 0xE4;", first, second << WIDTH, LOWER)


@triton.jit
def _on_words(INSTRUCTION: tl.constexpr, a: tl.tensor, b: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION, "=r,r,r,r", [a, b, tl.full((), C, tl.uint32)], tl.uint32, True, 1)


@triton.jit
def prefetch(start_ptr: tl.tensor, nbytes: tl.tensor) -> None:
    """Prefetches into the L2 cache, where a GPU can. The address and the size are multiples of 16 bytes."""
    if is_hopper_or_later():
        ONE_THREAD: tl.constexpr = "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; @first "
        INSTRUCTION: tl.constexpr = ONE_THREAD + "cp.async.bulk.prefetch.L2.global [$1], $2; }"
        tl.inline_asm_elementwise(INSTRUCTION, "=&r,l,r", [start_ptr.to(tl.int64), nbytes], tl.int32, False, 1)
