"""From a row's candidates in registers to its part of the result."""

import triton
import triton.language as tl

from triton_ops.kernels.rows import at, row_offset
from triton_ops.kernels.topk.bitonic import LAST_SLOT, best_first
from triton_ops.kernels.topk.loading import load_padded
from triton_ops.kernels.topk.order import to_key
from triton_ops.kernels.topk.shortlist import shortlist
from triton_ops.runtime.rows import Rows


@triton.jit
def store_winners(
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    dst: Rows,
    row: tl.tensor,
    place: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
) -> None:
    offset = row_offset(dst, row)
    tl.store(at(values_ptr + offset, dst, place), values, mask)
    tl.store(at(indices_ptr + offset, dst, place), columns.to(tl.int64), mask)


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
    keys: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    first: tl.tensor,
    row_start: tl.tensor,
    length: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    skew: tl.tensor,
    src: Rows,
    dst: Rows,
    CHUNK: tl.constexpr,
    ORDER: tl.constexpr,
    SORTED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes the k best of `keys` as the result of this program's row. `low` and `high` enclose the k-th best.

    Sorted, any shortlist that fits the network's `WIDTH` will do, because the sort moves the surplus past place k.
    Unsorted, the shortlist is exactly the result, and is copied out `WIDTH` elements at a time.
    A row whose `length` is below k has padding among its best.
    """
    row, k, place = tl.program_id(0), dst.length, tl.arange(0, WIDTH)
    count, _ = shortlist(keys, low, high, k, WIDTH if SORTED else k, first, slots_ptr)
    if SORTED:
        slots = tl.load(slots_ptr + place, place < count).to(tl.int32)
        columns = column_of(slots, place < count, chunks_ptr, skew, CHUNK)
        listed = to_key(load_padded(row_start, src, columns, (place < count) & (columns < length), ORDER), ORDER)
        slots = best_first(
            listed, tl.where(place < count, slots, LAST_SLOT), row_start.dtype.element_ty.primitive_bitwidth
        )
        columns = column_of(slots, place < k, chunks_ptr, skew, CHUNK)
        values = load_padded(row_start, src, columns, (place < k) & (columns < length), ORDER)
        store_winners(values_ptr, indices_ptr, dst, row, place, values, columns, place < k)
    else:
        done = 0
        while done < k:
            wanted = done + place < k
            slots = tl.load(slots_ptr + done + place, wanted).to(tl.int32)
            columns = column_of(slots, wanted, chunks_ptr, skew, CHUNK)
            values = load_padded(row_start, src, columns, wanted & (columns < length), ORDER)
            store_winners(values_ptr, indices_ptr, dst, row, done + place, values, columns, wanted)
            done += WIDTH
