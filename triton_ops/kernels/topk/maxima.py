"""The streaming pass: the best key of every chunk of `CHUNK` neighbours in a row.

Chunks are counted from the row's `aligned_start`, so chunk 0 may begin with up to 15 bytes that are not the row's.
Those are never read. A row has `chunks` maxima; any that lie past its end are 0.
"""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.exponentials import partial_of, store_partial
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.rows import aligned_start, at, readable_length, row_and_part, row_offset
from triton_ops.kernels.topk.loading import load_between, load_padded
from triton_ops.kernels.topk.order import best_key, key_type, to_key


@triton.jit
def _reduce(x: tl.tensor, partials_ptr: tl.tensor, inverse_temperature: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    if partials_ptr is not None:
        store_partial(partials_ptr, tl.program_id(0), partial_of(x, inverse_temperature, None), None)
    return best_key(x, 1, ORDER)


@triton.jit
def group_maxima(
    origin: tl.tensor,
    skew: tl.tensor,
    length: tl.tensor,
    partials_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    src: Rows,
    first_chunk: tl.tensor,
    HAS_LENGTHS: tl.constexpr,
    ORDER: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Reduces `GROUP` chunks of one row. A program that also takes a softmax's partial does so only once."""
    start = first_chunk.to(tl.int64) * CHUNK
    origin = at(origin, src, start)
    columns = tl.arange(0, GROUP)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    begin = tl.where(first_chunk == 0, skew, 0)
    end = tl.minimum(length - start + skew, GROUP * CHUNK)
    if HAS_LENGTHS and end <= 0:
        best = tl.zeros((GROUP,), key_type(origin.dtype.element_ty))
    elif (begin == 0) & (end == GROUP * CHUNK):
        x = tl.load(at(origin, src, columns), eviction_policy="evict_first")  # so that stored maxima stay cached
        best = _reduce(x, partials_ptr, inverse_temperature, ORDER)
    else:
        x = load_between(origin, src, columns, True, begin, end.to(tl.int32), HAS_LENGTHS, ORDER)
        best = _reduce(x, partials_ptr, inverse_temperature, ORDER)
    return best


@triton.jit
def maxima_along_kernel(
    input_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    src: Rows,
    lengths: Rows,
    chunks: tl.tensor,
    ORDER: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Neighbouring threads read along a row, which is split over as many programs as it has groups."""
    await_previous_launch()
    row, group = row_and_part(tl.cdiv(chunks, GROUP))
    length = readable_length(src, lengths_ptr, lengths, row)
    origin, skew = aligned_start(input_ptr + row_offset(src, row), src)
    HAS_LENGTHS: tl.constexpr = lengths_ptr is not None
    best = group_maxima(
        origin, skew, length, partials_ptr, inverse_temperature, src, group * GROUP, HAS_LENGTHS, ORDER, CHUNK, GROUP
    )
    chunk = group * GROUP + tl.arange(0, GROUP)
    tl.store(maxima_ptr + row.to(tl.int64) * chunks + chunk, best, chunk < chunks)


@triton.jit
def maxima_across_kernel(
    input_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    chunks: tl.tensor,
    ORDER: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """For a strided `dim`: neighbouring threads read neighbouring rows, and each reduces one chunk."""
    await_previous_launch()
    band, group = row_and_part(tl.cdiv(chunks, GROUP))
    thread = tl.arange(0, GROUP * ROWS)
    row, chunk = band * ROWS + thread % ROWS, group * GROUP + thread // ROWS
    start = chunk.to(tl.int64) * CHUNK
    origin = at(input_ptr + row_offset(src, row), src, start)
    length = tl.where(row < src.total, readable_length(src, lengths_ptr, lengths, row), 0)
    end = tl.minimum(tl.maximum(length - start, 0), CHUNK).to(tl.int32)
    best = tl.zeros(thread.shape, key_type(maxima_ptr.dtype.element_ty))
    for column in tl.range(CHUNK, loop_unroll_factor=min(CHUNK, 16)):
        x = load_padded(origin, src, tl.cast(column, tl.int32), column < end, ORDER)
        best = tl.maximum(best, to_key(x, ORDER))
    tl.store(maxima_ptr + row.to(tl.int64) * chunks + chunk, best, (row < src.total) & (chunk < chunks))
