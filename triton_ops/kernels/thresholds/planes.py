"""Selection among keys in registers, a bit at a time. It takes the same steps on any data, and guesses nothing.

A thread's 32 keys are transposed into *planes*: words that hold the same bit of each. Another word marks the keys that
are still `alive`. One instruction then counts which of those have the next bit set, and so a bit costs a few
instructions for 32 keys.

Keys have the shape (ROWS, WORDS, 32), and planes (ROWS, WORDS). A thread loads `VECTOR` neighbours at once, so place j
of word w holds the slot

    | j // VECTOR | w | j % VECTOR |
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_ops.kernels.across_warps import sums_and_maxima
from triton_ops.kernels.portable import interleaved
from triton_ops.kernels.topk.bitonic import log2
from triton_ops.kernels.topk.words import count_bits

MOST_KEYS = 2**15  # in a row, because two searches share the 32 bits of one sum


class Search(NamedTuple):
    """The wanted key has this `rank`, from 1, among the `size` keys that are `alive`. Both are columns."""

    alive: tl.tensor
    rank: tl.tensor
    size: tl.tensor


@triton.jit
def slots_of(ROWS: tl.constexpr, WORDS: tl.constexpr, VECTOR: tl.constexpr, ACROSS: tl.constexpr) -> tl.tuple:
    """Each key's row and slot, flat. `ACROSS`, neighbouring threads take neighbouring rows."""
    flat = tl.arange(0, ROWS * WORDS * 32)
    if ACROSS:
        return flat % ROWS, flat // ROWS
    else:
        SPAN: tl.constexpr = WORDS * VECTOR
        return flat // SPAN % ROWS, flat // (ROWS * SPAN) * SPAN + flat % SPAN


@triton.jit
def by_word(keys: tl.tensor, ROWS: tl.constexpr, VECTOR: tl.constexpr, ACROSS: tl.constexpr) -> tl.tensor:
    """Of keys that were loaded by `slots_of`. None of them leaves its thread."""
    WORDS: tl.constexpr = keys.numel // (ROWS * 32)
    if ACROSS:
        return tl.permute(tl.reshape(keys, (32, WORDS, ROWS)), (2, 1, 0))
    else:
        by_vector = tl.permute(tl.reshape(keys, (32 // VECTOR, ROWS, WORDS, VECTOR)), (1, 2, 0, 3))
        return tl.reshape(by_vector, (ROWS, WORDS, 32))


@triton.jit
def first_slots(words: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Those of each word's lowest set bit."""
    place, word = count_bits((words - 1) & (words ^ 0xFFFFFFFF)), tl.arange(0, words.shape[1])[None, :]
    return (place // VECTOR * words.shape[1] + word) * VECTOR + place % VECTOR


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of the last of three axes."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], x.shape[1], 2, x.shape[2] // 2)), (0, 1, 3, 2)))


@triton.jit
def planes_of(keys: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """Highest first. Each step halves the fields in a word, and deals the upper and lower halves out to two words."""
    HALF: tl.constexpr = keys.shape[2] // 2
    if BITS == 64:
        planes = planes_of((keys >> 32).to(tl.uint32), 32) + planes_of(keys.to(tl.uint32), 32)
    elif HALF == 0:
        planes = (tl.reshape(keys, (keys.shape[0], keys.shape[1])),)
    else:
        first, second = _halves(keys)
        if BITS <= HALF:
            planes = planes_of(first | (second << HALF), BITS)
        else:
            upper, lower = interleaved(first, second, HALF)
            planes = planes_of(upper, HALF) + planes_of(lower, HALF)
    return planes


@triton.jit
def _sum_of_rows(x: tl.tensor) -> tl.tensor:
    if x.shape[0] == 1:
        return sums_and_maxima((x.to(tl.uint32),), 1, AMONG_OTHERS=True)[0].to(tl.int32)
    else:
        return tl.sum(x, 1, keep_dims=True)


@triton.jit
def count_in_rows(words: tl.tensor) -> tl.tensor:
    return _sum_of_rows(count_bits(words))


@triton.jit
def among_all(planes: tl.tuple, rank: tl.tensor) -> Search:
    """Padding takes part as the key 0 in the last slots, where it loses every tie."""
    column = tl.zeros((planes[0].shape[0], 1), tl.int32)
    return Search(tl.zeros_like(planes[0]) | 0xFFFFFFFF, column + rank.to(tl.int32), column + planes[0].shape[1] * 32)


@triton.jit
def _decided(search: Search, plane: tl.tensor, ones: tl.tensor) -> Search:
    """The `ones` alive keys that have this bit are better than the others."""
    is_clear = (ones - search.rank) >> 31  # -1 or 0, which takes half the instructions that selections would
    alive = search.alive & (plane ^ is_clear.to(tl.uint32))
    return Search(alive, search.rank - (ones & is_clear), (ones ^ is_clear) + ((search.size + 1) & is_clear))


@triton.jit
def _narrowed(searches: tl.tuple, plane: tl.tensor) -> tl.tuple:
    if len(searches) == 1:
        return (_decided(searches[0], plane, count_in_rows(searches[0].alive & plane)),)
    else:
        both = count_bits(searches[0].alive & plane) + (count_bits(searches[1].alive & plane) << 16)
        ones = _sum_of_rows(both)
        return _decided(searches[0], plane, ones & 0xFFFF), _decided(searches[1], plane, (ones >> 16) & 0xFFFF)


@triton.jit
def _has_rivals(searches: tl.tuple) -> tl.tensor:
    return tl.max(searches[0].size | searches[len(searches) - 1].size) > 1


@triton.constexpr_function
def _places_before(distance: int) -> int:
    """The places of a word that come first in their pairs at this distance."""
    return 0xFFFFFFFF // (2**distance + 1)


@triton.jit
def _among_ties(search: Search, VECTOR: tl.constexpr) -> Search:
    """Once the ties that are alive lie in one vector of each word, they are in the order of the words."""
    counts = count_bits(search.alive)
    rank = search.rank - (tl.cumsum(counts, 1) - counts)
    own = Search(tl.where((rank > 0) & (rank <= counts), search.alive, 0), rank, counts)
    for bit in tl.static_range(log2(VECTOR) - 1, -1, -1):
        earlier = tl.full((), _places_before(1 << bit), tl.uint32)
        own = _decided(own, earlier, count_bits(own.alive & earlier))
    return Search(own.alive, search.rank, search.size)


@triton.jit
def narrow(planes: tl.tuple, searches: tl.tuple, differing: tl.tensor = None) -> tl.tuple:
    """One or two searches, until only ties are alive. The keys agree above the highest bit of `differing`."""
    STEP: tl.constexpr = 2 if differing is None else 4  # bits between two checks
    # Among several rows, a check pays only where they are very short, and lie in one warp.
    MAY_END: tl.constexpr = planes[0].shape[0] == 1 or (planes[0].shape[0] == 32 and planes[0].shape[1] == 1)
    for first in tl.static_range(0, len(planes), STEP):
        if differing is not None:
            is_needed = _has_rivals(searches) & (differing >> (len(planes) - first - STEP) != 0)
        else:
            is_needed = _has_rivals(searches) if MAY_END and first >= 8 + len(planes) // 4 else True
        if is_needed:
            for bit in tl.static_range(first, first + STEP):
                searches = _narrowed(searches, planes[bit])
    return searches


@triton.jit
def slots_by_order(searches: tl.tuple, VECTOR: tl.constexpr) -> tl.tuple:
    """Where the first and the last of them end, as columns, if ties go to the lowest slot."""
    if searches[0].alive.shape[0] > 1 or _has_rivals(searches):
        for bit in tl.static_range(4, log2(VECTOR) - 1, -1):
            searches = _narrowed(searches, tl.full((), _places_before(1 << bit), tl.uint32))
        searches = [_among_ties(each, VECTOR) for each in searches]
    own = [tl.where(each.alive != 0, first_slots(each.alive, VECTOR), 0) for each in searches]
    slots = _sum_of_rows(own[0] + (own[len(own) - 1] << 16)) + tl.zeros_like(searches[0].rank)
    return slots & 0xFFFF, slots >> 16
