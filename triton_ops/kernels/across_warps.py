"""Sums and maxima over a program, for searches whose time is that of one reduction after another.

Triton's own reduction passes through shared memory twice. Here each warp writes its part there, and then every warp
adds up all the parts for itself. With 16 warps, a round of `planes.py` then takes an H100 0.22 µs in place of 0.38.
"""

import triton
import triton.language as tl

from triton_ops.kernels.target import is_hopper_or_later, threads

_TABLE = tl.constexpr("{ .shared .align 4 .b32 parts[128]; mov.u32 $0, parts; }")  # 16 for each tensor


@triton.constexpr_function
def _reading(operation: str) -> str:
    """From the address $1, each of the first $2 lanes reads a part."""
    own = "mov.u32 lane, %laneid; setp.lt.u32 reads, lane, $2; mad.lo.u32 lane, lane, 4, $1;"
    part = "mov.u32 part, 0; @reads ld.volatile.shared.u32 part, [lane];"
    return f"{{ .reg .b32 lane, part; .reg .pred reads; {own} {part} redux.sync.{operation}.u32 $0, part, -1; }}"


@triton.jit
def _reduced(x: tl.tensor, AXIS: tl.constexpr, IS_SUM: tl.constexpr) -> tl.tensor:
    return tl.sum(x, AXIS) if IS_SUM else tl.max(x, AXIS)


@triton.jit
def by_thread(x: tl.tensor) -> tl.tensor:
    """With a column for each thread, if it was loaded without vectors. Any other layout costs only time."""
    return tl.reshape(x, (max(x.numel // threads(), 1), min(x.numel, threads())))


@triton.jit
def sums_and_maxima(tensors: tl.tuple, SUMS: tl.constexpr, AMONG_OTHERS: tl.constexpr = False) -> tl.tuple:
    """Of up to eight tensors of uint32s: the sums of the first so many, and the maxima of the others.

    Each call in the compiled code has memory of its own. `AMONG_OTHERS` promises that another call comes before this
    one runs again, whose barrier then protects that memory.
    """
    WARPS: tl.constexpr = threads() // 32
    results: tl.tuple = ()
    if is_hopper_or_later() and WARPS > 1 and tensors[0].numel >= threads():
        table = tl.inline_asm_elementwise(_TABLE, "=r", [], tl.int32, is_pure=False, pack=1)
        for at in tl.static_range(len(tensors)):
            parts = _reduced(tl.reshape(_reduced(by_thread(tensors[at]), 0, at < SUMS), (WARPS, 32)), 1, at < SUMS)
            places = table + (16 * at + tl.arange(0, WARPS)) * 4
            tl.inline_asm_elementwise("st.shared.u32 [$1], $2;", "=r,r,r", [places, parts], tl.int32, False, 1)
        tl.debug_barrier()
        for at in tl.static_range(len(tensors)):
            where = [table + 64 * at, tl.full((), WARPS, tl.int32)]
            results += (
                tl.inline_asm_elementwise(
                    _reading("add" if at < SUMS else "max"), "=r,r,r", where, tl.uint32, False, 1
                ),
            )
        if not AMONG_OTHERS:
            tl.debug_barrier()
    else:
        for at in tl.static_range(len(tensors)):
            results += (_reduced(tl.ravel(tensors[at]), 0, at < SUMS),)
    return results
