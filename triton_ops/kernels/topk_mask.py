"""`topk_mask` once the winners are known, and its gradient, which keeps the same places of another tensor."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.elementwise.conversion import convert, float_from_bits
from triton_ops.kernels.rows import at, start_of
from triton_ops.kernels.segment import columns_of, edges_of, segment_of
from triton_ops.kernels.topk.order import to_key


@triton.jit
def fill_value(fill: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Zero if there is no `fill`."""
    if fill is None:
        return convert(tl.zeros((), tl.float32), DTYPE)
    else:
        return convert(float_from_bits(fill.to(tl.int64)) if DTYPE.is_floating() else fill, DTYPE)


@triton.jit
def _place_near(column: tl.tensor, index_row: tl.tensor, chosen: Rows, WIDTH: tl.constexpr) -> tl.tensor:
    """By bisection, a place at most `WIDTH` before the first whose index reaches `column`."""
    low, span = tl.zeros(column.shape, tl.int64), tl.cast(chosen.length, tl.int64)
    while span > WIDTH:
        step = (span + 1) // 2
        low = tl.where(tl.load(at(index_row, chosen, low + step - 1)) < column, low + step, low)
        span -= step
    return low


@triton.jit
def _load_winners(
    place: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    index_row: tl.tensor,
    chosen: Rows,
    source_row: tl.tensor,
    src: Rows,
    GATHER: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """From `place` on: indices, values, which of them lie from `begin` to `end`, and whether more may follow."""
    places = place + tl.arange(0, WIDTH)[None, :]
    index = tl.load(at(index_row, chosen, places), places < chosen.length, other=-1)
    wanted = (index >= begin) & (index < end)
    if GATHER:
        values = tl.load(at(source_row, src, index), wanted)
    else:
        values = tl.load(at(source_row, src, places), places < chosen.length)
    has_next = place + WIDTH < chosen.length
    goes_on = has_next & (tl.load(at(index_row, chosen, place + WIDTH), has_next) < end)
    return index, values, wanted, tl.max(goes_on.to(tl.int32)) > 0


@triton.jit
def keep_kernel(
    source_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    result_ptr: tl.tensor,
    fill: tl.tensor,
    src: Rows,
    chosen: Rows,
    dst: Rows,
    segments: tl.tensor,
    blocks: tl.tensor,
    GATHER: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Fills a segment of the result, and drops its winners into it while it is still in the cache.

    The losers are never read. The source holds the winners in the order of the indices, or with `GATHER` at them.
    """
    segment = segment_of(result_ptr, dst, segments, blocks, ROWS, BLOCK, VECTOR)
    exists, value = segment.row < dst.total, fill_value(fill, result_ptr.dtype.element_ty)
    begin, end = columns_of(segment, dst, segments, VECTOR)
    end = tl.where(exists, end, 0)
    index_row, source_row = start_of(indices_ptr, chosen, segment.row), start_of(source_ptr, src, segment.row)
    place = tl.zeros(begin.shape, tl.int64)
    if segment.number > 0:
        place = _place_near(begin, index_row, chosen, WIDTH)
    index, winners, wanted, goes_on = _load_winners(
        place, begin, end, index_row, chosen, source_row, src, GATHER, WIDTH
    )

    if VECTOR > 1:
        columns, mask = edges_of(segment, dst, segments, VECTOR)
        tl.store(segment.row_start + columns, value, mask & exists)
    done = 0
    while done < segment.longest:
        places = done + tl.arange(0, BLOCK)[None, :]
        tl.store(at(segment.origin, dst, places), value, (places < segment.length) & exists)
        done += BLOCK

    tl.debug_barrier()  # another thread may have filled a winner's place
    tl.store(at(segment.row_start, dst, index), winners, wanted)
    while goes_on:
        place += WIDTH
        index, winners, wanted, goes_on = _load_winners(
            place, begin, end, index_row, chosen, source_row, src, GATHER, WIDTH
        )
        tl.store(at(segment.row_start, dst, index), winners, wanted)


@triton.jit
def keep_reaching(
    source: tl.tensor, ranked: tl.tensor, last: tl.tensor, fill: tl.tensor, ORDER: tl.constexpr
) -> tl.tensor:
    """With `keep_ties`, for the elementwise engine: `source` wherever `ranked` is as good as the `last` winner."""
    ranked, last = tl.broadcast(ranked, last)
    return tl.where(to_key(ranked, ORDER) >= to_key(last, ORDER), source, fill_value(fill, source.dtype))
