"""A guess, from a sample, at an element that somewhat more than k of a row reach. Those are the candidates.

The guess is a key, the `threshold`, and a `cut`. An element passes if its key is better, or equal and its column is
before the cut. So ties pass in index order, and the candidates are always the row's best so many: if there are at least
k, they hold the answer. The threshold 0 with the row's length as its cut lets everything pass.

Candidates are listed in index order, as values and columns, in scratch memory that has room for `capacity` a row.
"""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.topk.loading import load_between
from triton_ops.kernels.topk.order import key_type, to_key
from triton_ops.kernels.topk.search import by_histograms, lane_maxima
from triton_ops.kernels.topk.words import low_bits, words_above, words_reaching

# Standard deviations by which the threshold errs on the low side. About one row in 30,000 then has too few candidates.
MARGIN = tl.constexpr(4)


@triton.jit
def sampled_columns(length: tl.tensor, SAMPLE: tl.constexpr, RUN: tl.constexpr, runs: tl.tensor = None) -> tl.tensor:
    """A run of neighbours from each equal part of the row. A hash places it, so that no period in the data can hide.

    They have two axes because Triton gives all loads of one shape one layout, which would not suit the network's.
    Given the numbers of some `runs`, they are only those.
    """
    part, lane = (tl.arange(0, SAMPLE // RUN) if runs is None else runs)[:, None], tl.arange(0, RUN)[None, :]
    scrambled = part.to(tl.uint32) * 0x9E3779B1
    fraction = ((scrambled ^ (scrambled >> 15)) * 0x85EBCA6B) >> 16
    in_row = tl.cast(length // RUN, tl.int64)
    run = (part * in_row + ((fraction * in_row) >> 16)) // (SAMPLE // RUN)
    return run.to(tl.int32) * RUN + lane


@triton.jit
def guess_threshold(
    row_start: tl.tensor,
    length: tl.tensor,
    k: tl.tensor,
    capacity: tl.tensor,
    ORDER: tl.constexpr,
    SAMPLE: tl.constexpr,
    RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sampled element whose rank is that of the k-th best, scaled down and with a margin."""
    threshold, cut = tl.zeros((), key_type(row_start.dtype.element_ty)), length
    expected = k.to(tl.float32) * SAMPLE / tl.maximum(length, k)
    # In a sorted row, a whole run passes or fails.
    rank = (expected + tl.maximum((tl.sqrt(expected) + 1) * MARGIN, RUN + 1)).to(tl.int32)
    if (length > capacity) & (length >= RUN) & (rank < SAMPLE):
        columns = sampled_columns(length, SAMPLE, RUN)
        x = tl.ravel(tl.load(row_start + columns))
        _, low, high = lane_maxima(x, rank, ORDER, SAMPLE // 8, 1)
        threshold, above = by_histograms(to_key(x, ORDER), low, high, rank, rank + rank // 16)
        cut = 0
        if above < rank:
            ties = tl.cumsum((to_key(x, ORDER) == threshold).to(tl.int32))
            cut = tl.min(tl.where(ties >= rank - above, tl.ravel(columns) + 1, length))
    return threshold, cut


@triton.jit
def load_group(
    origin: tl.tensor,
    src: Rows,
    start: tl.tensor,
    skew: tl.tensor,
    end: tl.tensor,
    HAS_LENGTHS: tl.constexpr,
    ORDER: tl.constexpr,
    GROUP: tl.constexpr,
    EVICT_FIRST: tl.constexpr = False,
) -> tl.tensor:
    """From `start`, a multiple of 32. Positions count from the row's `aligned_start`, here and in `mark`."""
    origin += tl.multiple_of(start, 32)
    if (start >= skew) & (start + GROUP <= end):
        x = tl.load(origin + tl.arange(0, GROUP), eviction_policy="evict_first" if EVICT_FIRST else "")
    else:
        first, last = tl.where(start == 0, skew, 0), tl.maximum(tl.minimum(end - start, GROUP), 0)
        x = load_between(origin, src, tl.arange(0, GROUP), True, first, last, HAS_LENGTHS, ORDER)
    return x


@triton.jit
def mark(
    x: tl.tensor,
    start: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    threshold: tl.tensor,
    cut: tl.tensor,
    ORDER: tl.constexpr,
) -> tl.tensor:
    """The words of what passes between `begin` and `end`, in the group at `start`."""
    VECTOR: tl.constexpr = 128 // x.dtype.primitive_bitwidth
    word_start = start + tl.arange(0, x.numel // 32) * 32
    if cut > start:
        words = words_reaching(x, threshold, ORDER, VECTOR, 32)
        if cut < start + x.numel:
            words = (words & low_bits(cut - word_start)) | words_above(x, threshold, ORDER, VECTOR, 32)
    else:
        words = words_above(x, threshold, ORDER, VECTOR, 32)
    return words & low_bits(end - word_start) & (low_bits(begin - word_start) ^ 0xFFFFFFFF)
