"""The bitonic network that puts a shortlist in order."""

import triton
import triton.language as tl

from triton_ops.kernels.layout import partner, spread
from triton_ops.kernels.target import threads

LAST_SLOT = tl.constexpr(0xFFFF)


@triton.constexpr_function
def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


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
    are between close places, so the places are numbered such that each thread holds `DEPTH` neighbours. That is right
    in any layout, and fast in the one that loads have without vectors.
    """
    THREADS: tl.constexpr = min(threads(), major.numel)
    DEPTH: tl.constexpr = major.numel // THREADS
    place = tl.arange(0, major.numel) % THREADS * DEPTH + tl.arange(0, major.numel) // THREADS
    for stage in tl.static_range(1, log2(major.numel) + 1):
        turns = -(((place >> stage) ^ (place >> (stage - 1) if stage > 1 else 0)) & 1)
        major, minor = major ^ turns.to(tl.int64).to(major.dtype), minor ^ turns.to(minor.dtype)
        for level in tl.static_range(stage - 1, -1, -1):
            is_second = (place >> level) & 1 == 1
            major, minor = _exchange(
                major, minor, is_second, THREADS << level if (1 << level) < DEPTH else (1 << level) // DEPTH, PAIRED
            )
    result = minor if PAIRED else major.to(tl.uint32)
    return spread(tl.trans(tl.reshape(result, (DEPTH, THREADS)))) if DEPTH > 1 else result


@triton.jit
def best_first(keys: tl.tensor, slots: tl.tensor, KEY_BITS: tl.constexpr) -> tl.tensor:
    """The slots (at most `LAST_SLOT`) in the order of their keys, ties to the lower slot.

    Where both fit, the network sorts one integer:  | key | LAST_SLOT - slot, 16 bits |
    """
    rank = (slots ^ LAST_SLOT).to(tl.uint32)
    if KEY_BITS == 64:
        rank = _sort_descending(keys, rank, True)
    elif KEY_BITS == 32:
        rank = _sort_descending((keys.to(tl.uint64) << 32) | rank, rank, False)
    else:
        rank = _sort_descending((keys << 16) | rank, rank, False)
    return (rank.to(tl.int32) & LAST_SLOT) ^ LAST_SLOT
