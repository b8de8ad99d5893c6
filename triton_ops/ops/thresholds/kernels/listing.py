"""The pass that lists a *band*: the entries of a row that lie between two bounds. It serves ranks and top-p alike.

The launches speak through a *record* for each row, of 64-bit integers:

    | low | high | above | listed | rank | nan | total | scale |

`listed` counts the entries from `low` to `high`, and `above` is the number or the mass of those above them. For a rank,
`rank` is the wanted one in what the pass reads, or 0 once a band has missed, and `nan` is the entry of the row's first
NaN, or 0. Where NaNs are skipped, it counts the others. For a top-p, `total` is the row's mass and `scale` that of
`mass.py`.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.bitmasks import bitmask_of_each_row, count_bits, low_bits
from triton_ops.device.entries import column_in, entry_of, key_in
from triton_ops.device.keys import smallest
from triton_ops.device.loads import load_group
from triton_ops.device.rows import aligned_start, row_length
from triton_ops.ops.thresholds.kernels.bit_planes import by_bitmask, first_items

RECORD = tl.constexpr(8)
LOW, HIGH, ABOVE, LISTED, RANK, NAN, TOTAL, SCALE = map(tl.constexpr, range(RECORD.value))

# Standard deviations on each side. On independent data, a band misses in about one row of 50,000.
MARGIN = tl.constexpr(4.5)
SLACK = tl.constexpr(10)  # further sampled entries, for the ranks near an end, whose counts are far from normal


@triton.constexpr_function
def vector_of(dtype: tl.dtype) -> int:
    return 128 // dtype.primitive_bitwidth


@triton.jit
def open_record(record_ptr: tl.tensor, low: tl.tensor, high: tl.tensor, FIELD: tl.constexpr, value: tl.tensor) -> None:
    """Writes a record with the bounds and one more field. The other fields start at 0."""
    field = tl.arange(0, RECORD)
    bounds = tl.where(field == LOW, low, tl.where(field == HIGH, high, 0)).to(tl.int64, bitcast=True)
    tl.store(record_ptr + field, tl.where(field == FIELD, value.to(tl.int64), bounds))


@triton.jit
def load_by_bitmask(
    row_start: tl.tensor, src: Rows, block: tl.tensor, ORDER: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Loads a block of a contiguous row, counted from its `aligned_start`, with its first item's address and column."""
    origin, skew = aligned_start(row_start, src)
    x = load_group(origin, src, block * BLOCK, skew, row_length(src) + skew, False, ORDER, BLOCK)
    return by_bitmask(x, 1, vector_of(x.dtype), False), origin + block * BLOCK, block * BLOCK - skew


@triton.jit
def as_bitmasks(mask: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(mask, tl.full((), 1, tl.uint32) << tl.arange(0, 32)[None, None, :].to(tl.uint32), 0), 2)


@triton.jit
def as_mask(bitmasks: tl.tensor) -> tl.tensor:
    return (bitmasks[:, :, None] >> tl.arange(0, 32)[None, None, :].to(tl.uint32)) & 1 != 0


@triton.jit
def _bitmasks_before(x: tl.tensor, item: tl.tensor) -> tl.tensor:
    VECTOR: tl.constexpr = vector_of(x.dtype)
    PERIOD: tl.constexpr = x.shape[1] * VECTOR
    ahead = tl.maximum(tl.minimum(item, x.numel) - tl.arange(0, x.shape[1])[None, :] * VECTOR, 0)
    return low_bits(ahead // PERIOD * VECTOR + tl.minimum(ahead % PERIOD, VECTOR))


@triton.jit
def bitmasks_in_row(x: tl.tensor, first: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Marks the items that are no padding."""
    return _bitmasks_before(x, length - first) ^ _bitmasks_before(x, -first)


@triton.jit
def _bitmasks_exceeding(x: tl.tensor, key: tl.tensor, or_ties: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    bitmasks = bitmask_of_each_row(tl.reshape(x, (x.shape[1], 32)), key - or_ties.to(tl.uint32), ORDER)
    return tl.where(or_ties & (key == 0), 0xFFFFFFFF, tl.reshape(bitmasks, (1, x.shape[1])))


@triton.jit
def bitmasks_of_numbers(x: tl.tensor) -> tl.tensor:
    """Marks what is no NaN. Among the smallest, a NaN has the key 0, as padding does."""
    return _bitmasks_exceeding(x, tl.zeros((), tl.uint32), tl.zeros((), tl.int1), smallest())


@triton.jit
def first_nan(x: tl.tensor, first: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Returns the entry of the block's first NaN among the smallest, which fits in 32 bits, or else 0."""
    nans = (bitmasks_of_numbers(x) ^ 0xFFFFFFFF) & bitmasks_in_row(x, first, length)
    return tl.max(tl.where(nans != 0, (first + first_items(nans, vector_of(x.dtype))).to(tl.uint32) ^ 0xFFFFFFFF, 0))


@triton.jit
def bitmasks_above(x: tl.tensor, first: tl.tensor, entry: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """Marks what is above an `entry`, as its earlier ties are. In other blocks, all ties are on one side."""
    key, item = key_in(entry), column_in(entry).to(tl.uint32).to(tl.int64) - first
    bitmasks = _bitmasks_exceeding(x, key, item >= x.numel, ORDER)
    if (item > 0) & (item < x.numel):
        bitmasks |= _bitmasks_exceeding(x, key, item > 0, ORDER) & _bitmasks_before(x, item.to(tl.int32))
    return bitmasks


@triton.jit
def load_bounds(record_ptr: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The band has what is above the first and not above the second. That leaves out padding."""
    return tl.maximum(tl.load(record_ptr + LOW).to(tl.uint64), 1) - 1, tl.load(record_ptr + HIGH).to(tl.uint64)


@triton.jit
def mark_band(
    x: tl.tensor, first: tl.tensor, length: tl.tensor, bounds: tl.tuple, ORDER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The bitmasks of what is above the band, and of what is in it. `x` is a block of a row, or of a list."""
    below, high = bounds
    if x.dtype == tl.uint64:
        above, reaching = as_bitmasks(x > high), as_bitmasks(x > below)
    else:
        above, reaching = bitmasks_above(x, first, high, ORDER), bitmasks_above(x, first, below, ORDER)
        if (first < 0) | (first + x.numel > length):
            above, reaching = above & bitmasks_in_row(x, first, length), reaching & bitmasks_in_row(x, first, length)
    return above, reaching & (above ^ 0xFFFFFFFF)


@triton.jit
def list_band(
    bitmasks: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    record_ptr: tl.tensor,
    list_ptr: tl.tensor,
    capacity: tl.tensor,
    ORDER: tl.constexpr,
) -> None:
    """Appends the marked elements of a block, if they fit. They are read again while the cache still has them.

    The order of a list depends on the timing of the programs, and no result depends on that order.
    """
    counts = count_bits(bitmasks)
    count = tl.sum(counts)
    if count > 0:
        start = tl.atomic_add(record_ptr + LISTED, count.to(tl.int64), sem="relaxed")
        position, rounds = tl.cumsum(counts, 1) - counts, tl.max(counts)
        rounds = tl.where(start + count <= capacity, rounds, 0)
        while rounds > 0:
            items = first_items(bitmasks, vector_of(origin.dtype.element_ty))
            x = tl.load(origin + items, bitmasks != 0)
            tl.store(
                list_ptr + start + position,
                x if x.dtype == tl.uint64 else entry_of(x, first + items, ORDER),
                bitmasks != 0,
            )
            bitmasks, position, rounds = bitmasks & (bitmasks - 1), position + 1, rounds - 1
