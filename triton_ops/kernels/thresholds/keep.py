"""The pass that keeps a row up to its cut: what is better than the element at that column, or ties up to it."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.rows import at, start_of
from triton_ops.kernels.segment import edges_of, segment_of
from triton_ops.kernels.topk.order import largest, outranks, smallest, to_key, worst_value
from triton_ops.kernels.topk_mask import fill_value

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
    """What is kept comes from `source_ptr`, if there is one. `IN_STEP`, all the tensors' rows are aligned alike."""
    await_previous_launch(LETS_NEXT_START=False)
    segment = segment_of(result_ptr, dst, segments, blocks, ROWS, BLOCK, VECTOR)
    exists, fill = segment.row < dst.total, fill_value(fill, result_ptr.dtype.element_ty)
    cut, ranked_row = tl.load(start_of(cuts_ptr, cuts, segment.row)), start_of(ranked_ptr, ranked, segment.row)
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
        places = done + tl.arange(0, BLOCK)[None, :]
        source = None if source_ptr is None else at(source_origin, src, places)
        result, mask = at(segment.origin, dst, places), places < segment.length
        _keep(at(ranked_origin, ranked, places), source, result, mask, exists, last, places < tie_length, fill, ORDER)
        done += BLOCK


@triton.jit
def no_cut_kernel(ks_ptr: tl.tensor, cuts_ptr: tl.tensor, ks: Rows, cuts: Rows, BLOCK: tl.constexpr) -> None:
    """Marks the rows whose k is 0 or less."""
    await_previous_launch()
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_empty = (row < cuts.total) & (tl.load(start_of(ks_ptr, ks, row)) <= 0)
    tl.store(start_of(cuts_ptr, cuts, row), KEEPS_NONE, is_empty)
