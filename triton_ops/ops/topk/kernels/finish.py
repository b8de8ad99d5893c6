"""From a candidate list to a row's part of the result."""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.bitonic import LAST_ITEM, best_first
from triton_ops.device.keys import to_key
from triton_ops.device.loads import load_padded
from triton_ops.device.rows import Winners, store_winners
from triton_ops.device.smem import smem_load, smem_store
from triton_ops.device.target import threads
from triton_ops.ops.topk.kernels.candidates import extremes, list_candidates_by_key
from triton_ops.ops.topk.kernels.ranking import ranks


class Source(NamedTuple):
    """What a program selects from: a row, or a list of candidates whose columns are at `columns_ptr`.

    Its `Rows` go beside it, because Triton turns the constants in a tuple into tensors when the tuple is assigned.
    """

    start: tl.tensor
    length: tl.tensor  # what follows is padding
    columns_ptr: tl.tensor
    skew: tl.tensor = 0  # the items that come before its first element
    chunks: tl.tensor = None  # an smem buffer that lists which chunks of a row the items count through


@triton.jit
def _fetch(
    item: tl.tensor, mask: tl.tensor, source: Source, src: Rows, ORDER: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The values and columns behind items. With a `CHUNK`, those count through the listed chunks laid end to end."""
    column = item.to(tl.int32)
    if CHUNK is not None:
        column = smem_load(source.chunks, item // CHUNK, tl.uint16, mask).to(tl.int32) * CHUNK + column % CHUNK
    column -= source.skew
    mask &= column < source.length
    values = load_padded(source.start, src, column, mask, ORDER)
    if source.columns_ptr is not None:
        column = tl.load(source.columns_ptr + column, mask)
    return values, column


@triton.jit
def copy_listed(
    items: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    source: Source,
    src: Rows,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr = None,
) -> None:
    """Writes out `count` items from shared memory: the first ones, or those at the `positions` listed there.

    A list of candidates may be copied onto itself.
    """
    STEP: tl.constexpr = min(WIDTH, 4 * threads())
    done = 0
    while done < count:
        position = tl.max_contiguous(done + tl.arange(0, STEP), 1)  # one position a thread, so that the stores coalesce
        wins = position < count
        item = smem_load(
            items, position if positions is None else smem_load(positions, position, tl.uint16, wins), tl.uint16, wins
        )
        values, columns = _fetch(item, wins, source, src, ORDER, CHUNK)
        if source.columns_ptr is not None:
            tl.debug_barrier()
        store_winners(winners, dst, position, values, columns, wins)
        done += STEP


@triton.jit
def _write_ranked(
    entries: tl.tuple,
    rank: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    source: Source,
    src: Rows,
    smem: tl.tensor,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    item, values, columns = entries
    wins = (tl.arange(0, rank.numel) < count) & (rank < k)
    if rank.numel <= max(threads(), 128):
        store_winners(winners, dst, rank, values, columns, wins)
    else:  # so many scattered stores would take longer than fetching again
        tl.debug_barrier()
        smem_store(smem, rank, item.to(tl.uint16), wins)
        tl.debug_barrier()
        copy_listed(smem, None, k, source, src, winners, dst, ORDER, rank.numel, CHUNK)


@triton.jit
def finish(
    count: tl.tensor,
    bounds: tl.tuple,
    source: Source,
    src: Rows,
    smem: tl.tensor,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    SORTED: tl.constexpr,
    WIDTH: tl.constexpr,
    BUCKETS: tl.constexpr,
    CHUNK: tl.constexpr = None,
) -> None:
    """Writes the k best of a candidate list, whose keys the `bounds` enclose. With no `BUCKETS`, the network sorts.

    Any candidate list that fits in `WIDTH` will do, because its surplus is far cheaper to drop here than among all
    keys. If the source's length is below k, it has padding among its best.
    """
    k, position = dst.length, tl.arange(0, WIDTH)
    item = smem_load(smem, position, tl.uint16)
    values, columns = _fetch(item, position < count, source, src, ORDER, CHUNK)
    if not SORTED:
        list_candidates_by_key(to_key(values, ORDER), bounds, k, k, smem + 2 * WIDTH, 1)
        copy_listed(smem, smem + 2 * WIDTH, k, source, src, winners, dst, ORDER, WIDTH, CHUNK)
    elif BUCKETS is None:
        item = tl.where(position < count, item, LAST_ITEM)
        item = best_first(to_key(values, ORDER), item, values.dtype.primitive_bitwidth)
        values, columns = _fetch(item, position < k, source, src, ORDER, CHUNK)
        store_winners(winners, dst, position, values, columns, position < k)
    else:
        rank = ranks(to_key(values, ORDER), count, bounds, smem, BUCKETS)
        _write_ranked((item, values, columns), rank, count, k, source, src, smem, winners, dst, ORDER, CHUNK)


@triton.jit
def sort_all(
    count: tl.tensor,
    k: tl.tensor,
    source: Source,
    src: Rows,
    smem: tl.tensor,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    WIDTH: tl.constexpr,
    BUCKETS: tl.constexpr,
) -> None:
    """Writes the `k` best of the first `count` items, sorted, with no candidate list."""
    item = tl.arange(0, WIDTH)
    values, columns = _fetch(item, item < count, source, src, ORDER, None)
    rank = ranks(to_key(values, ORDER), count, extremes(to_key(values, ORDER), count), smem, BUCKETS)
    _write_ranked((item, values, columns), rank, count, k, source, src, smem, winners, dst, ORDER, None)
