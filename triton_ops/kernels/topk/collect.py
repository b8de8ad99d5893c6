"""Writing winners out. Given the k-th best key, a running count puts them in index order with no list."""

import triton
import triton.language as tl

from triton_ops.kernels.layout import spread
from triton_ops.kernels.rows import at, row_offset
from triton_ops.kernels.topk.loading import load_padded
from triton_ops.kernels.topk.order import to_key
from triton_ops.runtime.rows import Rows


@triton.jit
def store_winners(
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    dst: Rows,
    row: tl.tensor,
    place: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
) -> None:
    offset = row_offset(dst, row)
    tl.store(at(values_ptr + offset, dst, place), values, mask)
    tl.store(at(indices_ptr + offset, dst, place), columns.to(tl.int64), mask)


@triton.jit
def _running_count(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sum before each element, and the total. In one `tl.cumsum`, each element would add up all warps' sums."""
    by_warp = tl.reshape(x, (x.numel // 32, 32))
    sums = spread(tl.sum(by_warp, 1))
    return tl.reshape(tl.cumsum(by_warp, 1) + (tl.cumsum(sums) - sums)[:, None], x.shape) - x, tl.sum(sums)


@triton.jit
def seat(keys: tl.tensor, threshold: tl.tensor, ties: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """The keys above `threshold` win, and the first `ties` that equal it. Returns which, their places, and both counts.

    One scan counts both kinds:  | better keys, 16 bits | ties, 16 bits |
    """
    kinds = tl.where(keys > threshold, 1 << 16, ((keys == threshold) & exists).to(tl.int32))
    before, total = _running_count(kinds)
    wins = (keys > threshold) | ((kinds == 1) & ((before & 0xFFFF) < ties))
    return wins, (before >> 16) + tl.minimum(before & 0xFFFF, ties), total >> 16, tl.minimum(total & 0xFFFF, ties)


@triton.jit
def copy_winners(
    row_start: tl.tensor,
    src: Rows,
    start: tl.tensor,
    length: tl.tensor,
    readable: tl.tensor,
    columns_ptr: tl.tensor,
    is_list: tl.tensor,
    threshold: tl.tensor,
    ties: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    dst: Rows,
    row: tl.tensor,
    written: tl.tensor,
    ORDER: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Copies the winners among `length` elements from `start` to the places from `written` on.

    The elements after the first `readable` are padding. If the source `is_list` of candidates, their columns are at
    `columns_ptr`. A list may be copied onto itself.
    """
    origin, done, written = at(row_start, src, start), 0, written + tl.zeros_like(ties)
    while done < length:
        slots = tl.max_contiguous(done + tl.arange(0, STEP), 1)  # one slot a thread, so that the stores coalesce
        x = load_padded(origin, src, slots, slots < readable, ORDER)
        columns = start + slots
        if columns_ptr is not None:
            columns = tl.where(is_list, tl.load(columns_ptr + columns, is_list & (slots < readable)), columns)
            tl.debug_barrier()
        wins, place, better, tied = seat(to_key(x, ORDER), threshold, ties, slots < length)
        store_winners(values_ptr, indices_ptr, dst, row, written + place, x, columns, wins)
        written, ties, done = written + better + tied, ties - tied, done + STEP
