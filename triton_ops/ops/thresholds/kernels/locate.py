"""From top-k's radix tallies to the column of the k-th element. Only the segment that holds it is read again."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.histogram import BUCKETS
from triton_ops.device.keys import key_type, to_key
from triton_ops.device.loads import load_padded
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.radix import OWN_KEYS, TALLY_SIZE, bucket_of, count_buckets, segment_share
from triton_ops.device.rows import Winners, at, row_and_part, row_length, row_offset, widened
from triton_ops.device.target import threads
from triton_ops.ops.thresholds.kernels.ranks import store_found


@triton.jit
def _column_of_tie(
    origin: tl.tensor, src: Rows, length: tl.tensor, key: tl.tensor, rank: tl.tensor, ORDER: tl.constexpr
) -> tl.tensor:
    """Finds the element with this `rank`, from 1, among those that have the `key`. There must be so many."""
    BLOCK: tl.constexpr = 16 * threads()
    done, column = 0, 0
    while rank > 0:
        columns = done + tl.arange(0, BLOCK)
        ties = (to_key(load_padded(origin, src, columns, columns < length, ORDER), ORDER) == key).to(tl.int32)
        count = tl.sum(ties)
        if count >= rank:
            column = done + tl.sum((tl.cumsum(ties) < rank).to(tl.int32))
        rank, done = rank - count, done + BLOCK
    return column


@triton.jit
def locate_alone(row_start: tl.tensor, src: Rows, rank: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """The whole radix selection in one program, for a row of less than 2^31 elements."""
    DTYPE: tl.constexpr = row_start.dtype.element_ty
    top, length = tl.full((), 2**DTYPE.primitive_bitwidth - 1, key_type(DTYPE)), row_length(src)
    bits = tl.full((), DTYPE.primitive_bitwidth, top.dtype)
    while bits > 0:
        bits -= 8
        counts, _, _ = count_buckets(row_start, src, length, length, top, bits, ORDER, 16 * threads())
        is_better = tl.cumsum(counts) < rank
        top -= tl.sum(is_better.to(top.dtype)) << bits
        rank -= tl.sum(tl.where(is_better, counts, 0))
    return _column_of_tie(row_start, src, length, top, rank, ORDER)


@triton.jit
def locate_kernel(
    input_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    nans_ptr: tl.tensor,
    own_ptr: tl.tensor,
    tallies_ptr: tl.tensor,
    row_tallies_ptr: tl.tensor,
    src: Rows,
    dst: Rows,
    segments: tl.tensor,
    ORDER: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    """input (rows, n), ranks (rows, results) and their tallies -> values, indices (rows, results).

    There is one program for each result, which the tallies have taken for a row of its own.
    """
    pdl_wait()
    result = tl.program_id(0).to(tl.int64)
    row, position = row_and_part(dst.length)
    row_start, rank = input_ptr + row_offset(src, row), tl.load(ranks_ptr + result)
    row_tallies_ptr += result * (input_ptr.dtype.element_ty.primitive_bitwidth // 8 * BUCKETS)
    bucket = bucket_of(row_tallies_ptr, rank)
    top = tl.load(own_ptr + result * segments * OWN_KEYS)
    rank -= tl.load(row_tallies_ptr + bucket)

    exists = tl.arange(0, SEGMENTS) < segments
    tallies_ptr += (result * segments + tl.arange(0, SEGMENTS)) * TALLY_SIZE + bucket
    ties = widened(tl.load(tallies_ptr + 1, exists, other=0) - tl.load(tallies_ptr, exists, other=0), src.length)
    is_earlier = tl.cumsum(ties) < rank
    share = segment_share(src.length, segments)
    start, rank = tl.sum(is_earlier.to(tl.int32)) * share, (rank - tl.sum(tl.where(is_earlier, ties, 0))).to(tl.int32)
    length = tl.minimum(row_length(src) - start, share).to(tl.int32)
    column = start + _column_of_tie(at(row_start, src, start), src, length, top - bucket.to(top.dtype), rank, ORDER)
    if nans_ptr is not None:
        from_nan_on = tl.load(nans_ptr + result)
        column = tl.where(from_nan_on > 0, src.length - from_nan_on, column)
    store_found(row_start, src, (column,), Winners(values_ptr, indices_ptr, row), dst, position, False)
