"""Band: two entries from a sample enclose the wanted one. One pass counts what lies above them, and lists the rest.

The list is a row again, of a few hundredths of the length, so the same steps narrow it until one program can hold it.
The bounds are a guess, and the counts are not: they show whether the band has missed, and that row is then read again.
"""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.portable import half_to_float32
from triton_ops.kernels.rows import row_and_part, row_offset
from triton_ops.kernels.thresholds.entries import best_entry, column_in, entry_of
from triton_ops.kernels.thresholds.listing import (
    ABOVE,
    LISTED,
    LOW,
    MARGIN,
    NAN,
    RANK,
    RECORD,
    SLACK,
    as_words,
    list_band,
    load_by_word,
    mark_band,
    mark_entries,
    open_record,
    vector_of,
    words_in_row,
)
from triton_ops.kernels.thresholds.locate import locate_alone
from triton_ops.kernels.thresholds.planes import among_all, by_word, first_slots, planes_of, select
from triton_ops.kernels.thresholds.ranks import ranks_of, store_found
from triton_ops.kernels.topk.collect import Winners
from triton_ops.kernels.topk.threshold import sampled_columns
from triton_ops.kernels.topk.words import count_bits


@triton.jit
def _in_list(record_ptr: tl.tensor, lists: Rows, PAIR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The wanted rank in a step's list, and the list's length. Both are 0 if the band has missed."""
    rank, listed = tl.load(record_ptr + RANK) - tl.load(record_ptr + ABOVE), tl.load(record_ptr + LISTED)
    has_next = (rank < listed) | (tl.load(record_ptr + LOW) == 0)  # or there is none, and the last stands in for it
    holds = (rank > 0) & (rank <= listed) & (listed <= lists.length) & (has_next if PAIR else True)
    return tl.where(holds, rank, 0).to(tl.int32), tl.where(holds, listed, 0).to(tl.int32)


@triton.jit
def _load_list(list_ptr: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """`by_word`, two entries at a time."""
    slots = tl.arange(0, BLOCK)
    return by_word(tl.where(slots < length, tl.load(list_ptr + slots, slots < (length + 1) // 2 * 2), 0), 1, 2, False)


@triton.jit
def _select_entries(list_ptr: tl.tensor, length: tl.tensor, ranks: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """Those with one or two ranks in a list of at most `BLOCK`."""
    planes = planes_of(_load_list(list_ptr, length, BLOCK), 64)
    slots = select(planes, [among_all(planes, each) for each in ranks], 2)
    return [tl.load(list_ptr + tl.sum(each)) for each in slots]


@triton.jit
def draw_kernel(
    source_ptr: tl.tensor,
    earlier_ptr: tl.tensor,
    sample_ptr: tl.tensor,
    src: Rows,
    ORDER: tl.constexpr,
    PAIR: tl.constexpr,
    SAMPLE: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Samples the input, or the list of the step whose records are at `earlier_ptr`. One program would take long."""
    await_previous_launch()
    row, part = row_and_part(SAMPLE // BLOCK)
    source_ptr += row_offset(src, row)
    if earlier_ptr is None:
        columns = sampled_columns(src.length, SAMPLE, RUN, BLOCK, part)
        entries = entry_of(tl.load(source_ptr + columns), columns, ORDER)
    else:
        _, length = _in_list(earlier_ptr + row.to(tl.int64) * RECORD, src, PAIR)
        entries = tl.load(source_ptr + sampled_columns(length, SAMPLE, RUN, BLOCK, part))
    tl.store(sample_ptr + tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.ravel(entries))


@triton.jit
def bounds_kernel(
    sample_ptr: tl.tensor,
    ks_ptr: tl.tensor,
    earlier_ptr: tl.tensor,
    records_ptr: tl.tensor,
    k: tl.tensor,
    src: Rows,
    ks: Rows,
    capacity: tl.tensor,
    PAIR: tl.constexpr,
    SAMPLE: tl.constexpr,
) -> None:
    """Opens a step's record. The bounds are the sampled entries on both sides of the wanted rank, scaled down."""
    await_previous_launch()
    row = tl.program_id(0).to(tl.int64)
    if earlier_ptr is None:
        rank, length = ranks_of(k, ks_ptr, ks, row, 0, src.length)[0], src.length
    else:
        rank, length = _in_list(earlier_ptr + row * RECORD, src, PAIR)
    low, high = tl.zeros((), tl.uint64), best_entry()
    if length > capacity:
        share = rank.to(tl.float32) / length
        margin = tl.sqrt(tl.abs(share * (1 - share)) * SAMPLE) * MARGIN + SLACK
        first, last = (share * SAMPLE - margin).to(tl.int32), (share * SAMPLE + margin).to(tl.int32) + 1
        ranks = tl.maximum(first, 1), tl.minimum(last, SAMPLE)
        bounds = _select_entries(sample_ptr + row * SAMPLE, SAMPLE, ranks, SAMPLE)
        low, high = tl.where(last <= SAMPLE, bounds[1], low), tl.where(first >= 1, bounds[0], high)
    open_record(records_ptr + row * RECORD, low, high, RANK, rank)


@triton.jit
def _note_first_nan(x: tl.tensor, first: tl.tensor, length: tl.tensor, nan_ptr: tl.tensor) -> None:
    nans = as_words(half_to_float32(x) != half_to_float32(x)) & words_in_row(x, first, length)
    entry = tl.max(tl.where(nans != 0, (first + first_slots(nans, vector_of(x.dtype))).to(tl.uint32) ^ 0xFFFFFFFF, 0))
    tl.atomic_max(nan_ptr, entry.to(tl.int64), entry != 0, sem="relaxed")


@triton.jit
def band_kernel(
    source_ptr: tl.tensor,
    earlier_ptr: tl.tensor,
    records_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    src: Rows,
    capacity: tl.tensor,
    groups: tl.tensor,
    ORDER: tl.constexpr,
    PAIR: tl.constexpr,
    NAN_WINS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """The pass, a group to a program."""
    await_previous_launch(LETS_NEXT_START=False)
    row, group = row_and_part(groups)
    row_start, record_ptr = source_ptr + row_offset(src, row), records_ptr + row.to(tl.int64) * RECORD
    if earlier_ptr is None:
        x, origin, first = load_by_word(row_start, src, group, ORDER, GROUP)
        above, in_band = mark_band(x, first, src.length, record_ptr, ORDER)
    else:
        _, length = _in_list(earlier_ptr + row.to(tl.int64) * RECORD, src, PAIR)
        first = group * GROUP
        origin = row_start + first
        above, in_band = mark_entries(_load_list(origin, length - first, GROUP), record_ptr)
    if NAN_WINS:
        _note_first_nan(x, first, src.length, record_ptr + NAN)
    tl.atomic_add(record_ptr + ABOVE, tl.sum(count_bits(above)).to(tl.int64), sem="relaxed")
    list_band(in_band, origin, first, record_ptr, lists_ptr + row.to(tl.int64) * capacity, capacity, ORDER)


@triton.jit
def pick_kernel(
    input_ptr: tl.tensor,
    ks_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    first_records_ptr: tl.tensor,
    records_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    k: tl.tensor,
    src: Rows,
    ks: Rows,
    lists: Rows,
    dst: Rows,
    ORDER: tl.constexpr,
    PAIR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Selects in the last list. If a band has missed, it selects in the row, which takes long and is as exact."""
    await_previous_launch()
    row = tl.program_id(0).to(tl.int64)
    row_start, winners = input_ptr + row_offset(src, row), Winners(values_ptr, indices_ptr, row)
    nan = tl.load(first_records_ptr + row * RECORD + NAN)
    rank, length = _in_list(records_ptr + row * RECORD, lists, PAIR)
    if nan != 0:
        for place in tl.static_range(1 + PAIR):
            store_found(row_start, src, column_in(nan), winners, dst, place)
    elif rank > 0:
        in_list = (rank, tl.minimum(rank + 1, length)) if PAIR else (rank,)
        entries = _select_entries(lists_ptr + row_offset(lists, row), length, in_list, BLOCK)
        for place in tl.static_range(1 + PAIR):
            store_found(row_start, src, column_in(entries[place]), winners, dst, place)
    else:
        ranks, done = ranks_of(k, ks_ptr, ks, row, 0, src.length), 0
        while done < dst.length:
            column = locate_alone(row_start, src, tl.where(done == 0, ranks[0], ranks[1]), ORDER)
            store_found(row_start, src, column, winners, dst, done)
            done += 1
