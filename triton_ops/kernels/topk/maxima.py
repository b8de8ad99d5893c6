"""The streaming pass: the best key of every chunk of `CHUNK` neighbours in a row.

Chunks are counted from the row's `aligned_start`, so chunk 0 may begin with up to 15 bytes that are not the row's.
Those are never read. A row has `chunks` maxima; any that lie past its end are 0.
"""

import triton
import triton.language as tl

from triton_ops.kernels.rows import aligned_start, at, row_and_part, row_length, row_offset
from triton_ops.kernels.topk.order import best_key, load_padded, to_key, unsigned_type
from triton_ops.runtime.rows import Rows


@triton.jit
def store_maxima(
    origin: tl.tensor,
    skew: tl.tensor,
    maxima_ptr: tl.tensor,
    src: Rows,
    chunks: tl.tensor,
    first_chunk: tl.tensor,
    LARGEST: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Reduces `GROUP` chunks of one row."""
    start = first_chunk.to(tl.int64) * CHUNK
    origin = at(origin, src, start)
    columns = tl.arange(0, GROUP)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    begin = tl.where(first_chunk == 0, skew, 0)
    end = tl.minimum(row_length(src) - start + skew, GROUP * CHUNK).to(tl.int32)
    # Full groups stay unmasked: a mask on an unaligned row makes every load one element wide.
    if (begin == 0) & (end == GROUP * CHUNK):
        best = best_key(tl.load(at(origin, src, columns)), 1, LARGEST)
    else:
        best = best_key(load_padded(origin, src, columns, (columns >= begin) & (columns < end), LARGEST), 1, LARGEST)
    chunk = first_chunk + tl.arange(0, GROUP)
    tl.store(maxima_ptr + chunk, best, chunk < chunks)


@triton.jit
def maxima_along_kernel(
    input_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    src: Rows,
    chunks: tl.tensor,
    LARGEST: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Neighbouring threads read along a row, which is split over as many programs as it has groups."""
    row, group = row_and_part(tl.cdiv(chunks, GROUP))
    origin, skew = aligned_start(input_ptr + row_offset(src, row), src)
    store_maxima(
        origin, skew, maxima_ptr + row.to(tl.int64) * chunks, src, chunks, group * GROUP, LARGEST, CHUNK, GROUP
    )


@triton.jit
def maxima_across_kernel(
    input_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    src: Rows,
    chunks: tl.tensor,
    LARGEST: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """For a strided `dim`: neighbouring threads read neighbouring rows, and each reduces one chunk."""
    band, group = row_and_part(tl.cdiv(chunks, GROUP))
    thread = tl.arange(0, GROUP * ROWS)
    row, chunk = band * ROWS + thread % ROWS, group * GROUP + thread // ROWS
    start = chunk.to(tl.int64) * CHUNK
    origin = at(input_ptr + row_offset(src, row), src, start)
    end = tl.where(row < src.total, tl.minimum(src.length - start, CHUNK), 0).to(tl.int32)
    best = tl.zeros(thread.shape, unsigned_type(max(maxima_ptr.dtype.element_ty.primitive_bitwidth, 32)))
    for column in tl.range(CHUNK, loop_unroll_factor=min(CHUNK, 16)):
        x = load_padded(origin, src, tl.cast(column, tl.int32), column < end, LARGEST)
        best = tl.maximum(best, to_key(x, LARGEST))
    tl.store(maxima_ptr + row.to(tl.int64) * chunks + chunk, best, (row < src.total) & (chunk < chunks))
