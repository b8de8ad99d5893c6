"""Block: one program holds one whole row in its registers."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.exponentials import SPAN, capped, of_row, partials_of, store_partials
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.room import own_room
from triton_ops.kernels.rows import readable_length, row_offset
from triton_ops.kernels.topk.bitonic import best_first
from triton_ops.kernels.topk.collect import Source, Winners, store_winners
from triton_ops.kernels.topk.finish import copy_listed, finish, sort_all
from triton_ops.kernels.topk.loading import load_between, load_padded
from triton_ops.kernels.topk.order import to_key
from triton_ops.kernels.topk.search import bounds, lane_maxima
from triton_ops.kernels.topk.shortlist import shortlist, shortlist_of_keys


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
    ONLY_WINNERS: tl.constexpr,
) -> None:
    """Bounds the k-th best key from a few maxima, lists what passes, and sorts only that.

    The bound is only a starting point: `shortlist` counts every key against it and searches on until the list fits.
    Where too many win for that to pay, the whole row is sorted, by the network if there is no `ROOM`. Or, in index
    order, it is searched until the list has `ONLY_WINNERS`.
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
    if ROOM is None:
        wins, best = columns < k, best_first(to_key(x, ORDER), columns, x.dtype.primitive_bitwidth)
        values = load_padded(row_start, src, best, wins & (best < length), ORDER)
        store_winners(winners, dst, columns, values, best, wins)
    elif ONLY_WINNERS:
        room = own_room(rooms_ptr, ROOM)
        _, low, high = lane_maxima(x, k, ORDER, LANES, VECTOR)
        shortlist_of_keys(to_key(x, ORDER), (low, high), k, k, room, VECTOR)
        copy_listed(room, None, k, source, src, winners, dst, ORDER, WIDTH)
    elif SORTED and WIDTH >= BLOCK:
        room = own_room(rooms_ptr, ROOM)
        sort_all(tl.maximum(length, k), k, source, src, room, winners, dst, ORDER, WIDTH, BUCKETS)
    else:
        room = own_room(rooms_ptr, ROOM)
        low, high = bounds(x, k, WIDTH, ORDER, LANES, VECTOR)
        count, low = shortlist(x, (low, high), k, WIDTH, 0, room, ORDER, VECTOR)
        finish(count, (low, high), source, src, room, winners, dst, ORDER, SORTED, WIDTH, BUCKETS)
