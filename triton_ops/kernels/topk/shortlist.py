"""Selection from keys in registers: find a threshold, then list the slots of the keys that pass it."""

import triton
import triton.language as tl

from triton_ops.kernels.topk.order import count_above
from triton_ops.kernels.topk.words import count_bits, first_bits, list_bits, to_words


@triton.jit
def bisect(
    keys: tl.tensor, low: tl.tensor, high: tl.tensor, probe: tl.tensor, k: tl.tensor, most: tl.tensor
) -> tl.tensor:
    """A threshold that at least `k` keys reach and at most `most` exceed.

    The first must hold for `low` and the second for `high`; each round keeps that true and halves the gap.
    """
    while low < high:
        above = count_above(keys, probe)
        high = tl.where(above <= most, probe, high)
        low = tl.where(above > most, probe + 1, tl.where(above >= k, probe, low))
        probe = low + ((high - low) >> 1)
    return low


@triton.jit
def bounds(keys: tl.tensor, k: tl.tensor, LANES: tl.constexpr, RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A key that at least `k` keys reach, close to the k-th best on most data, and the best key.

    The keys are dealt into `LANES` lanes in runs of `RUN`, so that a lane lies in one thread. If k lanes have a
    maximum that reaches a bound, so do k keys; and the maxima are far cheaper to bisect.
    """
    maxima = tl.max(tl.max(tl.reshape(keys, (keys.numel // (LANES * RUN), LANES, RUN)), 0), 1)
    worst, best = tl.min(maxima), tl.max(maxima)
    # Probing the worst first settles at once a row that is mostly zeros or -inf.
    return bisect(maxima, worst, best, worst, k, k + k // 8), best


@triton.jit
def kth(keys: tl.tensor, low: tl.tensor, high: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A threshold, and how many keys that equal it make up k with those above. `low` and `high` enclose the k-th."""
    threshold = bisect(keys, low, high, low + ((high - low) >> 4), k, k)
    return threshold, k - count_above(keys, threshold)


@triton.jit
def shortlist(
    keys: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    k: tl.tensor,
    most: tl.tensor,
    first: tl.tensor,
    slots_ptr: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Stores the slots of the best keys, from `k` to `most` of them, in ascending order and visible to all threads.

    At least k keys must reach `low`, and none exceed `high`. Returns the count, and a key that all listed keys reach.

    Ties are taken from slot `first` on, lowest slot first. Padding has key 0 and so never exceeds a threshold; where
    it ties, it must lie before `first` or after k real keys.
    """
    words = to_words(keys > low)
    above = tl.sum(count_bits(words))
    if above > most:
        low += 1
        low = bisect(keys, low, high, low + ((high - low) >> 4), k, most)  # the bound is seldom far off
        words = to_words(keys > low)
        above = tl.sum(count_bits(words))
    if above < k:
        ties = to_words(keys == low)
        skipped = tl.where(tl.arange(0, ties.numel) == 0, first, 0).to(tl.uint32)
        words |= first_bits(ties >> skipped << skipped, k - above)
    list_bits(words, slots_ptr)
    tl.debug_barrier()
    return tl.maximum(above, k), low
