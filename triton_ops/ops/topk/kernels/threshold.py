"""A guess, from a sample, at an element that somewhat more than k of a row reach. Those are the candidates.

The guess is a key, the `threshold`, and a `cut`. An element passes if its key is better, or equal and its column is
before the cut. So ties pass in index order, and the candidates are always the row's best so many: if there are at least
k, they hold the answer. The threshold 0 with the row's length as its cut lets everything pass.

Candidates are listed in index order, as values and columns, in scratch memory that has space for `capacity` a row.
"""

import triton
import triton.language as tl

from triton_ops.device.bitmasks import bitmasks_above, bitmasks_reaching, low_bits
from triton_ops.device.keys import key_type, to_key
from triton_ops.device.loads import sampled_columns
from triton_ops.ops.topk.kernels.candidates import by_histograms, lane_maxima

# Standard deviations by which the threshold errs on the low side. About one row in 30,000 then has too few candidates.
MARGIN = tl.constexpr(4)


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
def mark(
    x: tl.tensor,
    start: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    threshold: tl.tensor,
    cut: tl.tensor,
    ORDER: tl.constexpr,
) -> tl.tensor:
    """The bitmasks of what passes between `begin` and `end`, in the group at `start`."""
    VECTOR: tl.constexpr = 128 // x.dtype.primitive_bitwidth
    bitmask_start = start + tl.arange(0, x.numel // 32) * 32
    if cut > start:
        bitmasks = bitmasks_reaching(x, threshold, ORDER, VECTOR, 32)
        if cut < start + x.numel:
            bitmasks = (bitmasks & low_bits(cut - bitmask_start)) | bitmasks_above(x, threshold, ORDER, VECTOR, 32)
    else:
        bitmasks = bitmasks_above(x, threshold, ORDER, VECTOR, 32)
    return bitmasks & low_bits(end - bitmask_start) & (low_bits(begin - bitmask_start) ^ 0xFFFFFFFF)
