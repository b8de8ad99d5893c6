"""Sets of a block's items as bitmasks, `BITS` to a uint32. They keep index order, and are far cheaper to scan.

bitmask i:  | item i * BITS + BITS - 1 | ... | item i * BITS + 1 | item i * BITS |
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from triton_ops.device.keys import exceeds, pairs_exceed
from triton_ops.device.layout import log2, partner, spread
from triton_ops.device.reductions import running_sums
from triton_ops.device.smem import smem_store
from triton_ops.device.target import is_hopper_or_later, threads


@triton.constexpr_function
def bits_per_bitmask(items: int, threads: int) -> int:
    """Returns 32, or fewer where that gives every thread a bitmask."""
    return min(max(items // threads, 1), 32)


@triton.jit
def _transposed(bitmasks: tl.tensor, FIELD: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """Takes each `SIDE` neighbours as a square of fields of `FIELD` bits, and swaps its rows and columns.

    | a1 | a0 |      | b0 | a0 |
    | b1 | b0 |  ->  | b1 | a1 |
    """
    for level in tl.static_range(log2(SIDE)):
        other, is_second = partner(bitmasks, 1 << level), (tl.arange(0, bitmasks.numel) >> level) & 1 == 1
        lower = tl.full((), 0xFFFFFFFF // (2 ** (FIELD << level) + 1), tl.uint32)
        kept = tl.where(is_second, lower << (FIELD << level), lower)
        given = tl.where(is_second, other >> (FIELD << level), other << (FIELD << level))
        bitmasks = (bitmasks & kept) | (given & (kept ^ 0xFFFFFFFF))
    return bitmasks


@triton.jit
def bitmask_of_each_row(x: tl.tensor, key: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """Marks what exceeds the `key` in x (bitmasks, up to 32)."""
    BITS: tl.constexpr = x.shape[1]
    if is_hopper_or_later() and x.dtype.is_floating() and x.dtype.primitive_bitwidth == 16 and BITS >= 16:
        # An instruction compares two elements, and another keeps a bit of each: one in either half.
        halves, is_possible = pairs_exceed(tl.reshape(x, (x.shape[0], BITS // 16, 8, 2)), key, ORDER)
        apart = tl.sum(halves & (0x20001 << 2 * tl.arange(0, 8)).to(tl.uint32)[None, None, :], 2)
        fields, shifts = (apart | (apart >> 16)) & 0xFFFF, 16 * tl.arange(0, BITS // 16)
    else:
        fields, is_possible = exceeds(x, key, ORDER)
        shifts = tl.arange(0, BITS)
    return tl.where(is_possible, tl.sum(fields.to(tl.uint32) << shifts.to(tl.uint32)[None, :], 1), 0)


@triton.jit
def bitmasks_above(
    x: tl.tensor, key: tl.tensor, ORDER: tl.constexpr, VECTOR: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Marks the items whose keys exceed `key`. It is fast if `x` was loaded `VECTOR` elements at a time.

    Each thread first makes bitmasks of its own items. To put their bits in order takes only a few shuffles a bitmask.
    An `x` of three axes has whole bitmasks in each thread, as (bitmasks, BITS, threads), and needs no shuffle.
    """
    THREADS: tl.constexpr = min(threads(), x.numel // BITS)
    FIELD: tl.constexpr = min(VECTOR, BITS)
    SIDE: tl.constexpr = BITS // FIELD
    PER_THREAD: tl.constexpr = x.numel // (BITS * THREADS)
    if len(x.shape) == 3:
        passes, is_possible = exceeds(x, key, ORDER)
        own = tl.sum(passes.to(tl.uint32) << tl.arange(0, BITS).to(tl.uint32)[None, :, None], 1)
        return spread(tl.where(is_possible, own, 0))
    elif SIDE > THREADS:
        return spread(bitmask_of_each_row(tl.reshape(x, (x.numel // BITS, BITS)), key, ORDER))
    else:
        by_thread = tl.permute(tl.reshape(x, (PER_THREAD, SIDE, THREADS, FIELD)), (0, 2, 1, 3))
        own = spread(bitmask_of_each_row(tl.reshape(by_thread, (PER_THREAD * THREADS, BITS)), key, ORDER))
        return spread(
            tl.permute(tl.reshape(_transposed(own, FIELD, SIDE), (PER_THREAD, THREADS // SIDE, SIDE)), (0, 2, 1))
        )


@triton.jit
def bitmasks_reaching(
    x: tl.tensor, key: tl.tensor, ORDER: tl.constexpr, VECTOR: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    return tl.where(key == 0, tl.full((), 2**BITS - 1, tl.uint32), bitmasks_above(x, key - 1, ORDER, VECTOR, BITS))


@triton.jit
def low_bits(count: tl.tensor) -> tl.tensor:
    """Returns bitmasks whose lowest `count` bits are set, as 0b0111 for 3. Counts outside 0 to 32 are clamped."""
    return ((tl.full((), 1, tl.uint64) << tl.minimum(tl.maximum(count, 0), 32).to(tl.uint64)) - 1).to(tl.uint32)


@triton.jit
def count_bits(bitmasks: tl.tensor) -> tl.tensor:
    """Counts set bits (popcount). LLVM makes one instruction of the idiom, unless its result is shifted."""
    if is_hopper_or_later():
        return libdevice.popc(bitmasks.to(tl.int32))
    else:
        pairs = bitmasks - ((bitmasks >> 1) & 0x55555555)
        nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
        return ((((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def tally(bitmasks: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the set bits before each bitmask, those of all, and a bit for each `pop_bit` that the fullest needs.

    A loop that shifts those out is not unrolled, as one that counts would be. A barrier must come before the next call.
    """
    counts = count_bits(bitmasks)
    before, total, most = running_sums(counts, counts)
    return before, total, low_bits(most)


@triton.jit
def first_bits(bitmasks: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Clears all but the first `count` set bits of the whole bit string."""
    counts, quota = count_bits(bitmasks), count - tally(bitmasks)[0]
    kept = tl.zeros_like(bitmasks)  # a mask of low bits, widened by bisection while it stays within the bitmask's quota
    for level in tl.static_range(5):
        wider = (kept << (16 >> level)) | ((1 << (16 >> level)) - 1)
        kept = tl.where(count_bits(bitmasks & wider) <= quota, wider, kept)
    return tl.where(counts <= quota, bitmasks, bitmasks & kept)


@triton.jit
def pop_bit(bitmasks: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the item of each bitmask's lowest set bit, and the bitmasks without that bit.

    m = 0b101100    m & (m - 1) = 0b101000    (m ^ that) - 1 = 0b000011, whose count of bits is the position
    """
    rest = bitmasks & (bitmasks - 1)
    return tl.arange(0, bitmasks.numel) * BITS + count_bits((bitmasks ^ rest) - 1), rest


@triton.jit
def list_bits(
    bitmasks: tl.tensor,
    tallied: tl.tuple,
    first_item: tl.tensor,
    smem: tl.tensor,
    DTYPE: tl.constexpr,
    BITS: tl.constexpr,
    most: tl.tensor = None,
) -> None:
    """Puts the item of every set bit, or of the first `most`, in shared memory, ascending and visible to all."""
    position, _, rounds = tallied
    while rounds != 0:
        item, rest = pop_bit(bitmasks, BITS)
        is_listed = bitmasks != 0 if most is None else (bitmasks != 0) & (position < most)
        smem_store(smem, position, (first_item + item).to(DTYPE), is_listed)
        bitmasks, position, rounds = rest, position + 1, rounds >> 1
    tl.debug_barrier()
