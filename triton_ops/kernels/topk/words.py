"""Sets of slots as bit masks, 32 to a word. They keep index order, and are far cheaper to scan than the slots."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from triton_ops.kernels.layout import spread
from triton_ops.kernels.target import is_hopper_or_later
from triton_ops.kernels.topk.order import exceeds


@triton.jit
def words_above(x: tl.tensor, key: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    mask, is_possible = exceeds(x, key, ORDER)
    bit = tl.full((32,), 1, tl.uint32) << tl.arange(0, 32).to(tl.uint32)
    words = spread(tl.sum(tl.where(tl.reshape(mask, (mask.numel // 32, 32)), bit[None, :], 0), 1))
    return tl.where(is_possible, words, 0)


@triton.jit
def words_reaching(x: tl.tensor, key: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    return tl.where(key == 0, 0xFFFFFFFF, words_above(x, key - 1, ORDER))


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
def first_bits(words: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Clears all but the first `count` set bits of the whole bit string."""
    counts = count_bits(words)
    quota = count - (tl.cumsum(counts) - counts)
    kept = tl.zeros_like(words)  # a mask of low bits, widened by bisection while it stays within the word's quota
    for level in tl.static_range(5):
        wider = (kept << (16 >> level)) | ((1 << (16 >> level)) - 1)
        kept = tl.where(count_bits(words & wider) <= quota, wider, kept)
    return tl.where(counts <= quota, words, words & kept)


@triton.jit
def pop_bit(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The slot of each word's lowest set bit, and the words without it."""
    rest = words & (words - 1)
    return tl.arange(0, words.numel) * 32 + count_bits((words ^ rest) - 1), rest


@triton.jit
def list_bits(words: tl.tensor, first_slot: tl.tensor, slots_ptr: tl.tensor) -> None:
    """Stores the slot of every set bit, in ascending order."""
    counts = count_bits(words)
    place, rounds = tl.cumsum(counts) - counts, tl.max(counts)
    while rounds > 0:
        slot, rest = pop_bit(words)
        tl.store(slots_ptr + place, first_slot + slot, words != 0)
        words, place, rounds = rest, place + 1, rounds - 1
