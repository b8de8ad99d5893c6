"""From elements in registers to a list of the slots of the best."""

import triton
import triton.language as tl

from triton_ops.kernels.topk.search import just_above, search
from triton_ops.kernels.topk.words import count_bits, first_bits, list_bits, words_above, words_reaching


@triton.jit
def shortlist(
    x: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    k: tl.tensor,
    most: tl.tensor,
    first: tl.tensor,
    slots_ptr: tl.tensor,
    ORDER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Stores the slots of the best, from `k` to `most` of them, in ascending order and visible to all threads.

    At least k elements must reach `low`, and none exceed `high`. Returns the count, and a key that all listed reach.

    Ties are taken from slot `first` on, lowest slot first. Padding has key 0 and so never exceeds a threshold; where
    it ties, it must lie before `first` or after k real elements.
    """
    words = words_above(x, low, ORDER)
    above = tl.sum(count_bits(words))
    if above > most:
        low, above = search(x, low + 1, high, just_above(low + 1, high), above, k, most, ORDER)
        words = words_above(x, low, ORDER)
    if above < k:
        ties = words_reaching(x, low, ORDER) ^ words
        skipped = tl.where(tl.arange(0, ties.numel) == 0, first, 0).to(tl.uint32)
        words |= first_bits(ties >> skipped << skipped, k - above)
    list_bits(words, 0, slots_ptr)
    tl.debug_barrier()
    return tl.maximum(above, k), low
