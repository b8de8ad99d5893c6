"""Selection from keys in registers: find a threshold, then list the slots of the keys that pass it."""

import triton
import triton.language as tl

from triton_ops.kernels.layout import spread
from triton_ops.kernels.topk.order import count_above


@triton.jit
def _bisect(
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
    return _bisect(maxima, worst, best, worst, k, k + k // 8), best


@triton.jit
def _to_words(mask: tl.tensor) -> tl.tensor:
    """One bit a slot, 32 to a word."""
    bit = tl.full((32,), 1, tl.uint32) << tl.arange(0, 32).to(tl.uint32)
    return spread(tl.sum(tl.where(tl.reshape(mask, (mask.numel // 32, 32)), bit[None, :], 0), 1))


@triton.jit
def _count_bits(words: tl.tensor) -> tl.tensor:
    """LLVM knows this idiom and emits one instruction; unlike libdevice, it also runs in the interpreter."""
    pairs = words - ((words >> 1) & 0x55555555)
    nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    return ((((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _first_bits(words: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Clears all but the first `count` set bits of the whole bit string."""
    counts = _count_bits(words)
    quota = count - (tl.cumsum(counts) - counts)
    kept = tl.zeros_like(words)  # a mask of low bits, widened by bisection while it stays within the word's quota
    for level in tl.static_range(5):
        wider = (kept << (16 >> level)) | ((1 << (16 >> level)) - 1)
        kept = tl.where(_count_bits(words & wider) <= quota, wider, kept)
    return tl.where(counts <= quota, words, words & kept)


@triton.jit
def _list_bits(words: tl.tensor, slots_ptr: tl.tensor) -> None:
    """Stores the position of every set bit, in ascending order."""
    counts = _count_bits(words)
    place = tl.cumsum(counts) - counts
    word_start = tl.arange(0, words.numel) * 32
    rounds = tl.max(counts)
    while rounds > 0:
        rest = words & (words - 1)
        tl.store(slots_ptr + place, word_start + _count_bits((words ^ rest) - 1), words != 0)
        words, place, rounds = rest, place + 1, rounds - 1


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
    words = _to_words(keys > low)
    above = tl.sum(_count_bits(words))
    if above > most:
        low += 1
        low = _bisect(keys, low, high, low + ((high - low) >> 4), k, most)  # the bound is seldom far off
        words = _to_words(keys > low)
        above = tl.sum(_count_bits(words))
    if above < k:
        ties = _to_words(keys == low)
        skipped = tl.where(tl.arange(0, ties.numel) == 0, first, 0).to(tl.uint32)
        words |= _first_bits(ties >> skipped << skipped, k - above)
    _list_bits(words, slots_ptr)
    tl.debug_barrier()
    return tl.maximum(above, k), low
