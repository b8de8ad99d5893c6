"""Band: two entries from a sample enclose the wanted one. One pass counts what lies above them, and lists the rest.

The list is a row again, of a few hundredths of the length, so the same steps narrow it until one program can hold it.
The bounds are a guess, and the counts are not: they show whether the band has missed, and that row is then read again.

A row has a record and a list for each of its `groups` of ranks, and one pass serves them all. Thinner bands need a
larger sample than one program holds. Then several samples each propose bounds, and the median proposal is taken.
"""

import math

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.bitmasks import count_bits
from triton_ops.device.entries import best_entry, column_in, entry_of, key_in
from triton_ops.device.loads import sampled_columns
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.reductions import sums_and_maxima
from triton_ops.device.rows import Winners, row_and_part, row_offset
from triton_ops.ops.thresholds.kernels import listing
from triton_ops.ops.thresholds.kernels.bit_planes import Search, bit_planes_of, by_bitmask, first_items, narrow
from triton_ops.ops.thresholds.kernels.listing import ABOVE, HIGH, LISTED, LOW, MARGIN, NAN, RANK, RECORD, SLACK
from triton_ops.ops.thresholds.kernels.locate import locate_alone
from triton_ops.ops.thresholds.kernels.ranks import ranks_of, store_found

SLACK_OF_MEDIANS = tl.constexpr(2)
_LAST_NUMBER = tl.constexpr(2**32)  # an entry that no element has, below those of all numbers and above those of NaNs


@triton.constexpr_function
def spread_of_median(samples: int) -> float:
    """Returns the standard deviation of the samples' median, in those of one sample."""
    return 1 if samples == 1 else 1.35 / math.sqrt(samples)


@triton.jit
def _in_list(record_ptr: tl.tensor, lists: Rows, PAIR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The wanted rank in a step's list, and the list's length. Both are 0 if the band has missed."""
    rank, listed = tl.load(record_ptr + RANK) - tl.load(record_ptr + ABOVE), tl.load(record_ptr + LISTED)
    is_last = (tl.load(record_ptr + LOW) | _LAST_NUMBER) == _LAST_NUMBER  # so the last stands in for the next
    has_next = (rank < listed) | is_last
    holds = (rank > 0) & (rank <= listed) & (listed <= lists.length) & (has_next if PAIR else True)
    return tl.where(holds, rank, 0).to(tl.int32), tl.where(holds, listed, 0).to(tl.int32)


@triton.jit
def _load_list(list_ptr: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Loads a list two entries at a time, and lays it out `by_bitmask`."""
    items = tl.arange(0, BLOCK)
    return by_bitmask(
        tl.where(items < length, tl.load(list_ptr + items, items < (length + 1) // 2 * 2), 0), 1, 2, False
    )


@triton.jit
def _select_entries(list_ptr: tl.tensor, length: tl.tensor, ranks: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """Finds the entries of one or two ranks in a list of at most `BLOCK`. Of two equal ones, either will do."""
    entries = _load_list(list_ptr, length, BLOCK)
    apart = tl.where(entries != 0, entries ^ tl.load(list_ptr), 0)
    differing = sums_and_maxima((tl.max(key_in(apart), 2), tl.max(apart.to(tl.uint32), 2)), 0)
    column = tl.zeros((1, 1), tl.int32)
    searches = [Search(listing.as_bitmasks(entries != 0), column + each, column + length) for each in ranks]
    searches = narrow(bit_planes_of(key_in(entries), 32), searches, differing[0])
    searches = narrow(bit_planes_of(entries.to(tl.uint32), 32), searches, differing[1])
    items = sums_and_maxima([tl.where(x.alive != 0, first_items(x.alive, 2), 0).to(tl.uint32) for x in searches], 0)
    return [tl.load(list_ptr + each) for each in items]


@triton.jit
def draw_kernel(
    source_ptr: tl.tensor,
    earlier_ptr: tl.tensor,
    samples_ptr: tl.tensor,
    src: Rows,
    ORDER: tl.constexpr,
    PAIR: tl.constexpr,
    SAMPLES: tl.constexpr,
    SAMPLE: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """source (rows, n) -> samples (rows, SAMPLES, SAMPLE), as entries. One program would take long for a row.

    The source is the input, or the lists of the step whose records are at `earlier_ptr`.
    """
    pdl_wait()
    row, part = row_and_part(SAMPLES * SAMPLE // BLOCK)
    source_ptr += row_offset(src, row)
    runs = part % (SAMPLE // BLOCK) * (BLOCK // RUN) + tl.arange(0, BLOCK // RUN)
    runs = runs * SAMPLES + part // (SAMPLE // BLOCK)  # so that each sample covers the whole row
    if earlier_ptr is None:
        columns = sampled_columns(src.length, SAMPLES * SAMPLE, RUN, runs)
        entries = entry_of(tl.load(source_ptr + columns), columns, ORDER)
    else:
        _, length = _in_list(earlier_ptr + row.to(tl.int64) * RECORD, src, PAIR)
        entries = tl.load(source_ptr + sampled_columns(length, SAMPLES * SAMPLE, RUN, runs))
    tl.store(samples_ptr + tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.ravel(entries))


@triton.jit
def bounds_kernel(
    samples_ptr: tl.tensor,
    ks_ptr: tl.tensor,
    earlier_ptr: tl.tensor,
    proposals_ptr: tl.tensor,
    k: tl.tensor,
    src: Rows,
    ks: Rows,
    groups: tl.tensor,
    capacity: tl.tensor,
    PAIR: tl.constexpr,
    NANS: tl.constexpr,
    METHOD: tl.constexpr,
    SAMPLES: tl.constexpr,
    SAMPLE: tl.constexpr,
) -> None:
    """samples (rows, SAMPLES, SAMPLE) -> proposals (rows, groups, SAMPLES, RECORD).

    A proposal's bounds are the sampled entries on both sides of the wanted rank, scaled down.
    """
    pdl_wait()
    record, sample = row_and_part(SAMPLES)
    row = (record // groups).to(tl.int64)
    if earlier_ptr is None:
        rank, length = ranks_of(k, ks_ptr, ks, row, record % groups, src.length, METHOD)[0], src.length
    else:
        rank, length = _in_list(earlier_ptr + row * RECORD, src, PAIR)
    low, high = tl.full((), _LAST_NUMBER if NANS == "skip" else 0, tl.uint64), best_entry()
    if length > capacity:
        samples_ptr += (row * SAMPLES + sample) * SAMPLE
        share, size = rank.to(tl.float32) / length, tl.full((), SAMPLE, tl.int32)
        if NANS == "skip":
            size = tl.sum((key_in(tl.load(samples_ptr + tl.arange(0, SAMPLE))) != 0).to(tl.int32))
        margin = tl.sqrt(tl.abs(share * (1 - share)) * size) * (MARGIN * spread_of_median(SAMPLES))
        margin += SLACK if SAMPLES == 1 else SLACK_OF_MEDIANS
        first, last = (share * size - margin).to(tl.int32), (share * size + margin).to(tl.int32) + 1
        ranks = tl.maximum(first, 1), tl.minimum(last, SAMPLE)
        bounds = _select_entries(samples_ptr, SAMPLE, ranks, SAMPLE)
        low, high = tl.where(last <= size, bounds[1], low), tl.where(first >= 1, bounds[0], high)
    listing.open_record(proposals_ptr + tl.program_id(0).to(tl.int64) * RECORD, low, high, RANK, rank)


@triton.jit
def _median(field_ptr: tl.tensor, SAMPLES: tl.constexpr) -> tl.tensor:
    entries = tl.load(field_ptr + tl.arange(0, SAMPLES) * RECORD).to(tl.uint64)
    reaching = tl.sum((entries[:, None] >= entries[None, :]).to(tl.int32), 0)
    return tl.max(tl.where(reaching >= SAMPLES // 2, entries, 0))


@triton.jit
def agree_kernel(proposals_ptr: tl.tensor, records_ptr: tl.tensor, SAMPLES: tl.constexpr) -> None:
    """proposals (rows * groups, SAMPLES, RECORD) -> records (rows * groups, RECORD), with the median bounds."""
    pdl_wait()
    record = tl.program_id(0).to(tl.int64)
    proposals_ptr += record * SAMPLES * RECORD
    low, high = _median(proposals_ptr + LOW, SAMPLES), _median(proposals_ptr + HIGH, SAMPLES)
    listing.open_record(records_ptr + record * RECORD, low, high, RANK, tl.load(proposals_ptr + RANK))


@triton.jit
def band_kernel(
    source_ptr: tl.tensor,
    earlier_ptr: tl.tensor,
    records_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    src: Rows,
    groups: tl.tensor,
    capacity: tl.tensor,
    blocks: tl.tensor,
    ORDER: tl.constexpr,
    PAIR: tl.constexpr,
    NANS: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """source (rows, n) -> lists (rows, groups, capacity), and the counts in records (rows, groups, RECORD).

    A program takes one block. The pass is `SHARED` if a row has several groups. The input is read while the bounds are
    still being chosen.
    """
    row, block = row_and_part(blocks)
    row_start, record = source_ptr + row_offset(src, row), row.to(tl.int64) * groups
    if earlier_ptr is None:
        x, origin, first = listing.load_by_bitmask(row_start, src, block, ORDER, BLOCK)
        length = src.length
        pdl_wait(launch_dependents=False)
    else:
        pdl_wait(launch_dependents=False)
        first, length = block * BLOCK, _in_list(earlier_ptr + record * RECORD, src, PAIR)[1]
        x, origin = _load_list(row_start + first, length - first, BLOCK), row_start + first
    bounds = listing.load_bounds(records_ptr + record * RECORD)
    if NANS == "win":
        nan = listing.first_nan(x, first, length)
        tl.atomic_max(records_ptr + record * RECORD + NAN, nan.to(tl.int64), nan != 0, sem="relaxed")
    elif NANS == "skip":
        numbers = tl.sum(count_bits(listing.bitmasks_of_numbers(x)))
        tl.atomic_add(records_ptr + record * RECORD + NAN, numbers.to(tl.int64), sem="relaxed")
    group = 0
    while group < (groups if SHARED else 1):
        record_ptr = records_ptr + (record + group) * RECORD
        above, in_band = listing.mark_band(x, first, length, bounds, ORDER)
        if SHARED:
            bounds = listing.load_bounds(record_ptr + (group + 1 < groups) * RECORD)
        tl.atomic_add(record_ptr + ABOVE, tl.sum(count_bits(above)).to(tl.int64), sem="relaxed")
        listing.list_band(in_band, origin, first, record_ptr, lists_ptr + (record + group) * capacity, capacity, ORDER)
        group += 1


@triton.jit
def rank_among_numbers_kernel(
    ks_ptr: tl.tensor,
    numbers_ptr: tl.tensor,
    records_ptr: tl.tensor,
    k: tl.tensor,
    ks: Rows,
    groups: tl.tensor,
    METHOD: tl.constexpr,
) -> None:
    """Where NaNs are skipped, only the first pass tells the ranks. This puts them in records (rows, groups, RECORD)."""
    pdl_wait()
    row, group = row_and_part(groups)
    records_ptr += row.to(tl.int64) * groups * RECORD
    numbers = tl.load(records_ptr + NAN)
    tl.store(records_ptr + group * RECORD + RANK, ranks_of(k, ks_ptr, ks, row, group, numbers, METHOD)[0])
    if numbers_ptr is not None:
        tl.store(numbers_ptr + row, numbers, group == 0)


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
    NANS: tl.constexpr,
    METHOD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """lists (rows, groups, capacity) -> values, indices (rows, groups * (1 + PAIR)).

    If a band has missed, it selects in the input (rows, n), which takes long and is as exact.
    """
    pdl_wait()
    record = tl.program_id(0).to(tl.int64)
    row, group = row_and_part(dst.length // (1 + PAIR))
    row_start, winners = input_ptr + row_offset(src, row), Winners(values_ptr, indices_ptr, row)
    nan, first_position = tl.load(first_records_ptr + (record - group) * RECORD + NAN), group * (1 + PAIR)
    n = src.length
    if NANS == "skip":  # a row with no numbers gives its first NaN, as if that had won
        n, nan = nan.to(tl.int32), tl.where(nan == 0, 0xFFFFFFFF, 0).to(tl.int64)
    rank, length = _in_list(records_ptr + record * RECORD, lists, PAIR)
    first, second = column_in(nan), column_in(nan)
    if (nan == 0) & (rank > 0):
        in_list = (rank, tl.minimum(rank + 1, length)) if PAIR else (rank,)
        entries = _select_entries(lists_ptr + row_offset(lists, record), length, in_list, BLOCK)
        first, second = column_in(entries[0]), column_in(entries[len(entries) - 1])
    elif nan == 0:
        ranks = ranks_of(k, ks_ptr, ks, row, group, n, METHOD)
        first = locate_alone(row_start, src, ranks[0], ORDER)
        if PAIR:
            second = locate_alone(row_start, src, ranks[1], ORDER)
    store_found(row_start, src, (first, second) if PAIR else (first,), winners, dst, first_position, PAIR)
