"""The bitonic network that sorts a short list in registers."""

import triton
import triton.language as tl

from triton_ops.device.layout import log2, partner, spread
from triton_ops.device.target import threads

LAST_ITEM = tl.constexpr(0xFFFF)


@triton.jit
def _exchange(
    major: tl.tensor, minor: tl.tensor, is_second: tl.tensor, DISTANCE: tl.constexpr, PAIRED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gives the better of each pair to the one that is not second."""
    other, other_minor = partner(major, DISTANCE), partner(minor, DISTANCE) if PAIRED else minor
    if PAIRED:
        takes_other = ((other > major) | ((other == major) & (other_minor > minor))) != is_second
    elif threads() <= DISTANCE:  # both lie in one thread, where this is one comparison for the two
        takes_other = tl.where(is_second, major > other, other > major)
    else:
        takes_other = (other > major) != is_second
    return tl.where(takes_other, other, major), tl.where(takes_other, other_minor, minor)


@triton.jit
def _sort_descending(major: tl.tensor, minor: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    """The low 32 bits of `major` in its order, or with `PAIRED`, `minor` in the order of the pairs (major, minor).

    Each stage merges two sorted runs into one. A run that must ascend has its bits inverted meanwhile. Most exchanges
    are between close positions, so the positions are numbered such that each thread holds `PER_THREAD` neighbours. That
    is right in any layout, and fast in the one that loads have without vectors.
    """
    THREADS: tl.constexpr = min(threads(), major.numel)
    PER_THREAD: tl.constexpr = major.numel // THREADS
    position = tl.arange(0, major.numel) % THREADS * PER_THREAD + tl.arange(0, major.numel) // THREADS
    for stage in tl.static_range(1, log2(major.numel) + 1):
        turns = -(((position >> stage) ^ (position >> (stage - 1) if stage > 1 else 0)) & 1)
        major, minor = major ^ turns.to(tl.int64).to(major.dtype), minor ^ turns.to(minor.dtype)
        for level in tl.static_range(stage - 1, -1, -1):
            is_second = (position >> level) & 1 == 1
            major, minor = _exchange(
                major,
                minor,
                is_second,
                THREADS << level if (1 << level) < PER_THREAD else (1 << level) // PER_THREAD,
                PAIRED,
            )
    result = minor if PAIRED else major.to(tl.uint32)
    return spread(tl.trans(tl.reshape(result, (PER_THREAD, THREADS)))) if PER_THREAD > 1 else result


@triton.jit
def best_first(keys: tl.tensor, items: tl.tensor, KEY_BITS: tl.constexpr) -> tl.tensor:
    """The items (at most `LAST_ITEM`) in the order of their keys, ties to the lower item.

    Where both fit, the network sorts one integer:  | key | LAST_SLOT - item, 16 bits |
    """
    rank = (items ^ LAST_ITEM).to(tl.uint32)
    if KEY_BITS == 64:
        rank = _sort_descending(keys, rank, True)
    elif KEY_BITS == 32:
        rank = _sort_descending((keys.to(tl.uint64) << 32) | rank, rank, False)
    else:
        rank = _sort_descending((keys << 16) | rank, rank, False)
    return (rank.to(tl.int32) & LAST_ITEM) ^ LAST_ITEM
