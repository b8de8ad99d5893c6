"""Sample: one program selects among a row's candidates, and makes up for a threshold that was too low or too high."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.room import own_room
from triton_ops.kernels.rows import aligned_start, readable_length, row_offset
from triton_ops.kernels.topk.collect import Source, Winners
from triton_ops.kernels.topk.finish import copy_listed, finish
from triton_ops.kernels.topk.loading import load_between, load_padded
from triton_ops.kernels.topk.order import key_type, to_key
from triton_ops.kernels.topk.search import extremes
from triton_ops.kernels.topk.shortlist import shortlist_of_keys
from triton_ops.kernels.topk.threshold import guess_threshold, load_group, mark
from triton_ops.kernels.topk.words import pop_bit, tally

_AT_ONCE = tl.constexpr(4)  # loads in flight for each word


@triton.jit
def _append(
    words: tl.tensor, first_column: tl.tensor, row_start: tl.tensor, listed: Source, CAPACITY: tl.constexpr
) -> tl.tensor:
    """Adds the marked elements to a list, as far as they fit. Returns its length as if all did.

    Their values are read again at once, while the cache still has them.
    """
    before, count, rounds = tally(words)
    place = listed.length + before
    while rounds != 0:
        fetched: tl.tuple = ()
        for each in tl.static_range(_AT_ONCE):
            fits = (words != 0) & (place + each < CAPACITY)
            slot, words = pop_bit(words, 32)
            column = first_column + slot
            fetched += ((column, tl.load(row_start + column, fits), fits),)
        for each in tl.static_range(_AT_ONCE):
            column, value, fits = fetched[each]
            tl.store(listed.columns_ptr + place + each, column, fits)
            tl.store(listed.start + place + each, value, fits)
        place, rounds = place + _AT_ONCE, rounds >> _AT_ONCE
    tl.debug_barrier()
    return listed.length + count


@triton.jit
def _shortlist(
    listed: Source,
    lists: Rows,
    k: tl.tensor,
    most: tl.tensor,
    room: tl.tensor,
    ORDER: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> tl.tuple:
    """Lists from `k` to `most` of the best candidates. Returns their count, and two keys that enclose theirs."""
    slots = tl.arange(0, CAPACITY)
    if lists.align > 1:
        x = load_between(listed.start, lists, slots, True, 0, listed.length, True, ORDER)
    else:
        x = load_padded(listed.start, lists, slots, slots < listed.length, ORDER)
    keys = to_key(x, ORDER)
    low, high = extremes(keys, k)
    count, low = shortlist_of_keys(keys, (low, high), k, most, room, lists.align)
    return count, (low, high)


@triton.jit
def _keep_best(
    listed: Source,
    lists: Rows,
    k: tl.tensor,
    room: tl.tensor,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> tl.tensor:
    """Copies the k best candidates in index order, and returns a key that they all reach."""
    count, bounds = _shortlist(listed, lists, k, k, room, ORDER, CAPACITY)
    copy_listed(room, None, count, listed, lists, winners, dst, ORDER, CAPACITY)
    return bounds[0]


@triton.jit
def _list_row(
    row: Source,
    src: Rows,
    k: tl.tensor,
    threshold: tl.tensor,
    cut: tl.tensor,
    full: Source,
    lists: Rows,
    room: tl.tensor,
    HAS_LENGTHS: tl.constexpr,
    ORDER: tl.constexpr,
    GROUP: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> tl.tensor:
    """Streams a row, and lists candidates that hold its k best whatever the threshold. Returns how many.

    The list is given as it is when `full`. Then it keeps its k best, whose worst becomes the threshold, since later
    ties lose. A row that ends with too few candidates is streamed again with no threshold.
    """
    origin, skew = aligned_start(row.start, src)
    count, done, end = 0, skew, row.length + skew
    while done < end:
        start = done // 32 * 32
        x = load_group(origin, src, start, skew, end, HAS_LENGTHS, ORDER, GROUP)
        words = mark(x, start, done, end, threshold, cut + skew, ORDER)
        count = _append(words, start - skew, row.start, Source(full.start, count, full.columns_ptr), CAPACITY)
        done = start + GROUP
        if count > CAPACITY:
            done = tl.load(full.columns_ptr + CAPACITY - 1).to(tl.int32) + 1 + skew
            itself = Winners(full.start, full.columns_ptr, tl.zeros_like(k))
            threshold = _keep_best(full, lists, k, room, itself, lists, ORDER, CAPACITY)
            tl.debug_barrier()
            cut, count = 0, k
        elif (done >= end) & (count < tl.minimum(k, row.length)):
            threshold, cut, count, done = tl.zeros_like(threshold), row.length, 0, skew
    return count


@triton.jit
def sample_kernel(
    input_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    rooms_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    lists: Rows,
    dst: Rows,
    ORDER: tl.constexpr,
    SORTED: tl.constexpr,
    SAMPLE: tl.constexpr,
    RUN: tl.constexpr,
    GROUP: tl.constexpr,
    CAPACITY: tl.constexpr,
    WIDTH: tl.constexpr,
    BUCKETS: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    """With `totals_ptr`, earlier launches have listed the candidates; otherwise this program streams the row itself.

    It also streams a row that they left with no list.
    """
    await_previous_launch()
    row, k = tl.program_id(0), dst.length
    length = readable_length(src, lengths_ptr, lengths, row)
    row_start, room = input_ptr + row_offset(src, row), own_room(rooms_ptr, ROOM)
    candidates_ptr += row.to(tl.int64) * CAPACITY
    columns_ptr += row.to(tl.int64) * CAPACITY
    if totals_ptr is None:
        threshold, cut = guess_threshold(row_start, length, k, CAPACITY, ORDER, SAMPLE, RUN)
        count = tl.zeros((), tl.int32)
    else:
        threshold, cut, count = tl.zeros((), key_type(input_ptr.dtype.element_ty)), length, tl.load(totals_ptr + row)
    if count == 0:
        whole, full = Source(row_start, length, None), Source(candidates_ptr, CAPACITY, columns_ptr)
        count = _list_row(
            whole, src, k, threshold, cut, full, lists, room, lengths_ptr is not None, ORDER, GROUP, CAPACITY
        )

    candidates, winners = Source(candidates_ptr, count, columns_ptr), Winners(values_ptr, indices_ptr, row)
    if not SORTED:
        _keep_best(candidates, lists, k, room, winners, dst, ORDER, CAPACITY)
    else:
        count, bounds = _shortlist(candidates, lists, k, WIDTH, room, ORDER, CAPACITY)
        finish(count, bounds, candidates, lists, room, winners, dst, ORDER, SORTED, WIDTH, BUCKETS)
