"""From a row's candidates in registers to its part of the result."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.topk.bitonic import LAST_SLOT, best_first
from triton_ops.kernels.topk.collect import Source, Winners, place_winners, store_winners
from triton_ops.kernels.topk.loading import load_padded
from triton_ops.kernels.topk.order import to_key
from triton_ops.kernels.topk.search import kth
from triton_ops.kernels.topk.shortlist import shortlist


@triton.jit
def column_of(
    slot: tl.tensor, mask: tl.tensor, chunks_ptr: tl.tensor, skew: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """The column behind a slot of the listed chunks laid end to end. With no `CHUNK`, slots are columns."""
    if CHUNK is None:
        return slot
    else:
        chunk = tl.load(chunks_ptr + slot // CHUNK, mask, other=0).to(slot.dtype)
        return chunk * CHUNK + slot % CHUNK - skew


@triton.jit
def finish(
    x: tl.tensor,
    bounds: tl.tuple,
    source: Source,
    src: Rows,
    slots_ptr: tl.tensor,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    SORTED: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr = None,
    chunks_ptr: tl.tensor = None,
    skew: tl.tensor = 0,
) -> None:
    """Writes the k best of `x`, which holds the source or its listed chunks. The `bounds` enclose the k-th best.

    Any shortlist that fits in `WIDTH` will do, because its surplus is far cheaper to drop there than among all keys.
    If the source's length is below k, it has padding among its best.
    """
    low, high = bounds
    k, length, place = dst.length, source.length, tl.arange(0, WIDTH)
    first = 0 if CHUNK is None else tl.where(tl.load(chunks_ptr) == 0, skew, 0)
    count, low = shortlist(x, low, high, k, WIDTH, first, slots_ptr, ORDER)
    slots = tl.load(slots_ptr + place, place < count).to(tl.int32)
    columns = column_of(slots, place < count, chunks_ptr, skew, CHUNK)
    values = load_padded(source.start, src, columns, (place < count) & (columns < length), ORDER)
    listed = to_key(values, ORDER)
    if SORTED:
        wins, slots = place < k, tl.where(place < count, slots, LAST_SLOT)
        columns = column_of(best_first(listed, slots, values.dtype.primitive_bitwidth), wins, chunks_ptr, skew, CHUNK)
        values = load_padded(source.start, src, columns, wins & (columns < length), ORDER)
    else:
        threshold, ties = kth(values, low, high, count, k, ORDER)
        wins, place, _, _ = place_winners(listed, threshold, ties, True)
    if source.columns_ptr is not None:
        columns = tl.load(source.columns_ptr + columns, wins & (columns < length))
    store_winners(winners, dst, place, values, columns, wins)
