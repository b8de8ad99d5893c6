"""From elements in registers to a list of the slots of the best, as uint16s in ascending order in a room.

Ties are taken lowest slot first. Padding has key 0 and so never exceeds a threshold; where it ties, it must lie before
slot `first` or after k real elements.
"""

import triton
import triton.language as tl

from triton_ops.kernels.layout import as_held
from triton_ops.kernels.target import threads
from triton_ops.kernels.topk.order import largest
from triton_ops.kernels.topk.search import by_histograms, by_probes
from triton_ops.kernels.topk.words import (
    bits_in_word,
    first_bits,
    list_bits,
    low_bits,
    tally,
    words_above,
    words_reaching,
)


@triton.jit
def _with_first_ties(
    words: tl.tensor, reaching: tl.tensor, count: tl.tensor, first: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    skipped = low_bits(first - tl.arange(0, words.numel) * BITS)
    return words | first_bits((reaching ^ words) & (skipped ^ 0xFFFFFFFF), count)


@triton.jit
def shortlist(
    x: tl.tensor,
    bounds: tl.tuple,
    k: tl.tensor,
    most: tl.tensor,
    first: tl.tensor,
    room: tl.tensor,
    ORDER: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Lists from `k` to `most` of the best. Returns their count, and a key that they all reach.

    The `bounds` enclose the k-th best key. If no more than `most` reach the lower one, they are the list.
    """
    BITS: tl.constexpr = bits_in_word(x.numel, threads())
    low, high = bounds
    words = words_reaching(x, low, ORDER, VECTOR, BITS)
    tallied = tally(words)
    if (tallied[1] > most) | (low == 0):
        low, above = by_probes(x, low, high, tallied[1], k, most, ORDER)
        words = words_above(x, low, ORDER, VECTOR, BITS)
        if above < k:
            words = _with_first_ties(words, words_reaching(x, low, ORDER, VECTOR, BITS), k - above, first, BITS)
        tallied = tally(words)
    list_bits(words, tallied, 0, room, tl.uint16, BITS)
    return tallied[1], low


@triton.jit
def shortlist_of_keys(
    keys: tl.tensor,
    bounds: tl.tuple,
    k: tl.tensor,
    most: tl.tensor,
    room: tl.tensor,
    VECTOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The same where the lower bound is far off, as it is if `most` leaves little slack."""
    BITS: tl.constexpr = bits_in_word(keys.numel, threads())
    low, high = bounds
    low, above = by_histograms(as_held(keys, VECTOR), low, high, k, most)
    words = words_above(keys, low, largest(), VECTOR, BITS)
    if above < k:
        words = _with_first_ties(words, words_reaching(keys, low, largest(), VECTOR, BITS), k - above, 0, BITS)
    list_bits(words, tally(words), 0, room, tl.uint16, BITS)
    return tl.maximum(above, k), low + (above >= k).to(low.dtype)
