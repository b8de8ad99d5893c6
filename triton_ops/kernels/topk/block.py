"""Block: one program holds one whole row in its registers."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.exponentials import SPAN, capped, of_row, partials_of, store_partials
from triton_ops.kernels.layout import as_held
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.room import own_room
from triton_ops.kernels.rows import readable_length, row_offset
from triton_ops.kernels.topk.bitonic import best_first
from triton_ops.kernels.topk.collect import Source, Winners, copy_winners, store_winners
from triton_ops.kernels.topk.finish import finish, sort_all
from triton_ops.kernels.topk.loading import load_between, load_padded
from triton_ops.kernels.topk.order import to_key
from triton_ops.kernels.topk.search import bounds, by_histograms, lane_maxima
from triton_ops.kernels.topk.shortlist import shortlist


@triton.jit
def block_kernel(
    input_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    rooms_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    src: Rows,
    lengths: Rows,
    dst: Rows,
    ORDER: tl.constexpr,
    SORTED: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    BUCKETS: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    """Bounds the k-th best key from a few maxima, lists what passes, and sorts only that.

    The bound is only a starting point: `shortlist` counts every key against it and searches on until the list fits.
    With no `ROOM`, too many win for a list to pay: the network takes the whole row, or the winners are copied straight
    from it, `WIDTH` elements at a time.
    """
    await_previous_launch(LETS_NEXT_START=lengths_ptr is not None or partials_ptr is not None)
    row, k = tl.program_id(0), dst.length
    length = readable_length(src, lengths_ptr, lengths, row)
    row_start = input_ptr + row_offset(src, row)
    columns = tl.arange(0, BLOCK)
    VECTOR: tl.constexpr = src.align
    if VECTOR > 1:
        x = load_between(row_start, src, columns, True, 0, length, lengths_ptr is not None, ORDER)
    else:
        x = load_padded(row_start, src, columns, columns < length, ORDER)
    if partials_ptr is not None:
        spans = tl.reshape(capped(x, columns < length, softcap), (max(BLOCK // SPAN, 1), min(BLOCK, SPAN)))
        partials = partials_of(spans, of_row(inverse_temperature, row, src.total))
        span, parts = tl.arange(0, spans.shape[0])[:, None], tl.cdiv(length, SPAN)
        store_partials(partials_ptr, row, span, parts, partials, span < parts)
    source, winners = Source(row_start, length, None), Winners(values_ptr, indices_ptr, row)
    if ROOM is None and SORTED:
        wins, best = columns < k, best_first(to_key(x, ORDER), columns, x.dtype.primitive_bitwidth)
        values = load_padded(row_start, src, best, wins & (best < length), ORDER)
        store_winners(winners, dst, columns, values, best, wins)
    elif ROOM is None:
        _, low, high = lane_maxima(x, k, ORDER, LANES, VECTOR)
        threshold, above = by_histograms(as_held(to_key(x, ORDER), VECTOR), low, high, k, k)
        copy_winners(source, src, tl.maximum(length, k), (threshold, k - above), winners, dst, ORDER, WIDTH)
    elif SORTED and WIDTH >= BLOCK:
        room = own_room(rooms_ptr, ROOM)
        sort_all(tl.maximum(length, k), k, source, src, room, winners, dst, ORDER, WIDTH, BUCKETS)
    else:
        room = own_room(rooms_ptr, ROOM)
        low, high = bounds(x, k, WIDTH, ORDER, LANES, VECTOR)
        count, low = shortlist(x, (low, high), k, WIDTH, 0, room, ORDER, VECTOR)
        finish(count, (low, high), source, src, room, winners, dst, ORDER, SORTED, WIDTH, BUCKETS)
