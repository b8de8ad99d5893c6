"""From a row's candidates in registers to its part of the result."""

import triton
import triton.language as tl

from triton_ops.kernels.topk.bitonic import LAST_SLOT, best_first
from triton_ops.kernels.topk.collect import seat, store_winners
from triton_ops.kernels.topk.loading import load_padded
from triton_ops.kernels.topk.order import to_key
from triton_ops.kernels.topk.search import kth
from triton_ops.kernels.topk.shortlist import shortlist
from triton_ops.runtime.rows import Rows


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
    low: tl.tensor,
    high: tl.tensor,
    first: tl.tensor,
    row_start: tl.tensor,
    src: Rows,
    length: tl.tensor,
    chunks_ptr: tl.tensor,
    skew: tl.tensor,
    columns_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    dst: Rows,
    CHUNK: tl.constexpr,
    ORDER: tl.constexpr,
    SORTED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes the k best of `x` as the result of this program's row. `low` and `high` enclose the k-th best.

    Any shortlist that fits in `WIDTH` will do, because its surplus is far cheaper to drop there than among all keys.
    The source is a row, or a list of candidates whose columns are at `columns_ptr`. If its `length` is below k, it has
    padding among its best.
    """
    row, k, place = tl.program_id(0), dst.length, tl.arange(0, WIDTH)
    count, low = shortlist(x, low, high, k, WIDTH, first, slots_ptr, ORDER)
    slots = tl.load(slots_ptr + place, place < count).to(tl.int32)
    columns = column_of(slots, place < count, chunks_ptr, skew, CHUNK)
    values = load_padded(row_start, src, columns, (place < count) & (columns < length), ORDER)
    listed = to_key(values, ORDER)
    if SORTED:
        wins, slots = place < k, tl.where(place < count, slots, LAST_SLOT)
        columns = column_of(best_first(listed, slots, values.dtype.primitive_bitwidth), wins, chunks_ptr, skew, CHUNK)
        values = load_padded(row_start, src, columns, wins & (columns < length), ORDER)
    else:
        threshold, ties = kth(values, low, high, count, k, ORDER)
        wins, place, _, _ = seat(listed, threshold, ties, True)
    if columns_ptr is not None:
        columns = tl.load(columns_ptr + columns, wins & (columns < length))
    store_winners(values_ptr, indices_ptr, dst, row, place, values, columns, wins)
