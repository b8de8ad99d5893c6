"""Writing winners out. Given the k-th best key, a running count puts them in index order with no list."""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.layout import spread
from triton_ops.kernels.rows import at, row_offset
from triton_ops.kernels.topk.loading import load_padded
from triton_ops.kernels.topk.order import to_key


class Source(NamedTuple):
    """What a program selects from: a row, or a list of candidates whose columns are at `columns_ptr`.

    Its `Rows` go beside it, because Triton turns the constants in a tuple into tensors when the tuple is assigned.
    """

    start: tl.tensor
    length: tl.tensor  # what follows is padding
    columns_ptr: tl.tensor
    skew: tl.tensor = 0  # the slots that come before its first element
    chunks: tl.tensor = None  # a room that lists which chunks of a row the slots count through


class Winners(NamedTuple):
    """Where the winners of `row` go."""

    values_ptr: tl.tensor
    indices_ptr: tl.tensor
    row: tl.tensor


@triton.jit
def store_winners(
    winners: Winners, dst: Rows, place: tl.tensor, values: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> None:
    offset = row_offset(dst, winners.row)
    tl.store(at(winners.values_ptr + offset, dst, place), values, mask)
    tl.store(at(winners.indices_ptr + offset, dst, place), columns.to(tl.int64), mask)


@triton.jit
def running_count(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sum before each element, and the total. In one `tl.cumsum`, each element would add up all warps' sums."""
    by_warp = tl.reshape(x, (x.numel // 32, 32))
    sums = spread(tl.sum(by_warp, 1))
    return tl.reshape(tl.cumsum(by_warp, 1) + (tl.cumsum(sums) - sums)[:, None], x.shape) - x, tl.sum(sums)


@triton.jit
def place_winners(keys: tl.tensor, threshold: tl.tensor, ties: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """The keys above `threshold` win, and the first `ties` that equal it. Returns which, their places, and both counts.

    One scan counts both kinds:  | better keys, 16 bits | ties, 16 bits |
    """
    kinds = tl.where(keys > threshold, 1 << 16, ((keys == threshold) & exists).to(tl.int32))
    before, total = running_count(kinds)
    wins = (keys > threshold) | ((kinds == 1) & ((before & 0xFFFF) < ties))
    return wins, (before >> 16) + tl.minimum(before & 0xFFFF, ties), total >> 16, tl.minimum(total & 0xFFFF, ties)


@triton.jit
def copy_winners(
    source: Source,
    src: Rows,
    count: tl.tensor,
    kth: tl.tuple,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    STEP: tl.constexpr,
    first: tl.tensor,
    written: tl.tensor,
    is_list: tl.tensor,
) -> None:
    """Copies the winners among `count` elements from the `first` to the places from `written` on.

    `kth` is the threshold and the ties that win. The source's length counts from the `first`, and its columns are used
    only if it `is_list`.
    """
    threshold, ties = kth
    origin, done, written = at(source.start, src, first), 0, written + tl.zeros_like(ties)
    while done < count:
        slots = tl.max_contiguous(done + tl.arange(0, STEP), 1)  # one slot a thread, so that the stores coalesce
        x = load_padded(origin, src, slots, slots < source.length, ORDER)
        columns = first + slots
        if source.columns_ptr is not None:
            listed = tl.load(source.columns_ptr + columns, is_list & (slots < source.length))
            columns = tl.where(is_list, listed, columns)
        wins, place, better, tied = place_winners(to_key(x, ORDER), threshold, ties, slots < count)
        store_winners(winners, dst, written + place, x, columns, wins)
        written, ties, done = written + better + tied, ties - tied, done + STEP
