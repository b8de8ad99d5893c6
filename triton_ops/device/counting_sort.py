"""A stable counting sort of slots by one byte of their index. A pass for each byte, lowest first, sorts them in full.

Each program counts the digits of its `share` of consecutive tiles. From all the counts it can tell where its first slot
of each digit belongs: after every lower digit, and after the same digit in earlier programs. It then sorts each
tile by digit, so that the tile's slots of one digit go to neighbouring positions. Padding has the index `n`.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.bitonic import best_first
from triton_ops.device.histogram import BUCKETS, histogram
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import parts_in
from triton_ops.device.runs import load_indices


@triton.jit
def _own_tiles(slots: tl.tensor, share: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    first = tl.program_id(0) * share
    return first, tl.minimum(first + share, parts_in(slots, TILE))


@triton.jit
def _keys_and_digits(
    indices_ptr: tl.tensor, chosen: Rows, slot: tl.tensor, slots: tl.tensor, n: tl.tensor, shift: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Loads the slots' indices and their digits. Past the last slot the digit is `BUCKETS`, which sorts last."""
    row, mask = slot // chosen.length, slot < slots
    index, is_real = load_indices(indices_ptr, chosen, row, slot - row * chosen.length, mask, n)
    key = tl.where(is_real, index.to(n.dtype), n)
    return key, tl.where(mask, (key >> shift).to(tl.int32) & (BUCKETS - 1), BUCKETS)


@triton.jit
def count_digits_kernel(
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    chosen: Rows,
    slots: tl.tensor,
    n: tl.tensor,
    shift: tl.tensor,
    share: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """indices (rows, k) -> counts (programs, 256), the histogram of each program's digits."""
    pdl_wait()
    counts = tl.zeros((BUCKETS,), tl.int32)
    tile, end = _own_tiles(slots, share, TILE)
    while tile < end:
        _, digits = _keys_and_digits(indices_ptr, chosen, tile * TILE + tl.arange(0, TILE), slots, n, shift)
        counts += histogram(digits)
        tile += 1
    tl.store(counts_ptr + tl.program_id(0) * BUCKETS + tl.arange(0, BUCKETS), counts)


@triton.jit
def _first_positions(counts_ptr: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Returns for each digit where this program's first slot with it goes. There are at most `PARTS` programs."""
    part = tl.arange(0, PARTS)[:, None]
    counts = tl.load(counts_ptr + part * BUCKETS + tl.arange(0, BUCKETS)[None, :], part < tl.num_programs(0), other=0)
    totals = tl.sum(counts, 0)
    return tl.cumsum(totals) - totals + tl.sum(tl.where(part < tl.program_id(0), counts, 0), 0)


@triton.jit
def scatter_digits_kernel(
    indices_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    order_ptr: tl.tensor,
    chosen: Rows,
    slots: tl.tensor,
    n: tl.tensor,
    shift: tl.tensor,
    share: tl.tensor,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """indices (rows, k), counts (programs, 256) -> keys, order (rows * k,), sorted by this digit.

    A later pass takes the keys and the order of the one before as its indices and their `origins`.
    """
    pdl_wait()
    positions, rank = _first_positions(counts_ptr, PARTS), tl.arange(0, TILE)
    tile, end = _own_tiles(slots, share, TILE)
    while tile < end:
        _, digits = _keys_and_digits(indices_ptr, chosen, tile * TILE + rank, slots, n, shift)
        counts = histogram(digits)
        slot = tile * TILE + best_first(digits.to(tl.uint32) ^ 0xFFFF, rank, 16)
        keys, digits = _keys_and_digits(indices_ptr, chosen, slot, slots, n, shift)
        position = tl.gather(positions - (tl.cumsum(counts) - counts), digits & (BUCKETS - 1), 0) + rank
        mask = slot < slots
        tl.store(keys_ptr + position, keys, mask)
        tl.store(order_ptr + position, slot if origins_ptr is None else tl.load(origins_ptr + slot, mask), mask)
        positions += counts
        tile += 1
