"""Sample: one program selects among a row's candidates, and makes up for a threshold that was too low or too high.

The candidates are a `Source` with two buffers, one of values and one of columns. Those are in shared memory if they
fit and only this program uses them, and otherwise in scratch memory.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.bitmasks import bits_per_bitmask, list_bits, tally
from triton_ops.device.keys import from_bits, key_type, to_key, unsigned_type, worst_value
from triton_ops.device.layout import as_held
from triton_ops.device.loads import load_between, load_group, load_padded
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.portable import prefetch
from triton_ops.device.rows import Winners, aligned_start, readable_length, row_offset, store_winners
from triton_ops.device.smem import program_smem, smem_load, smem_store, static_smem
from triton_ops.device.target import threads
from triton_ops.ops.topk.kernels.candidates import extremes, list_candidates_by_key
from triton_ops.ops.topk.kernels.finish import Source, finish
from triton_ops.ops.topk.kernels.threshold import guess_threshold, mark
from triton_ops.ops.topk.kernels.windows import finish_window, take_window


@dataclass(frozen=True, repr=False)
class ListLayout:
    """The length of a list's buffers, and the types of their entries."""

    capacity: int
    value_type: tl.dtype
    column_type: tl.dtype  # unsigned

    def __repr__(self) -> str:
        return f"{self.capacity}_{self.value_type}_{self.column_type}"  # goes into the names of functions


@triton.jit
def _positions(done: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Neighbouring threads take neighbouring positions, so that their accesses coalesce."""
    return tl.max_contiguous(done + tl.arange(0, STEP), 1)


@triton.jit
def _value_position(listed: Source, item: tl.tensor) -> tl.tensor:
    """In shared memory a gap follows every 32 values, or threads that read 32 apart would hit the same bank."""
    return item if listed.start.dtype.is_ptr() else item + (item >> 5)


@triton.jit
def _load_values(listed: Source, item: tl.tensor, mask: tl.tensor, LIST: tl.constexpr) -> tl.tensor:
    bits = smem_load(
        listed.start, _value_position(listed, item), unsigned_type(LIST.value_type.primitive_bitwidth), mask
    )
    return from_bits(bits, LIST.value_type)


@triton.jit
def _load_keys(listed: Source, lists: Rows, ORDER: tl.constexpr, LIST: tl.constexpr) -> tl.tensor:
    """Loads the keys of a list and of its padding.

    From shared memory, each thread loads up to 32 neighbours, so that it can make their bitmask by itself.
    """
    items = tl.arange(0, LIST.capacity)
    if not listed.start.dtype.is_ptr():
        OWN: tl.constexpr = bits_per_bitmask(items.numel, threads())
        THREADS: tl.constexpr = min(threads(), items.numel)
        held = items // (OWN * THREADS) * (OWN * THREADS) + items % THREADS * OWN + items // THREADS % OWN
        x = tl.where(held < listed.length, _load_values(listed, held, True, LIST), worst_value(LIST.value_type, ORDER))
        return tl.reshape(to_key(x, ORDER), (x.numel // (OWN * THREADS), OWN, THREADS))
    elif lists.align > 1:
        return to_key(load_between(listed.start, lists, items, True, 0, listed.length, True, ORDER), ORDER)
    else:
        return to_key(load_padded(listed.start, lists, items, items < listed.length, ORDER), ORDER)


@triton.jit
def _store_candidates(
    listed: Source, item: tl.tensor, values: tl.tensor, columns: tl.tensor, mask: tl.tensor, LIST: tl.constexpr
) -> None:
    bits = values.to(unsigned_type(values.dtype.primitive_bitwidth), bitcast=True)
    smem_store(listed.start, _value_position(listed, item), bits, mask)
    smem_store(listed.columns_ptr, item, columns.to(LIST.column_type), mask)


@triton.jit
def _append(
    bitmasks: tl.tensor,
    first_column: tl.tensor,
    row_start: tl.tensor,
    listed: Source,
    smem: tl.tensor,
    LIST: tl.constexpr,
) -> tl.tensor:
    """Adds the marked elements to a list, as far as they fit. Returns its length as if all did.

    Their items are first listed in shared memory, so that the threads can take them evenly and in order. If the list
    itself is in shared memory, the items go where their columns will be. The values are then read again, while the
    cache still has them.
    """
    tallied = tally(bitmasks)
    done, fitting = 0, tl.minimum(tallied[1], LIST.capacity - listed.length)
    ITEM: tl.constexpr = tl.uint16 if listed.start.dtype.is_ptr() else LIST.column_type
    items = smem if listed.start.dtype.is_ptr() else listed.columns_ptr + listed.length * (ITEM.primitive_bitwidth // 8)
    list_bits(bitmasks, tallied, 0, items, ITEM, 32, fitting)
    while done < fitting:
        position = _positions(done, min(LIST.capacity, 4 * threads()))
        fits = position < fitting
        columns = first_column + smem_load(items, position, ITEM, fits).to(tl.int32)
        _store_candidates(listed, listed.length + position, tl.load(row_start + columns, fits), columns, fits, LIST)
        done += position.numel
    tl.debug_barrier()
    return listed.length + tallied[1]


@triton.jit
def _best_candidates(
    listed: Source,
    lists: Rows,
    k: tl.tensor,
    most: tl.tensor,
    smem: tl.tensor,
    ORDER: tl.constexpr,
    LIST: tl.constexpr,
) -> tl.tuple:
    """Lists from `k` to `most` of the best candidates. Returns their count, and two keys that enclose theirs."""
    keys = _load_keys(listed, lists, ORDER, LIST)
    low, high = extremes(as_held(keys, lists.align), k)
    count, low = list_candidates_by_key(keys, (low, high), k, most, smem, lists.align)
    return count, (low, high)


@triton.jit
def _keep_best(
    listed: Source, lists: Rows, k: tl.tensor, smem: tl.tensor, ORDER: tl.constexpr, LIST: tl.constexpr
) -> tl.tensor:
    """Moves the k best candidates to the front of their list, in index order. Returns a key that they all reach."""
    _, bounds = _best_candidates(listed, lists, k, k, smem, ORDER, LIST)
    done = 0
    while done < k:
        position = _positions(done, min(LIST.capacity, threads()))
        wins = position < k
        item = smem_load(smem, position, tl.uint16, wins)
        values = _load_values(listed, item, wins, LIST)
        columns = smem_load(listed.columns_ptr, item, LIST.column_type, wins)
        tl.debug_barrier()
        _store_candidates(listed, position, values, columns, wins, LIST)
        done += position.numel
    tl.debug_barrier()
    return bounds[0]


@triton.jit
def _prefetch_group(origin: tl.tensor, start: tl.tensor, end: tl.tensor, GROUP: tl.constexpr) -> None:
    """Keeps the memory busy while this program works on its list. A larger group does that by itself."""
    BYTES: tl.constexpr = origin.dtype.element_ty.primitive_bitwidth // 8
    if GROUP * BYTES <= 16384:
        count = tl.minimum(end - start, GROUP) // 16 * 16
        if count > 0:
            prefetch(origin + start, count * BYTES)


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
    LIST: tl.constexpr,
) -> tl.tensor:
    """Streams a row, and lists candidates that hold its k best whatever the threshold. Returns how many.

    The list is given as it is when `full`. Then it keeps its k best, whose worst becomes the threshold, since later
    ties lose. A row that ends with too few candidates is streamed again with no threshold.
    """
    origin, skew = aligned_start(row.start, src)
    count, done, end = 0, skew, row.length + skew
    while done < end:
        start = done // 32 * 32
        _prefetch_group(origin, start + GROUP, end, GROUP)
        x = load_group(origin, src, start, skew, end, HAS_LENGTHS, ORDER, GROUP)
        bitmasks = mark(x, start, done, end, threshold, cut + skew, ORDER)
        count = _append(bitmasks, start - skew, row.start, Source(full.start, count, full.columns_ptr), smem, LIST)
        done = start + GROUP
        if count > LIST.capacity:
            done = smem_load(full.columns_ptr, full.length - 1, LIST.column_type).to(tl.int32) + 1 + skew
            threshold = _keep_best(full, lists, k, smem, ORDER, LIST)
            cut, count = 0, k
        elif (done >= end) & (count < tl.minimum(k, row.length)):
            threshold, cut, count, done = tl.zeros_like(threshold), row.length, 0, skew
    return count


@triton.jit
def _write_best(
    listed: Source,
    lists: Rows,
    k: tl.tensor,
    smem: tl.tensor,
    winners: Winners,
    dst: Rows,
    ORDER: tl.constexpr,
    LIST: tl.constexpr,
) -> None:
    """Writes the k best candidates in index order. If there are fewer, the last are padding."""
    _best_candidates(listed, lists, k, k, smem, ORDER, LIST)
    done = 0
    while done < k:
        position = _positions(done, min(LIST.capacity, 4 * threads()))
        item = smem_load(smem, position, tl.uint16, position < k).to(tl.int32)
        is_real = (position < k) & (item < listed.length)
        values = tl.where(is_real, _load_values(listed, item, is_real, LIST), worst_value(LIST.value_type, ORDER))
        store_winners(
            winners, dst, position, values, smem_load(listed.columns_ptr, item, LIST.column_type, is_real), position < k
        )
        done += position.numel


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
    positions: tl.tensor,
    UNFILLED_BITS: tl.constexpr,
    ORDER: tl.constexpr,
    SORTED: tl.constexpr,
    SAMPLE: tl.constexpr,
    RUN: tl.constexpr,
    GROUP: tl.constexpr,
    LIST: tl.constexpr,
    WIDTH: tl.constexpr,
    BUCKETS: tl.constexpr,
    SMEM_BYTES: tl.constexpr,
) -> None:
    """input (rows, n), candidates and columns (rows, capacity) or None -> values, indices (rows, k).

    With totals (rows,), earlier launches have listed the candidates; otherwise this program streams the row itself. It
    also streams a row that they left with no list.
    """
    pdl_wait()
    DTYPE: tl.constexpr = input_ptr.dtype.element_ty
    row, k = tl.program_id(0), dst.length
    length = readable_length(src, lengths_ptr, lengths, row)
    row_start, winners = input_ptr + row_offset(src, row), Winners(values_ptr, indices_ptr, row)
    if positions is not None and not SORTED:
        if length <= k:
            take_window(row_start, winners, src, dst, length, positions, UNFILLED_BITS)
            return
    smem, capacity = program_smem(smem_fallback_ptr, SMEM_BYTES), tl.full((), LIST.capacity, tl.int32)
    if candidates_ptr is None:
        values = static_smem(LIST.capacity // 32 * 33 * DTYPE.primitive_bitwidth // 8)
        columns = static_smem(LIST.capacity * LIST.column_type.primitive_bitwidth // 8)
    else:
        values, columns = candidates_ptr + row.to(tl.int64) * capacity, columns_ptr + row.to(tl.int64) * capacity
    if totals_ptr is None:
        _prefetch_group(aligned_start(row_start, src)[0], 0, length, GROUP)
        threshold, cut = guess_threshold(row_start, length, k, capacity, ORDER, SAMPLE, RUN)
        count = tl.zeros((), tl.int32)
    else:
        threshold, cut, count = tl.zeros((), key_type(DTYPE)), length, tl.load(totals_ptr + row)
    if count == 0:
        whole, full = Source(row_start, length, None), Source(values, capacity, columns)
        count = _list_row(whole, src, k, threshold, cut, full, lists, smem, lengths_ptr is not None, ORDER, GROUP, LIST)

    candidates = Source(values, count, columns)
    if SORTED:
        count, bounds = _best_candidates(candidates, lists, k, WIDTH, smem, ORDER, LIST)
        finish(count, bounds, candidates, lists, smem, winners, dst, ORDER, SORTED, WIDTH, BUCKETS)
    else:
        _write_best(candidates, lists, k, smem, winners, dst, ORDER, LIST)
    finish_window(winners, src, dst, length, positions, UNFILLED_BITS)
