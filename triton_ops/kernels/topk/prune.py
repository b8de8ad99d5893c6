"""Prune: select among the chunks' maxima first, and read only the k chosen chunks again."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.layout import spread
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.rows import aligned_start, readable_length, row_offset
from triton_ops.kernels.topk.collect import Source, Winners
from triton_ops.kernels.topk.finish import finish
from triton_ops.kernels.topk.loading import load_between
from triton_ops.kernels.topk.maxima import group_maxima
from triton_ops.kernels.topk.order import as_key, key_type, largest
from triton_ops.kernels.topk.search import bounds
from triton_ops.kernels.topk.shortlist import shortlist


@triton.jit
def _streamed_maxima(
    origin: tl.tensor,
    skew: tl.tensor,
    length: tl.tensor,
    src: Rows,
    HAS_LENGTHS: tl.constexpr,
    ORDER: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """They stay in registers. Stored, they would be only 2% more bytes, but writes between the reads cost 6%."""
    maxima, group = tl.zeros((BLOCK // GROUP, GROUP), key_type(origin.dtype.element_ty)), tl.zeros((), tl.int32)
    while group * (GROUP * CHUNK) < length + skew:
        best = spread(group_maxima(origin, skew, length, src, group * GROUP, HAS_LENGTHS, ORDER, CHUNK, GROUP))
        maxima = tl.where(tl.arange(0, BLOCK // GROUP)[:, None] == group, best[None, :], maxima)
        group += 1
    return tl.reshape(maxima, (BLOCK,))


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
    await_previous_launch()
    row, k = tl.program_id(0), dst.length
    length = readable_length(src, lengths_ptr, lengths, row)
    row_start = input_ptr + row_offset(src, row)
    origin, skew = aligned_start(row_start, src)
    chunks_ptr += row.to(tl.int64) * CHOSEN
    slots_ptr += row.to(tl.int64) * WIDTH

    if GROUP is None:
        chunks = chunks // 16 * 16  # already so, but now the compiler knows
        maxima_ptr += row.to(tl.int64) * chunks
        maxima = as_key(tl.load(maxima_ptr + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < chunks, other=0))
    else:
        maxima = _streamed_maxima(origin, skew, length, src, lengths_ptr is not None, ORDER, CHUNK, GROUP, BLOCK)
    low, high = bounds(maxima, k, input_ptr.dtype.element_ty, largest(), LANES, RUN)
    count, low = shortlist(maxima, low, high, k, CHOSEN, 0, chunks_ptr, largest())

    listed = tl.arange(0, CHOSEN) < count
    chunk = spread(tl.load(chunks_ptr + tl.arange(0, CHOSEN), listed, other=0).to(tl.int32))
    columns = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    is_listed = tl.broadcast_to(listed[:, None], columns.shape)
    if not src.contiguous:
        # Triton would lay this load out column by column, and 3.6 miscompiles reductions over a reshape of that.
        columns, is_listed = tl.ravel(columns), tl.ravel(is_listed)
    x = load_between(origin, src, columns, is_listed, skew, length + skew, lengths_ptr is not None, ORDER)
    source, winners = Source(row_start, length, None), Winners(values_ptr, indices_ptr, row)
    finish(
        tl.ravel(x), (low, high), source, src, slots_ptr, winners, dst, ORDER, SORTED, WIDTH, CHUNK, chunks_ptr, skew
    )
