"""The bitonic network that puts a shortlist in order."""

import triton
import triton.language as tl

from triton_ops.kernels.layout import partner

LAST_SLOT = tl.constexpr(0xFFFF)


@triton.constexpr_function
def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


@triton.jit
def _sort_descending(major: tl.tensor, minor: tl.tensor, PAIRED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Sorts `major`, or with `PAIRED` the pairs (major, minor). Each stage merges two sorted runs into one."""
    place = tl.arange(0, major.numel)
    for stage in tl.static_range(1, log2(major.numel) + 1):
        for level in tl.static_range(stage - 1, -1, -1):
            wants_better = (((place >> stage) ^ (place >> level)) & 1) == 0
            other = partner(major, 1 << level)
            better = other > major
            if PAIRED:
                other_minor = partner(minor, 1 << level)
                better |= (other == major) & (other_minor > minor)
                minor = tl.where(better == wants_better, other_minor, minor)
            major = tl.where(better == wants_better, other, major)
    return major, minor


@triton.jit
def best_first(keys: tl.tensor, slots: tl.tensor, KEY_BITS: tl.constexpr) -> tl.tensor:
    """The slots (at most `LAST_SLOT`) in the order of their keys, ties to the lower slot.

    Where both fit, the network sorts one integer:  | key | LAST_SLOT - slot, 16 bits |
    """
    rank = (slots ^ LAST_SLOT).to(tl.uint32)
    if KEY_BITS == 64:
        _, rank = _sort_descending(keys, rank, True)
    elif KEY_BITS == 32:
        rank, _ = _sort_descending((keys.to(tl.uint64) << 32) | rank, rank, False)
    else:
        rank, _ = _sort_descending((keys << 16) | rank, rank, False)
    return (rank.to(tl.int32) & LAST_SLOT) ^ LAST_SLOT
