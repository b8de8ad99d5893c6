"""A member's *part* of a row that a cluster streams: every `CLUSTER`-th piece of 512 bytes, which a warp loads.

So neighbours that are alike, as in a sorted row, are shared out evenly. A part's *items* keep the row's order, and the
functions of `listing.py` can take it for a row of its own.

    position, from the row's `aligned_start`   | 0 ... 127 | 128 ... 255 | 256 ... 383 |      float32, two members
    member and item                            | 0: 0...   | 1: 0...     | 0: 128...   |
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.entries import column_in
from triton_ops.device.loads import load_between
from triton_ops.device.portable import prefetch
from triton_ops.device.rows import aligned_start, row_length
from triton_ops.ops.thresholds.kernels.bit_planes import by_bitmask
from triton_ops.ops.thresholds.kernels.listing import vector_of


class Part(NamedTuple):
    """The row lies between the positions `skew` and `end` from `origin`, and has the items `first` to `last` here."""

    origin: tl.tensor
    skew: tl.tensor
    end: tl.tensor
    first: tl.tensor
    last: tl.tensor


@triton.jit
def _items_before(position: tl.tensor, DTYPE: tl.constexpr, CLUSTER: tl.constexpr) -> tl.tensor:
    PIECE: tl.constexpr = 32 * vector_of(DTYPE)
    rest = position % (PIECE * CLUSTER) - tl.program_id(0) % CLUSTER * PIECE
    return position // (PIECE * CLUSTER) * PIECE + tl.minimum(tl.maximum(rest, 0), PIECE)


@triton.jit
def part_of(row_start: tl.tensor, src: Rows, CLUSTER: tl.constexpr) -> Part:
    DTYPE: tl.constexpr = row_start.dtype.element_ty
    origin, skew = aligned_start(row_start, src)
    end = row_length(src) + skew
    return Part(origin, skew, end, _items_before(skew, DTYPE, CLUSTER), _items_before(end, DTYPE, CLUSTER))


@triton.jit
def positions_of(part: Part, first: tl.tensor, offsets: tl.tensor, CLUSTER: tl.constexpr) -> tl.tensor:
    """Those of the items at these `offsets` from the `first` of a piece."""
    PIECE: tl.constexpr = 32 * vector_of(part.origin.dtype.element_ty)
    start = tl.multiple_of(tl.program_id(0) % CLUSTER * PIECE + first * CLUSTER, PIECE)
    return start + (offsets // PIECE * (PIECE * CLUSTER) + offsets % PIECE)


@triton.jit
def load_block(
    part: Part, src: Rows, first: tl.tensor, ORDER: tl.constexpr, BLOCK: tl.constexpr, CLUSTER: tl.constexpr
) -> tl.tensor:
    """Loads the items from `first`, `by_bitmask`."""
    positions = positions_of(part, first, tl.arange(0, BLOCK), CLUSTER)
    if (first >= part.first) & (first + BLOCK <= part.last):
        x = tl.load(part.origin + positions)
    else:
        x = load_between(part.origin, src, positions, True, part.skew, row_length(src) + part.skew, False, ORDER)
    return by_bitmask(x, 1, vector_of(x.dtype), False)


@triton.jit
def prefetch_start(part: Part, BLOCK: tl.constexpr, CLUSTER: tl.constexpr) -> None:
    """Keeps the memory busy until the stream starts. Prefetching each later block too made an H100 slower."""
    VECTOR: tl.constexpr = vector_of(part.origin.dtype.element_ty)
    start = tl.program_id(0) % CLUSTER * BLOCK + VECTOR  # a row may start within the first vector
    vectors = tl.minimum(part.end - start, BLOCK) // VECTOR
    if vectors > 0:
        prefetch(part.origin + start, 16 * vectors)


@triton.jit
def within_part(part: Part, entry: tl.tensor, CLUSTER: tl.constexpr) -> tl.tensor:
    """Returns the entry that divides the part, if that counts as a row, as this one divides the whole row."""
    column = tl.minimum(column_in(entry).to(tl.uint32), (part.end - part.skew).to(tl.uint32)).to(tl.int32)
    own = _items_before(column + part.skew, part.origin.dtype.element_ty, CLUSTER) - part.first
    return (entry >> 32 << 32) | (own.to(tl.uint32) ^ 0xFFFFFFFF)
