"""Prune: select among the chunks' maxima first, and read only the k chosen chunks again."""

import triton
import triton.language as tl

from triton_ops.kernels.hints import await_previous_launch, prefetch
from triton_ops.kernels.layout import spread
from triton_ops.kernels.rows import aligned_start, readable_length, row_offset
from triton_ops.kernels.topk.finish import finish
from triton_ops.kernels.topk.loading import load_between
from triton_ops.kernels.topk.maxima import store_maxima
from triton_ops.kernels.topk.order import as_key, to_key
from triton_ops.kernels.topk.shortlist import bounds, shortlist
from triton_ops.runtime.rows import Rows


@triton.jit
def prune_kernel(
    input_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    dst: Rows,
    chunks: tl.tensor,
    ORDER: tl.constexpr,
    SORTED: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    RUN: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program a row. With a `GROUP` it streams the row itself; with none, the maxima are already stored.

    Exact on any data: if an element's chunk is not chosen, then k chunks each hold an element that is better, or
    equal and earlier, because ties between maxima go to the lower chunk.
    """
    await_previous_launch(ORDER)
    row, k = tl.program_id(0), dst.length
    length = readable_length(src, lengths_ptr, lengths, row)
    row_start = input_ptr + row_offset(src, row)
    origin, skew = aligned_start(row_start, src)
    chunks = chunks // 16 * 16  # already so, but now the compiler knows
    maxima_ptr += row.to(tl.int64) * chunks
    chunks_ptr += row.to(tl.int64) * CHOSEN
    slots_ptr += row.to(tl.int64) * WIDTH

    if GROUP is not None:
        done = tl.zeros((), tl.int32)
        if ORDER.lab & 32:
            prefetch(origin, skew + GROUP * CHUNK, length + skew, GROUP * CHUNK)
        while done < chunks:
            if ORDER.lab & 48:
                prefetch(origin, (done + (2 if ORDER.lab & 32 else 1) * GROUP) * CHUNK, length + skew, GROUP * CHUNK)
            store_maxima(
                origin,
                skew,
                length,
                maxima_ptr,
                None,
                None,
                src,
                chunks,
                done,
                lengths_ptr is not None,
                ORDER,
                CHUNK,
                GROUP,
            )
            done += GROUP
        tl.debug_barrier()

    maxima = as_key(tl.load(maxima_ptr + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < chunks, other=0))
    low, high = bounds(maxima, k, LANES, RUN)
    count, low = shortlist(maxima, low, high, k, CHOSEN, 0, chunks_ptr)

    listed = tl.arange(0, CHOSEN) < count
    chunk = spread(tl.load(chunks_ptr + tl.arange(0, CHOSEN), listed, other=0).to(tl.int32))
    columns = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    is_listed = tl.broadcast_to(listed[:, None], columns.shape)
    if not src.contiguous:
        # Triton would lay this load out column by column, and 3.6 miscompiles reductions over a reshape of that.
        columns, is_listed = tl.ravel(columns), tl.ravel(is_listed)
    x = load_between(origin, src, columns, is_listed, skew, length + skew, lengths_ptr is not None, ORDER)
    keys = tl.ravel(to_key(x, ORDER))
    first = tl.where(tl.load(chunks_ptr) == 0, skew, 0)
    finish(keys, low, high, first, row_start, src, length, chunks_ptr, skew, None, slots_ptr, values_ptr, indices_ptr, dst, CHUNK, ORDER, SORTED, WIDTH)
