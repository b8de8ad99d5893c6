"""A histogram in shared memory.

`tl.histogram` is just that in Triton 3.8. Earlier ones count by ballots, at 60 instructions an element for 256 buckets.
"""

import triton
import triton.language as tl

from triton_ops.kernels.target import has_in_ptx, threads

BUCKETS = tl.constexpr(256)


@triton.jit
def _tritons_own(numbers_ptr: tl.tensor) -> None:
    places = numbers_ptr + tl.arange(0, 32)
    tl.store(places, tl.histogram(tl.load(places), 32))


@triton.jit
def _in_shared_memory(INSTRUCTION: tl.constexpr, table: tl.tensor, buckets: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION, "=r,r", [table + 4 * buckets], tl.int32, is_pure=False, pack=1)


@triton.jit
def histogram(buckets: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """How often each number below `BUCKETS` occurs; `BUCKETS` itself is not counted.

    `DTYPE` is that of the data behind `buckets`. With less than a vector of it a thread, two may hold the same element.
    """
    if buckets.numel * DTYPE.primitive_bitwidth >= 128 * threads() and has_in_ptx(_tritons_own, "vote.sync"):
        DECLARATION: tl.constexpr = "{ .shared .align 4 .b32 table[257]; mov.u32 $0, table; }"
        table = tl.inline_asm_elementwise(DECLARATION, "=r", [], tl.int32, is_pure=False, pack=1)
        _in_shared_memory("st.shared.u32 [$1], 0;", table, tl.arange(0, BUCKETS))
        tl.debug_barrier()
        _in_shared_memory("red.shared.add.u32 [$1], 1;", table, buckets)
        tl.debug_barrier()
        counts = _in_shared_memory("ld.volatile.shared.u32 $0, [$1];", table, tl.arange(0, BUCKETS))
        tl.debug_barrier()
        return counts
    else:
        return tl.histogram(buckets, BUCKETS, mask=buckets < BUCKETS)
