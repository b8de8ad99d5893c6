"""A histogram in shared memory.

`tl.histogram` is just that in Triton 3.8. Earlier ones count by ballots, at 60 instructions an element for 256 buckets.
"""

import triton
import triton.language as tl

from triton_ops.device.lanes import across_lanes
from triton_ops.device.smem import smem_increment, smem_load, smem_store, static_smem
from triton_ops.device.target import is_hopper_or_later, may_have_in_ptx, threads

BUCKETS = tl.constexpr(256)

# Each lane of a warp reads 8 counts, and gets the sum of those of the earlier lanes.
_READ_EIGHT = tl.constexpr(
    "{ .reg .b32 at, own, other; .reg .pred is_there; mov.u32 at, %laneid; mad.lo.u32 at, at, 32, $9;"
    "ld.volatile.shared.v4.u32 {$1, $2, $3, $4}, [at]; ld.volatile.shared.v4.u32 {$5, $6, $7, $8}, [at + 16];"
    + "mov.u32 own, $1;"
    + "".join(f"add.u32 own, own, ${each};" for each in range(2, 9))
    + "mov.u32 $0, own;"
    + "".join(f"shfl.sync.up.b32 other|is_there, $0, {2**i}, 0, -1; @is_there add.u32 $0, $0, other;" for i in range(5))
    + "sub.u32 $0, $0, own; }"
)


@triton.jit
def _tritons_own(numbers_ptr: tl.tensor) -> None:
    positions = numbers_ptr + tl.arange(0, 32)
    tl.store(positions, tl.histogram(tl.load(positions), 32))


@triton.jit
def _in_shared_memory(buckets: tl.tensor) -> tl.tensor:
    """Counts the buckets, and returns the smem buffer that has the counts."""
    table = static_smem(4 * (BUCKETS + 1))
    smem_store(table, tl.arange(0, BUCKETS), tl.zeros((BUCKETS,), tl.uint32))
    tl.debug_barrier()
    smem_increment(table, buckets)
    tl.debug_barrier()
    return table


@triton.jit
def histogram(buckets: tl.tensor) -> tl.tensor:
    """How often each number below `BUCKETS` occurs; `BUCKETS` itself is not counted."""
    if buckets.numel >= threads() and may_have_in_ptx(_tritons_own, "vote.sync"):
        counts = smem_load(_in_shared_memory(buckets), tl.arange(0, BUCKETS), tl.uint32)
        tl.debug_barrier()
        return counts.to(tl.int32)
    else:
        return tl.histogram(buckets, BUCKETS, mask=buckets < BUCKETS)


@triton.jit
def bucket_of_rank(buckets: tl.tensor, rank: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first bucket at which the running count reaches `rank`, that count before it, and that count after it.

    `BUCKETS` itself is not counted. It is the result if the others fall short, and all of them come before it.
    """
    # A running count less the rank wraps around to a huge number while it falls short.
    start = (-rank).to(tl.uint32)
    if buckets.numel >= threads() and is_hopper_or_later():
        # Every warp reads all the counts, which saves five barriers. Here a scalar differs from lane to lane.
        table = _in_shared_memory(buckets)
        read = tl.inline_asm_elementwise(_READ_EIGHT, "=&r," * 9 + "r", [table], (tl.uint32,) * 9, False, 1)
        tl.debug_barrier()
        running, short, last_short, first_reaching = start + read[0], tl.zeros_like(start), start, start
        for each in tl.static_range(1, 9):
            running += read[each]
            short += running >> 31
            last_short, first_reaching = tl.maximum(last_short, running), tl.minimum(first_reaching, running)
        short, last_short = across_lanes("add", short), across_lanes("max", last_short)
        first_reaching = across_lanes("min", first_reaching)
    else:
        running = start + tl.cumsum(histogram(buckets)).to(tl.uint32)
        short, last_short, first_reaching = tl.sum(running >> 31), tl.maximum(tl.max(running), start), tl.min(running)
    return short, (last_short - start).to(tl.int32), (first_reaching - start).to(tl.int32)
