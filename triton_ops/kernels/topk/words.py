"""Sets of slots as bit masks, `BITS` to a word. They keep index order, and are far cheaper to scan than the slots."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from triton_ops.kernels.across_warps import running_sums
from triton_ops.kernels.layout import partner, spread
from triton_ops.kernels.room import put
from triton_ops.kernels.target import is_hopper_or_later, threads
from triton_ops.kernels.topk.bitonic import log2
from triton_ops.kernels.topk.order import exceeds, pairs_exceed


@triton.constexpr_function
def bits_in_word(slots: int, threads: int) -> int:
    """Fewer than 32 where that gives every thread a word."""
    return min(max(slots // threads, 1), 32)


@triton.jit
def _transposed(words: tl.tensor, FIELD: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """Each `SIDE` neighbours are a square of fields of `FIELD` bits, whose rows and columns this swaps."""
    for level in tl.static_range(log2(SIDE)):
        other, is_second = partner(words, 1 << level), (tl.arange(0, words.numel) >> level) & 1 == 1
        lower = tl.full((), 0xFFFFFFFF // (2 ** (FIELD << level) + 1), tl.uint32)
        kept = tl.where(is_second, lower << (FIELD << level), lower)
        given = tl.where(is_second, other >> (FIELD << level), other << (FIELD << level))
        words = (words & kept) | (given & (kept ^ 0xFFFFFFFF))
    return words


@triton.jit
def _word_of_each_row(x: tl.tensor, key: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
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
def words_above(
    x: tl.tensor, key: tl.tensor, ORDER: tl.constexpr, VECTOR: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Right in any layout, and fast if `x` was loaded `VECTOR` elements at a time.

    Each thread first makes words of its own slots. To put their bits in order takes only a few shuffles a word.
    """
    THREADS: tl.constexpr = min(threads(), x.numel // BITS)
    FIELD: tl.constexpr = min(VECTOR, BITS)
    SIDE: tl.constexpr = BITS // FIELD
    DEPTH: tl.constexpr = x.numel // (BITS * THREADS)
    if SIDE > THREADS:
        return spread(_word_of_each_row(tl.reshape(x, (x.numel // BITS, BITS)), key, ORDER))
    else:
        by_thread = tl.permute(tl.reshape(x, (DEPTH, SIDE, THREADS, FIELD)), (0, 2, 1, 3))
        own = spread(_word_of_each_row(tl.reshape(by_thread, (DEPTH * THREADS, BITS)), key, ORDER))
        return spread(tl.permute(tl.reshape(_transposed(own, FIELD, SIDE), (DEPTH, THREADS // SIDE, SIDE)), (0, 2, 1)))


@triton.jit
def words_reaching(
    x: tl.tensor, key: tl.tensor, ORDER: tl.constexpr, VECTOR: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    return tl.where(key == 0, tl.full((), 2**BITS - 1, tl.uint32), words_above(x, key - 1, ORDER, VECTOR, BITS))


@triton.jit
def low_bits(count: tl.tensor) -> tl.tensor:
    """Words with so many bits set. Counts outside 0 to 32 are clamped."""
    return ((tl.full((), 1, tl.uint64) << tl.minimum(tl.maximum(count, 0), 32).to(tl.uint64)) - 1).to(tl.uint32)


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    """LLVM makes one instruction of the idiom, unless its result is shifted. libdevice's is not on every backend."""
    if is_hopper_or_later():
        return libdevice.popc(words.to(tl.int32))
    else:
        pairs = words - ((words >> 1) & 0x55555555)
        nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
        return ((((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def tally(words: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The set bits before each word, those of all words, and a bit for each `pop_bit` that the fullest word needs.

    A loop that shifts those out is not unrolled, as one that counts would be. A barrier must come before the next call.
    """
    counts = count_bits(words)
    before, total, most = running_sums(counts, counts)
    return before, total, low_bits(most)


@triton.jit
def first_bits(words: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Clears all but the first `count` set bits of the whole bit string."""
    counts, quota = count_bits(words), count - tally(words)[0]
    kept = tl.zeros_like(words)  # a mask of low bits, widened by bisection while it stays within the word's quota
    for level in tl.static_range(5):
        wider = (kept << (16 >> level)) | ((1 << (16 >> level)) - 1)
        kept = tl.where(count_bits(words & wider) <= quota, wider, kept)
    return tl.where(counts <= quota, words, words & kept)


@triton.jit
def pop_bit(words: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The slot of each word's lowest set bit, and the words without it."""
    rest = words & (words - 1)
    return tl.arange(0, words.numel) * BITS + count_bits((words ^ rest) - 1), rest


@triton.jit
def list_bits(
    words: tl.tensor, tallied: tl.tuple, first_slot: tl.tensor, room: tl.tensor, DTYPE: tl.constexpr, BITS: tl.constexpr
) -> None:
    """Puts the slot of every set bit in a room, in ascending order and visible to all threads."""
    place, _, rounds = tallied
    while rounds != 0:
        slot, rest = pop_bit(words, BITS)
        put(room, place, (first_slot + slot).to(DTYPE), words != 0)
        words, place, rounds = rest, place + 1, rounds >> 1
    tl.debug_barrier()
