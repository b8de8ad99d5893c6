"""`in_top_k`: a target is in the top k if fewer than k classes outrank it. Counting them needs no selection."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.keys import largest, outranks, to_key
from triton_ops.device.loads import load_padded
from triton_ops.device.rows import at, start_of
from triton_ops.device.segments import edges_of, segment_of

_DISQUALIFIED = tl.constexpr(1 << 16)  # more than a block can count


@triton.jit
def _count_better(
    x: tl.tensor, mask: tl.tensor, own: tl.tensor, wins_ties: tl.tensor, FINITE_ONLY: tl.constexpr
) -> tl.tensor:
    """Counts in each row, or gives at least `_DISQUALIFIED`. Padding is the worst value, so it must not win ties."""
    counts = outranks(x, own, wins_ties)
    if FINITE_ONLY:
        size = tl.abs(x if x.dtype == tl.float64 else convert(x, tl.float32))
        counts = tl.where((size < float("inf")) | ~mask, counts, _DISQUALIFIED)
    return tl.sum(counts, 1, keep_dims=True)


@triton.jit
def count_better_kernel(
    predictions_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    result_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    src: Rows,
    targets: Rows,
    dst: Rows,
    most: tl.tensor,
    segments: tl.tensor,
    blocks: tl.tensor,
    TIES: tl.constexpr,
    FINITE_ONLY: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """predictions (rows, classes), targets (rows,) -> result (rows,), or else counts (rows, segments).

    The result says whether at `most` so many classes outrank the target. A row with several segments stores their
    counts.
    """
    segment = segment_of(predictions_ptr, src, segments, blocks, ROWS, BLOCK, VECTOR)
    target = tl.load(start_of(targets_ptr, targets, segment.row)).to(tl.int64)
    failed = (target < 0) | (target >= src.length)
    own = tl.load(at(segment.row_start, src, target), ~failed)

    # The columns before this one win a tie with the target.
    tie_end = target if TIES == "index" else tl.zeros_like(target) + (src.length if TIES == "exclude" else 0)
    tie_length = tl.maximum(tl.minimum(tie_end - segment.column, segment.length), 0).to(tl.int32)
    better = tl.zeros(target.shape, tl.int32)
    # Settling ties for a whole vector at once halves the loop's instructions, and leaves out those in the target's own.
    RUN: tl.constexpr = max(VECTOR, src.align)
    if TIES == "index" and RUN > 1:
        near = tie_length - 1 - tl.arange(0, RUN)[None, :]
        is_left_out = near >= tie_length // RUN * RUN
        is_tied = to_key(tl.load(segment.origin + near, is_left_out), largest()) == to_key(own, largest())
        better = tl.sum((is_left_out & is_tied).to(tl.int32), 1, keep_dims=True)
    tie_length = tie_length // RUN * RUN
    if VECTOR > 1:
        columns, mask = edges_of(segment, src, segments, VECTOR)
        x = load_padded(segment.row_start, src, columns, mask, largest())
        better += _count_better(x, mask, own, mask & (columns < tie_end), FINITE_ONLY)
        failed |= better >= _DISQUALIFIED
    done = 0
    while done < segment.longest:
        positions = done + tl.arange(0, BLOCK)[None, :]
        inside = positions < segment.length
        block = load_padded(segment.origin, src, positions, inside, largest())
        found = _count_better(block, inside, own, positions < tie_length, FINITE_ONLY)
        better, failed, done = better + found, failed | (found >= _DISQUALIFIED), done + BLOCK

    count = tl.where(failed, most.to(tl.int64) + 1, better.to(tl.int64))
    if counts_ptr is None:
        tl.store(start_of(result_ptr, dst, segment.row), count <= most, segment.row < src.total)
    else:
        tl.store(counts_ptr + segment.row.to(tl.int64) * segments + segment.number, count, segment.row < src.total)


@triton.jit
def sum_counts_kernel(
    counts_ptr: tl.tensor,
    result_ptr: tl.tensor,
    dst: Rows,
    most: tl.tensor,
    segments: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """counts (rows, segments) -> result (rows,), which says whether their sum is at `most` so many."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    counts, done = tl.zeros((ROWS, WIDTH), tl.int64), 0
    while done < segments:
        number = done + tl.arange(0, WIDTH)[None, :]
        counts += tl.load(counts_ptr + row * segments + number, (row < dst.total) & (number < segments), other=0)
        done += WIDTH
    tl.store(start_of(result_ptr, dst, row), tl.sum(counts, 1, keep_dims=True) <= most, row < dst.total)
