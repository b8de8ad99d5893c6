"""From a shortlist to a row's part of the result."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.room import get, put
from triton_ops.kernels.target import threads
from triton_ops.kernels.topk.bitonic import LAST_SLOT, best_first
from triton_ops.kernels.topk.collect import Source, Winners, store_winners
from triton_ops.kernels.topk.loading import load_padded
from triton_ops.kernels.topk.order import to_key
from triton_ops.kernels.topk.ranking import ranks
from triton_ops.kernels.topk.search import extremes
from triton_ops.kernels.topk.shortlist import shortlist_of_keys


@triton.jit
def _fetch(
    slot: tl.tensor, mask: tl.tensor, source: Source, src: Rows, ORDER: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The values and columns behind slots. With a `CHUNK`, those count through the listed chunks laid end to end."""
    column = slot.to(tl.int32)
    if CHUNK is not None:
        column = get(source.chunks, slot // CHUNK, tl.uint16, mask).to(tl.int32) * CHUNK + column % CHUNK
    column -= source.skew
    mask &= column < source.length
    values = load_padded(source.start, src, column, mask, ORDER)
    if source.columns_ptr is not None:
        column = tl.load(source.columns_ptr + column, mask)
    return values, column


@triton.jit
def copy_listed(
    slots: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    source: Source,
    src: Rows,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr = None,
) -> None:
    """Writes out `count` slots of a room: the first ones, or those at the `places` that another room lists.

    A list of candidates may be copied onto itself.
    """
    STEP: tl.constexpr = min(WIDTH, 4 * threads())
    done = 0
    while done < count:
        place = tl.max_contiguous(done + tl.arange(0, STEP), 1)  # one place a thread, so that the stores coalesce
        wins = place < count
        slot = get(slots, place if places is None else get(places, place, tl.uint16, wins), tl.uint16, wins)
        values, columns = _fetch(slot, wins, source, src, ORDER, CHUNK)
        if source.columns_ptr is not None:
            tl.debug_barrier()
        store_winners(winners, dst, place, values, columns, wins)
        done += STEP


@triton.jit
def _write_ranked(
    entries: tl.tuple,
    rank: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    source: Source,
    src: Rows,
    room: tl.tensor,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    slot, values, columns = entries
    wins = (tl.arange(0, rank.numel) < count) & (rank < k)
    if rank.numel <= max(threads(), 128):
        store_winners(winners, dst, rank, values, columns, wins)
    else:  # so many scattered stores would take longer than fetching again
        tl.debug_barrier()
        put(room, rank, slot.to(tl.uint16), wins)
        tl.debug_barrier()
        copy_listed(room, None, k, source, src, winners, dst, ORDER, rank.numel, CHUNK)


@triton.jit
def finish(
    count: tl.tensor,
    bounds: tl.tuple,
    source: Source,
    src: Rows,
    room: tl.tensor,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    SORTED: tl.constexpr,
    WIDTH: tl.constexpr,
    BUCKETS: tl.constexpr,
    CHUNK: tl.constexpr = None,
) -> None:
    """Writes the k best of a shortlist, whose keys the `bounds` enclose. With no `BUCKETS`, the network sorts them.

    Any shortlist that fits in `WIDTH` will do, because its surplus is far cheaper to drop here than among all keys.
    If the source's length is below k, it has padding among its best.
    """
    k, place = dst.length, tl.arange(0, WIDTH)
    slot = get(room, place, tl.uint16)
    values, columns = _fetch(slot, place < count, source, src, ORDER, CHUNK)
    if not SORTED:
        shortlist_of_keys(to_key(values, ORDER), bounds, k, k, room + 2 * WIDTH, 1)
        copy_listed(room, room + 2 * WIDTH, k, source, src, winners, dst, ORDER, WIDTH, CHUNK)
    elif BUCKETS is None:
        slot = tl.where(place < count, slot, LAST_SLOT)
        slot = best_first(to_key(values, ORDER), slot, values.dtype.primitive_bitwidth)
        values, columns = _fetch(slot, place < k, source, src, ORDER, CHUNK)
        store_winners(winners, dst, place, values, columns, place < k)
    else:
        rank = ranks(to_key(values, ORDER), count, bounds, room, BUCKETS)
        _write_ranked((slot, values, columns), rank, count, k, source, src, room, winners, dst, ORDER, CHUNK)


@triton.jit
def sort_all(
    count: tl.tensor,
    k: tl.tensor,
    source: Source,
    src: Rows,
    room: tl.tensor,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    WIDTH: tl.constexpr,
    BUCKETS: tl.constexpr,
) -> None:
    """Writes the `k` best of the first `count` slots, sorted, with no shortlist."""
    slot = tl.arange(0, WIDTH)
    values, columns = _fetch(slot, slot < count, source, src, ORDER, None)
    rank = ranks(to_key(values, ORDER), count, extremes(to_key(values, ORDER), count), room, BUCKETS)
    _write_ranked((slot, values, columns), rank, count, k, source, src, room, winners, dst, ORDER, None)
