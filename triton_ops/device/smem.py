"""Shared memory (smem) that a program's threads write and read at indices which they compute.

Triton has no such thing. On NVIDIA GPUs, inline PTX declares and reaches an smem buffer. Elsewhere, and for a buffer
that is too large, a piece of the call's scratch memory stands in. A buffer is addressed in bytes, so `smem + 64` is a
buffer too. A `tl.debug_barrier()` must separate a write from the reads and writes of other threads.

Triton may run inline PTX twice to get its result in two layouts, and runs it in every thread that holds a copy of an
element. So an atomic addition has no result here, and takes tensors that are `spread` and have an element for every
thread.
"""

import triton
import triton.language as tl

from triton_ops.device.layout import spread
from triton_ops.device.target import threads


@triton.constexpr_function
def _declaration(nbytes: int) -> str:
    return f"{{ .shared .align 16 .b8 smem[{nbytes}]; mov.u32 $0, smem; }}"


@triton.constexpr_function
def _where_wanted(instructions: str, dtype: tl.dtype = tl.uint32) -> str:
    """Wraps PTX whose operand $1 is a mask. The instructions move elements of that `dtype`."""
    filled = instructions.format(bits=dtype.primitive_bitwidth, register=max(dtype.primitive_bitwidth, 32))
    return f"{{ .reg .pred wanted; .reg .b32 place; setp.ne.u32 wanted, $1, 0; {filled} }}"


@triton.constexpr_function
def _register(dtype: tl.dtype) -> str:
    return "l" if dtype.primitive_bitwidth == 64 else "r"


@triton.constexpr_function
def _in_register(dtype: tl.dtype) -> tl.dtype:
    return tl.uint64 if dtype.primitive_bitwidth == 64 else tl.uint32


@triton.jit
def static_smem(BYTES: tl.constexpr) -> tl.tensor:
    """Declares shared memory on an NVIDIA GPU. Each call in the compiled code has memory of its own."""
    return tl.inline_asm_elementwise(_declaration(BYTES), "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def program_smem(smem_fallback_ptr: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """Returns this program's buffer, which is in shared memory unless the plan has set scratch memory aside."""
    return (
        static_smem(BYTES) if smem_fallback_ptr is None else smem_fallback_ptr + tl.program_id(0).to(tl.int64) * BYTES
    )


@triton.jit
def _entry(smem: tl.tensor, index: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if smem.dtype.is_ptr():
        return smem.to(tl.pointer_type(DTYPE)) + index
    else:
        return smem + index.to(tl.int32) * (DTYPE.primitive_bitwidth // 8)


@triton.jit
def _flags(mask: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.where(mask, 1, tl.zeros(like.shape, tl.int32))


@triton.jit
def smem_store(smem: tl.tensor, index: tl.tensor, x: tl.tensor, mask: tl.tensor = True) -> None:
    """`smem[index] = x`, for unsigned integers."""
    entry = _entry(smem, index, x.dtype)
    if smem.dtype.is_ptr():
        tl.store(entry, x, mask)
    else:
        STORE: tl.constexpr = _where_wanted("@wanted st.shared.u{bits} [$2], $3;", x.dtype)
        operands = [_flags(mask, entry), entry, x.to(_in_register(x.dtype))]
        tl.inline_asm_elementwise(STORE, "=r,r,r," + _register(x.dtype), operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def smem_load(smem: tl.tensor, index: tl.tensor, DTYPE: tl.constexpr, mask: tl.tensor = True) -> tl.tensor:
    """`smem[index]`, of an unsigned `DTYPE` but in at least 32 bits. Outside `mask` it is 0."""
    entry = _entry(smem, index, DTYPE)
    if smem.dtype.is_ptr():
        return tl.load(entry, mask, other=0).to(_in_register(DTYPE))
    else:
        LOAD: tl.constexpr = _where_wanted("mov.b{register} $0, 0; @wanted ld.volatile.shared.u{bits} $0, [$2];", DTYPE)
        operands, zero = [_flags(mask, entry), entry], tl.zeros((), _in_register(DTYPE))
        x = tl.inline_asm_elementwise(LOAD, "=&" + _register(DTYPE) + ",r,r", operands, zero.dtype, False, 1)
        return spread(x) if len(x.shape) == 1 else x  # or Triton would load it again for each layout that it tries


@triton.jit
def _once_each(x: tl.tensor) -> tl.tensor:
    tl.static_assert(x.numel >= threads())
    return spread(x)


@triton.jit
def smem_increment(counters: tl.tensor, index: tl.tensor) -> None:
    """`counters[index] += 1`, for uint32s, as often as an index occurs. A mask would become a branch."""
    entry = _entry(counters, index, tl.uint32)
    if counters.dtype.is_ptr():
        tl.atomic_add(entry, 1, sem="relaxed", scope="cta")
    else:
        tl.inline_asm_elementwise("red.shared.add.u32 [$1], 1;", "=r,r", [_once_each(entry)], tl.int32, False, 1)


@triton.jit
def smem_add(sums: tl.tensor, index: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """`sums[index] += x`, for uint32s. Unlike increments, the additions of a warp to one sum take turns."""
    entry = _entry(sums, index, tl.uint32)
    if sums.dtype.is_ptr():
        tl.atomic_add(entry, x, mask, sem="relaxed", scope="cta")
    else:
        ADD: tl.constexpr = _where_wanted("@wanted red.shared.add.u32 [$2], $3;")
        operands = [_once_each(_flags(mask, entry)), spread(entry), spread(x)]
        tl.inline_asm_elementwise(ADD, "=r,r,r,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def smem_clear(smem: tl.tensor, COUNT: tl.constexpr) -> None:
    """Zeros so many uint32s, from a 16-byte boundary."""
    if smem.dtype.is_ptr():
        smem_store(smem, tl.arange(0, COUNT), tl.zeros((COUNT,), tl.uint32))
    else:
        CLEAR: tl.constexpr = "st.shared.v4.u32 [$1], {0, 0, 0, 0};"
        tl.inline_asm_elementwise(CLEAR, "=r,r", [smem + 16 * tl.arange(0, COUNT // 4)], tl.int32, False, 1)


@triton.jit
def smem_sum_of_32(smem: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Adds up 32 uint32s in shared memory. Each `lane` starts at another vector, so that no two meet in a bank."""
    LOAD: tl.constexpr = "ld.volatile.shared.v4.u32 {$0, $1, $2, $3}, [$4];"
    total = tl.zeros((), tl.uint32)
    for step in tl.static_range(8):
        x = tl.inline_asm_elementwise(
            LOAD, "=r,=r,=r,=r,r", [smem + 16 * (step ^ lane % 8)], (tl.uint32,) * 4, False, 1
        )
        total += x[0] + x[1] + x[2] + x[3]
    return total


@triton.jit
def smem_or(smem: tl.tensor, index: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> None:
    """`smem[index] |= bits`, for uint32s. It does no harm if several threads hold an element."""
    entry = _entry(smem, index, tl.uint32)
    if smem.dtype.is_ptr():
        tl.atomic_or(entry, bits, mask, sem="relaxed", scope="cta")
    else:
        OR: tl.constexpr = _where_wanted("@wanted red.shared.or.b32 [$2], $3;")
        tl.inline_asm_elementwise(OR, "=r,r,r,r", [_flags(mask, entry), entry, bits], tl.int32, is_pure=False, pack=1)


@triton.jit
def smem_append(smem: tl.tensor, counters: tl.tensor, index: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """`smem[counters[index]++] = x`, in any order. Outside `mask`, the indices should be valid and differ."""
    entry = _entry(counters, index, tl.uint32)
    if smem.dtype.is_ptr():
        smem_store(smem, tl.atomic_add(entry, 1, mask, sem="relaxed", scope="cta").to(tl.int32), x, mask)
    else:
        APPEND: tl.constexpr = _where_wanted(
            "atom.shared.add.u32 place, [$2], $1; mad.lo.u32 place, place, {bits} / 8, $3; "
            "@wanted st.shared.u{bits} [place], $4;",
            x.dtype,
        )
        operands = [_once_each(_flags(mask, entry)), spread(entry), smem, spread(x)]
        tl.inline_asm_elementwise(APPEND, "=r,r,r,r," + _register(x.dtype), operands, tl.int32, is_pure=False, pack=1)
