"""Sums, running sums and maxima over a program, for searches whose time is that of one reduction after another.

Triton's own reduction passes through shared memory twice. Here each warp writes its part there, and then every warp
adds up all the parts for itself. With 16 warps, a round of the thresholds' bit planes then takes an H100 0.22 µs in
place of 0.38.
"""

import triton
import triton.language as tl

from triton_ops.device.layout import spread
from triton_ops.device.smem import smem_load, smem_store, static_smem
from triton_ops.device.target import is_hopper_or_later, threads


@triton.constexpr_function
def _reading(operation: str) -> str:
    """Returns PTX in which each of the first $2 lanes reads a part from the address $1, and the warp reduces them."""
    own = "mov.u32 lane, %laneid; setp.lt.u32 reads, lane, $2; mad.lo.u32 lane, lane, 4, $1;"
    part = "mov.u32 part, 0; @reads ld.volatile.shared.u32 part, [lane];"
    return f"{{ .reg .b32 lane, part; .reg .pred reads; {own} {part} redux.sync.{operation}.u32 $0, part, -1; }}"


@triton.jit
def _reduced(x: tl.tensor, AXIS: tl.constexpr, IS_SUM: tl.constexpr) -> tl.tensor:
    return tl.sum(x, AXIS) if IS_SUM else tl.max(x, AXIS)


@triton.jit
def _of_parts(table: tl.tensor, PARTS: tl.constexpr, IS_SUM: tl.constexpr) -> tl.tensor:
    where = [table, tl.full((), PARTS, tl.int32)]
    return tl.inline_asm_elementwise(_reading("add" if IS_SUM else "max"), "=r,r,r", where, tl.uint32, False, 1)


@triton.jit
def by_thread(x: tl.tensor) -> tl.tensor:
    """Reshapes `x` to have a column for each thread, if it was loaded without vectors. Other layouts cost only time."""
    return tl.reshape(x, (max(x.numel // threads(), 1), min(x.numel, threads())))


@triton.jit
def sums_and_maxima(tensors: tl.tuple, SUMS: tl.constexpr, AMONG_OTHERS: tl.constexpr = False) -> tl.tuple:
    """Reduces up to eight tensors of uint32s. The first `SUMS` give their sums, and the others their maxima.

    Each call in the compiled code has memory of its own. `AMONG_OTHERS` promises that another call comes before this
    one runs again, whose barrier then protects that memory.
    """
    WARPS: tl.constexpr = threads() // 32
    results: tl.tuple = ()
    if is_hopper_or_later() and WARPS > 1 and tensors[0].numel >= threads():
        table = static_smem(64 * len(tensors))
        for at in tl.static_range(len(tensors)):
            parts = _reduced(tl.reshape(_reduced(by_thread(tensors[at]), 0, at < SUMS), (WARPS, 32)), 1, at < SUMS)
            smem_store(table + 64 * at, tl.arange(0, WARPS), parts)
        tl.debug_barrier()
        for at in tl.static_range(len(tensors)):
            results += (_of_parts(table + 64 * at, WARPS, at < SUMS),)
        if not AMONG_OTHERS:
            tl.debug_barrier()
    else:
        for at in tl.static_range(len(tensors)):
            results += (_reduced(tl.ravel(tensors[at]), 0, at < SUMS),)
    return results


@triton.jit
def _in_each_warp(x: tl.tensor, IS_SUM: tl.constexpr) -> tl.tensor:
    """Gives each element the sum or the maximum of the 32 in its warp."""
    by_warp = tl.reshape(x, (x.numel // 32, 32))
    return tl.ravel(tl.broadcast_to(_reduced(by_warp, 1, IS_SUM)[:, None], by_warp.shape))


@triton.jit
def running_sums(counts: tl.tensor, sizes: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sum of the `counts` before each, the sum of all, and the largest of as many `sizes`. None is negative.

    A barrier must come before this runs again.
    """
    PARTS: tl.constexpr = counts.numel // 32
    if is_hopper_or_later() and threads() > 32 and PARTS > 1 and PARTS <= 32:
        table, part, lane = static_smem(256), tl.arange(0, counts.numel) // 32, tl.arange(0, counts.numel) % 32
        in_warp = tl.ravel(tl.cumsum(tl.reshape(counts, (PARTS, 32)), 1))
        smem_store(table, part, in_warp.to(tl.uint32), lane == 31)
        smem_store(table + 128, part, _in_each_warp(sizes, False).to(tl.uint32), lane == 31)
        tl.debug_barrier()
        before = _in_each_warp(smem_load(table, lane, tl.uint32, lane < part).to(tl.int32), True) + in_warp - counts
        total, largest = _of_parts(table, PARTS, True), _of_parts(table + 128, PARTS, False)
        return before, total.to(tl.int32), largest.to(tl.int32)
    else:
        return tl.cumsum(counts) - counts, tl.sum(counts), tl.max(sizes)


@triton.jit
def running_count(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sum before each element, and the total. In one `tl.cumsum`, each element would add up all warps' sums."""
    by_warp = tl.reshape(x, (x.numel // 32, 32))
    sums = spread(tl.sum(by_warp, 1))
    return tl.reshape(tl.cumsum(by_warp, 1) + (tl.cumsum(sums) - sums)[:, None], x.shape) - x, tl.sum(sums)
