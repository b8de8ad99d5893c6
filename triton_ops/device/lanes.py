"""Code for one warp, in which a scalar differs from lane to lane, as it does in CUDA. It runs on Hopper and later.

Triton gives every thread a copy of a scalar, so inline PTX can make the copies differ. That saves the barriers which
its own reductions put between warps. All lanes of a warp must call these functions together.
"""

import triton
import triton.language as tl


@triton.jit
def warp_and_lane() -> tuple[tl.tensor, tl.tensor]:
    thread = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, is_pure=True, pack=1)
    return thread >> 5, thread & 31


@triton.jit
def across_lanes(OPERATION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """Reduces uint32s by "add", "min" or "max"."""
    return tl.inline_asm_elementwise("redux.sync." + OPERATION + ".u32 $0, $1, -1;", "=r,r", [x], tl.uint32, False, 1)


@triton.jit
def count_lanes(holds: tl.tensor) -> tl.tensor:
    BALLOT: tl.constexpr = "setp.ne.u32 holds, $1, 0; vote.sync.ballot.b32 $0, holds, -1; popc.b32 $0, $0;"
    return tl.inline_asm_elementwise(
        "{ .reg .pred holds; " + BALLOT + " }", "=r,r", [holds.to(tl.int32)], tl.int32, False, 1
    )


@triton.jit
def from_lane(x: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Returns another lane's unsigned `x`. Lanes count modulo 32."""
    if x.dtype == tl.uint64:
        return (from_lane((x >> 32).to(tl.uint32), lane).to(tl.uint64) << 32) | from_lane(x.to(tl.uint32), lane)
    else:
        return tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [x, lane], tl.uint32, False, 1
        )


@triton.jit
def running_sum_of_lanes(x: tl.tensor) -> tl.tensor:
    """Adds up the unsigned `x` of this lane and of those before it."""
    _, lane = warp_and_lane()
    for level in tl.static_range(5):
        x += tl.where(lane >= 1 << level, from_lane(x, lane - (1 << level)), 0)
    return x
