"""The streaming pass: the best key of every chunk of `CHUNK` neighbours in a row.

Chunks are counted from the row's `aligned_start`, so chunk 0 may begin with up to 15 bytes that are not the row's.
Those are never read. A row has `chunks` maxima; any that lie past its end are 0.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.keys import best_key, key_type, largest
from triton_ops.device.loads import load_across, load_between, rotated_parts
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import aligned_start, at, parts_in, readable_length, row_and_part, row_length, row_offset
from triton_ops.device.softmax import PART_WIDTH, capped, of_row, partials_of, store_partials


@triton.jit
def _load_whole_group(origin: tl.tensor, src: Rows, columns: tl.tensor) -> tl.tensor:
    return tl.load(at(origin, src, columns), eviction_policy="evict_first")  # so that stored maxima stay cached


@triton.jit
def group_maxima(
    origin: tl.tensor,
    skew: tl.tensor,
    length: tl.tensor,
    src: Rows,
    first_chunk: tl.tensor,
    HAS_LENGTHS: tl.constexpr,
    ORDER: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Reduces `GROUP` chunks of one row."""
    start = first_chunk.to(tl.int64) * CHUNK
    origin = at(origin, src, start)
    columns = tl.arange(0, GROUP)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    begin = tl.where(first_chunk == 0, skew, 0)
    end = tl.minimum(length - start + skew, GROUP * CHUNK)
    if HAS_LENGTHS and end <= 0:
        best = tl.zeros((GROUP,), key_type(origin.dtype.element_ty))
    elif (begin == 0) & (end == GROUP * CHUNK):
        best = best_key(_load_whole_group(origin, src, columns), 1, ORDER)
    else:
        x = load_between(origin, src, columns, True, begin, end.to(tl.int32), HAS_LENGTHS, ORDER)
        best = best_key(x, 1, ORDER)
    return best


@triton.jit
def _load_logits(
    origin: tl.tensor, skew: tl.tensor, src: Rows, first_chunk: tl.tensor, CHUNK: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Loads `GROUP` chunks of one row. It also returns them as the parts of a softmax, with their mask."""
    WIDTH: tl.constexpr = GROUP * CHUNK
    start = first_chunk.to(tl.int64) * CHUNK
    origin, begin, left = at(origin, src, start), tl.where(first_chunk == 0, skew, 0), row_length(src) - start
    end = tl.minimum(left, WIDTH).to(tl.int32) + skew
    columns = tl.arange(0, GROUP)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    if (begin == 0) & (end >= WIDTH):
        x = _load_whole_group(origin, src, columns)
    else:
        x = load_between(origin, src, columns, True, begin, tl.minimum(end, WIDTH), False, largest())
    by_part, exists = rotated_parts(
        tl.reshape(x, (max(WIDTH // PART_WIDTH, 1), min(WIDTH, PART_WIDTH))), origin, src, skew, end
    )
    return x, by_part, exists


@triton.jit
def maxima_along_kernel(
    input_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    src: Rows,
    lengths: Rows,
    chunks: tl.tensor,
    ORDER: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """input (rows, n) -> maxima (rows, chunks), and perhaps a softmax's partials (rows, parts, 2).

    Neighbouring threads read along a row, which is split over as many programs as it has groups. To take the partials,
    a group must hold whole parts, or the whole row.
    """
    pdl_wait()
    row, group = row_and_part(tl.cdiv(chunks, GROUP))
    length = readable_length(src, lengths_ptr, lengths, row)
    origin, skew = aligned_start(input_ptr + row_offset(src, row), src)
    if partials_ptr is None:
        best = group_maxima(origin, skew, length, src, group * GROUP, lengths_ptr is not None, ORDER, CHUNK, GROUP)
    else:
        x, by_part, exists = _load_logits(origin, skew, src, group * GROUP, CHUNK, GROUP)
        best = best_key(x, 1, ORDER)
        partials = partials_of(capped(by_part, exists, softcap), of_row(inverse_temperature, row, src.total))
        part = group * by_part.shape[0] + tl.arange(0, by_part.shape[0])[:, None]
        parts = parts_in(src.length, PART_WIDTH)
        store_partials(partials_ptr, row, part, parts, partials, part < parts)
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
    SIDE: tl.constexpr,
) -> None:
    """input (rows, n) along a strided `dim` -> maxima (rows, chunks).

    Neighbouring threads read neighbouring rows, and each reduces one chunk of `SIDE` rows.
    """
    pdl_wait()
    row_tile, group = row_and_part(tl.cdiv(chunks, GROUP))
    STEP: tl.constexpr = min(CHUNK, 16 if SIDE == 1 else 8)  # the columns that a thread has in flight
    flat = tl.arange(0, STEP * GROUP * ROWS // SIDE) * SIDE
    row, first = row_tile * ROWS + flat % ROWS, flat // (GROUP * ROWS)
    start = (group * GROUP + flat // ROWS % GROUP).to(tl.int64) * CHUNK
    length = tl.where(row < src.total, readable_length(src, lengths_ptr, lengths, row), 0)
    end = tl.minimum(tl.maximum(length - start, 0), CHUNK).to(tl.int32)
    best = tl.zeros((GROUP * ROWS,), key_type(maxima_ptr.dtype.element_ty))
    for done in range(0, CHUNK, STEP):
        x = load_across(input_ptr, src, row, start + first + done, first + done < end, ORDER, SIDE)
        best = tl.maximum(best, best_key(tl.reshape(x, (STEP, GROUP * ROWS)), 0, ORDER))
    row, chunk = row_tile * ROWS + tl.arange(0, ROWS)[:, None], group * GROUP + tl.arange(0, GROUP)[None, :]
    best = tl.trans(tl.reshape(best, (GROUP, ROWS)))
    tl.store(maxima_ptr + row.to(tl.int64) * chunks + chunk, best, (row < src.total) & (chunk < chunks))
