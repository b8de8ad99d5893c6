"""Sample: one program selects among a row's candidates, and makes up for a threshold that was too low or too high."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.bitmasks import pop_bit, tally
from triton_ops.device.keys import key_type, to_key
from triton_ops.device.loads import load_between, load_group, load_padded
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import Winners, aligned_start, readable_length, row_offset
from triton_ops.device.smem import program_smem
from triton_ops.ops.topk.kernels.candidates import extremes, list_candidates_by_key
from triton_ops.ops.topk.kernels.finish import Source, copy_listed, finish
from triton_ops.ops.topk.kernels.threshold import guess_threshold, mark

_AT_ONCE = tl.constexpr(4)  # loads in flight for each bitmask


@triton.jit
def _append(
    bitmasks: tl.tensor, first_column: tl.tensor, row_start: tl.tensor, listed: Source, CAPACITY: tl.constexpr
) -> tl.tensor:
    """Adds the marked elements to a list, as far as they fit. Returns its length as if all did.

    Their values are read again at once, while the cache still has them.
    """
    before, count, rounds = tally(bitmasks)
    position = listed.length + before
    while rounds != 0:
        fetched: tl.tuple = ()
        for each in tl.static_range(_AT_ONCE):
            fits = (bitmasks != 0) & (position + each < CAPACITY)
            item, bitmasks = pop_bit(bitmasks, 32)
            column = first_column + item
            fetched += ((column, tl.load(row_start + column, fits), fits),)
        for each in tl.static_range(_AT_ONCE):
            column, value, fits = fetched[each]
            tl.store(listed.columns_ptr + position + each, column, fits)
            tl.store(listed.start + position + each, value, fits)
        position, rounds = position + _AT_ONCE, rounds >> _AT_ONCE
    tl.debug_barrier()
    return listed.length + count


@triton.jit
def _best_candidates(
    listed: Source,
    lists: Rows,
    k: tl.tensor,
    most: tl.tensor,
    smem: tl.tensor,
    ORDER: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> tl.tuple:
    """Lists from `k` to `most` of the best candidates. Returns their count, and two keys that enclose theirs."""
    items = tl.arange(0, CAPACITY)
    if lists.align > 1:
        x = load_between(listed.start, lists, items, True, 0, listed.length, True, ORDER)
    else:
        x = load_padded(listed.start, lists, items, items < listed.length, ORDER)
    keys = to_key(x, ORDER)
    low, high = extremes(keys, k)
    count, low = list_candidates_by_key(keys, (low, high), k, most, smem, lists.align)
    return count, (low, high)


@triton.jit
def _keep_best(
    listed: Source,
    lists: Rows,
    k: tl.tensor,
    smem: tl.tensor,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> tl.tensor:
    """Copies the k best candidates in index order, and returns a key that they all reach."""
    count, bounds = _best_candidates(listed, lists, k, k, smem, ORDER, CAPACITY)
    copy_listed(smem, None, count, listed, lists, winners, dst, ORDER, CAPACITY)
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
    smem: tl.tensor,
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
        bitmasks = mark(x, start, done, end, threshold, cut + skew, ORDER)
        count = _append(bitmasks, start - skew, row.start, Source(full.start, count, full.columns_ptr), CAPACITY)
        done = start + GROUP
        if count > CAPACITY:
            done = tl.load(full.columns_ptr + CAPACITY - 1).to(tl.int32) + 1 + skew
            itself = Winners(full.start, full.columns_ptr, tl.zeros_like(k))
            threshold = _keep_best(full, lists, k, smem, itself, lists, ORDER, CAPACITY)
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
    smem_fallback_ptr: tl.tensor,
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
    SMEM_BYTES: tl.constexpr,
) -> None:
    """input (rows, n), candidates and columns (rows, CAPACITY) -> values, indices (rows, k).

    With totals (rows,), earlier launches have listed the candidates; otherwise this program streams the row itself. It
    also streams a row that they left with no list.
    """
    pdl_wait()
    row, k = tl.program_id(0), dst.length
    length = readable_length(src, lengths_ptr, lengths, row)
    row_start, smem = input_ptr + row_offset(src, row), program_smem(smem_fallback_ptr, SMEM_BYTES)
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
            whole, src, k, threshold, cut, full, lists, smem, lengths_ptr is not None, ORDER, GROUP, CAPACITY
        )

    candidates, winners = Source(candidates_ptr, count, columns_ptr), Winners(values_ptr, indices_ptr, row)
    if not SORTED:
        _keep_best(candidates, lists, k, smem, winners, dst, ORDER, CAPACITY)
    else:
        count, bounds = _best_candidates(candidates, lists, k, WIDTH, smem, ORDER, CAPACITY)
        finish(count, bounds, candidates, lists, smem, winners, dst, ORDER, SORTED, WIDTH, BUCKETS)
