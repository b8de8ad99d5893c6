"""The passes that write a mask's result, and its gradient: at listed indices, or up to a cut."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert, float_from_bits
from triton_ops.device.keys import largest, outranks, smallest, to_key, worst_value
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import at, start_of
from triton_ops.device.segments import columns_of, edges_of, segment_of


@triton.jit
def fill_value(fill: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Converts `fill` to the dtype, or gives zero if there is none."""
    if fill is None:
        return convert(tl.zeros((), tl.float32), DTYPE)
    else:
        return convert(float_from_bits(fill.to(tl.int64)) if DTYPE.is_floating() else fill, DTYPE)


@triton.jit
def _position_near(column: tl.tensor, index_row: tl.tensor, chosen: Rows, WIDTH: tl.constexpr) -> tl.tensor:
    """Bisects for a position at most `WIDTH` before the first whose index reaches `column`."""
    low, extent = tl.zeros(column.shape, tl.int64), tl.cast(chosen.length, tl.int64)
    while extent > WIDTH:
        step = (extent + 1) // 2
        low = tl.where(tl.load(at(index_row, chosen, low + step - 1)) < column, low + step, low)
        extent -= step
    return low


@triton.jit
def _load_winners(
    position: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    index_row: tl.tensor,
    chosen: Rows,
    source_row: tl.tensor,
    src: Rows,
    GATHER: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Loads indices and values from `position` on, marks those from `begin` to `end`, and says if more follow."""
    positions = position + tl.arange(0, WIDTH)[None, :]
    index = tl.load(at(index_row, chosen, positions), positions < chosen.length, other=-1)
    wanted = (index >= begin) & (index < end)
    if GATHER:
        values = tl.load(at(source_row, src, index), wanted)
    else:
        values = tl.load(at(source_row, src, positions), positions < chosen.length)
    has_next = position + WIDTH < chosen.length
    goes_on = has_next & (tl.load(at(index_row, chosen, position + WIDTH), has_next) < end)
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
    """source (rows, k), or with `GATHER` (rows, n), and ascending indices (rows, k) -> result (rows, n).

    It fills a segment of the result, and drops its winners into it while it is still in the cache. The losers are never
    read.
    """
    segment = segment_of(result_ptr, dst, segments, blocks, ROWS, BLOCK, VECTOR)
    exists, value = segment.row < dst.total, fill_value(fill, result_ptr.dtype.element_ty)
    begin, end = columns_of(segment, dst, segments, VECTOR)
    end = tl.where(exists, end, 0)
    index_row, source_row = start_of(indices_ptr, chosen, segment.row), start_of(source_ptr, src, segment.row)
    position = tl.zeros(begin.shape, tl.int64)
    if segment.number > 0:
        position = _position_near(begin, index_row, chosen, WIDTH)
    index, winners, wanted, goes_on = _load_winners(
        position, begin, end, index_row, chosen, source_row, src, GATHER, WIDTH
    )

    if VECTOR > 1:
        columns, mask = edges_of(segment, dst, segments, VECTOR)
        tl.store(segment.row_start + columns, value, mask & exists)
    done = 0
    while done < segment.longest:
        positions = done + tl.arange(0, BLOCK)[None, :]
        tl.store(at(segment.origin, dst, positions), value, (positions < segment.length) & exists)
        done += BLOCK

    tl.debug_barrier()  # another thread may have filled a winner's position
    tl.store(at(segment.row_start, dst, index), winners, wanted)
    while goes_on:
        position += WIDTH
        index, winners, wanted, goes_on = _load_winners(
            position, begin, end, index_row, chosen, source_row, src, GATHER, WIDTH
        )
        tl.store(at(segment.row_start, dst, index), winners, wanted)


@triton.jit
def keep_reaching(
    source: tl.tensor, ranked: tl.tensor, last: tl.tensor, fill: tl.tensor, ORDER: tl.constexpr
) -> tl.tensor:
    """Gives `source` where `ranked` is as good as the `last` winner, as an elementwise step for `keep_ties`."""
    ranked, last = tl.broadcast(ranked, last)
    return tl.where(to_key(ranked, ORDER) >= to_key(last, ORDER), source, fill_value(fill, source.dtype))


KEEPS_ALL, KEEPS_NONE = tl.constexpr(-1), tl.constexpr(-2)  # in place of a column


@triton.jit
def _comparable(x: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """What ranks among the largest as `x` does in this order."""
    return to_key(x, ORDER) if ORDER.by_abs else x


@triton.jit
def _keep(
    ranked_ptr: tl.tensor,
    source_ptr: tl.tensor,
    result_ptr: tl.tensor,
    mask: tl.tensor,
    exists: tl.tensor,
    last: tl.tensor,
    keeps_ties: tl.tensor,
    fill: tl.tensor,
    ORDER: tl.constexpr,
) -> None:
    ranked = tl.load(ranked_ptr, mask)
    is_kept = outranks(_comparable(ranked, ORDER), last, keeps_ties) != 0
    source = ranked if source_ptr is None else tl.load(source_ptr, mask)
    tl.store(result_ptr, tl.where(is_kept, source, fill), mask & exists)


@triton.jit
def keep_to_cut_kernel(
    ranked_ptr: tl.tensor,
    source_ptr: tl.tensor,
    cuts_ptr: tl.tensor,
    result_ptr: tl.tensor,
    fill: tl.tensor,
    ranked: Rows,
    src: Rows,
    cuts: Rows,
    dst: Rows,
    segments: tl.tensor,
    blocks: tl.tensor,
    ORDER: tl.constexpr,
    KEEP_TIES: tl.constexpr,
    IN_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """ranked and perhaps source (rows, n), cuts (rows, 1) -> result (rows, n)."""
    pdl_wait(launch_dependents=False)
    cut = tl.load(start_of(cuts_ptr, cuts, segment_of(result_ptr, dst, segments, blocks, ROWS, BLOCK, VECTOR).row))
    keep_segment(
        cut,
        ranked_ptr,
        source_ptr,
        result_ptr,
        fill,
        ranked,
        src,
        dst,
        segments,
        blocks,
        ORDER,
        KEEP_TIES,
        IN_STEP,
        BLOCK,
        VECTOR,
    )


@triton.jit
def keep_segment(
    cut: tl.tensor,
    ranked_ptr: tl.tensor,
    source_ptr: tl.tensor,
    result_ptr: tl.tensor,
    fill: tl.tensor,
    ranked: Rows,
    src: Rows,
    dst: Rows,
    segments: tl.tensor,
    blocks: tl.tensor,
    ORDER: tl.constexpr,
    KEEP_TIES: tl.constexpr,
    IN_STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Keeps what is better than the element at each row's `cut`, or ties up to it. `cut` has the shape (ROWS, 1).

    With `IN_STEP`, all the rows are aligned alike.
    """
    ROWS: tl.constexpr = cut.shape[0]
    segment = segment_of(result_ptr, dst, segments, blocks, ROWS, BLOCK, VECTOR)
    exists, fill = segment.row < dst.total, fill_value(fill, result_ptr.dtype.element_ty)
    ranked_row = start_of(ranked_ptr, ranked, segment.row)
    last = _comparable(tl.load(at(ranked_row, ranked, tl.maximum(cut, 0))), ORDER)
    worst, best = worst_value(last.dtype, largest()), worst_value(last.dtype, smallest())
    last = tl.where(cut >= 0, last, tl.where(cut == KEEPS_ALL, worst, best))
    tie_end = tl.where((cut == KEEPS_ALL) | ((cut >= 0) & KEEP_TIES), dst.length, cut + 1)
    source_row = None if source_ptr is None else start_of(source_ptr, src, segment.row)

    if VECTOR > 1:
        columns, in_edge = edges_of(segment, dst, segments, VECTOR)
        edge = None if source_ptr is None else at(source_row, src, columns)
        _keep(
            at(ranked_row, ranked, columns),
            edge,
            segment.row_start + columns,
            in_edge,
            exists,
            last,
            columns < tie_end,
            fill,
            ORDER,
        )
    if IN_STEP:
        ranked_origin = segment_of(ranked_ptr, dst, segments, blocks, ROWS, BLOCK, VECTOR).origin
        if source_ptr is not None:
            source_origin = segment_of(source_ptr, dst, segments, blocks, ROWS, BLOCK, VECTOR).origin
    else:
        ranked_origin = at(ranked_row, ranked, segment.column)
        if source_ptr is not None:
            source_origin = at(source_row, src, segment.column)
    tie_length, done = tl.maximum(tl.minimum(tie_end - segment.column, segment.length), 0).to(tl.int32), 0
    while done < segment.longest:
        positions = done + tl.arange(0, BLOCK)[None, :]
        source = None if source_ptr is None else at(source_origin, src, positions)
        result, mask = at(segment.origin, dst, positions), positions < segment.length
        _keep(
            at(ranked_origin, ranked, positions),
            source,
            result,
            mask,
            exists,
            last,
            positions < tie_length,
            fill,
            ORDER,
        )
        done += BLOCK


@triton.jit
def no_cut_kernel(ks_ptr: tl.tensor, cuts_ptr: tl.tensor, ks: Rows, cuts: Rows, BLOCK: tl.constexpr) -> None:
    """Marks in cuts (rows, 1) the rows whose ks (rows,) are 0 or less."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_empty = (row < cuts.total) & (tl.load(start_of(ks_ptr, ks, row)) <= 0)
    tl.store(start_of(cuts_ptr, cuts, row), KEEPS_NONE, is_empty)
