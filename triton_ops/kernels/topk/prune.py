"""Prune: select among the chunks' maxima first, and read only the k chosen chunks again."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.layout import spread
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.room import get, own_room
from triton_ops.kernels.rows import aligned_start, readable_length, row_offset
from triton_ops.kernels.topk.collect import Source, Winners
from triton_ops.kernels.topk.finish import finish
from triton_ops.kernels.topk.loading import load_between
from triton_ops.kernels.topk.maxima import group_maxima
from triton_ops.kernels.topk.order import as_key, key_type, largest
from triton_ops.kernels.topk.search import lane_maxima
from triton_ops.kernels.topk.shortlist import shortlist, shortlist_of_keys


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
    return spread(maxima)


@triton.jit
def prune_kernel(
    input_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    rooms_ptr: tl.tensor,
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
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BUCKETS: tl.constexpr,
    ROOM: tl.constexpr,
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
    chosen = own_room(rooms_ptr, ROOM)
    room = chosen + 2 * CHOSEN

    if GROUP is None:
        chunks = chunks // 16 * 16  # already so, but now the compiler knows
        maxima_ptr += row.to(tl.int64) * chunks
        maxima = as_key(tl.load(maxima_ptr + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < chunks, other=0))
    else:
        maxima = _streamed_maxima(origin, skew, length, src, lengths_ptr is not None, ORDER, CHUNK, GROUP, BLOCK)
    VECTOR: tl.constexpr = 128 // input_ptr.dtype.element_ty.primitive_bitwidth
    _, low, high = lane_maxima(maxima, k, largest(), LANES, VECTOR if GROUP is None else 1)
    count, low = shortlist_of_keys(maxima, (low, high), k, CHOSEN, chosen, VECTOR if GROUP is None else 1)

    # Triton would lay a strided load of two axes out column by column, and 3.6 miscompiles reductions over that.
    LOAD: tl.constexpr = VECTOR if src.contiguous else 1
    slot = tl.arange(0, CHOSEN * CHUNK // LOAD) * LOAD
    columns = get(chosen, slot // CHUNK, tl.uint16).to(tl.int32) * CHUNK + slot % CHUNK
    is_listed = slot < count * CHUNK
    if src.contiguous:
        columns = tl.multiple_of(columns, LOAD)[:, None] + tl.arange(0, LOAD)[None, :]
        is_listed = tl.broadcast_to(is_listed[:, None], columns.shape)
    x = load_between(origin, src, columns, is_listed, skew, length + skew, lengths_ptr is not None, ORDER)
    first = tl.where(get(chosen, tl.zeros_like(skew), tl.uint16) == 0, skew, 0)
    count, low = shortlist(tl.ravel(x), (low, high), k, WIDTH, first, room, ORDER, LOAD)
    source, winners = Source(row_start, length, None, skew, chosen), Winners(values_ptr, indices_ptr, row)
    finish(count, (low, high), source, src, room, winners, dst, ORDER, SORTED, WIDTH, BUCKETS, CHUNK)
