"""Sample: one cluster samples a row, streams it once, and selects in the band that it listed. See `cluster_list.py`.

The band's bounds are a guess, and the counts are not: they show whether it holds the wanted ranks.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.bitmasks import count_bits
from triton_ops.device.bucket_search import (
    TABLE_BYTES,
    clear_tables,
    count_into,
    holds_more_than,
    lowest_in,
    narrowed,
    search_from,
)
from triton_ops.device.cluster import all_gather, cluster_barrier
from triton_ops.device.entries import column_in
from triton_ops.device.keys import to_key
from triton_ops.device.layout import spread
from triton_ops.device.loads import sampled_columns
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.reductions import sums_and_maxima
from triton_ops.device.rows import Winners, row_and_part, row_offset
from triton_ops.device.smem import program_smem
from triton_ops.ops.thresholds.kernels import cluster_list, listing
from triton_ops.ops.thresholds.kernels.cluster_list import (
    Listed,
    best_short_entry,
    search_between,
    short_entry,
)
from triton_ops.ops.thresholds.kernels.parts import Part, load_block, part_of, positions_of, prefetch_start
from triton_ops.ops.thresholds.kernels.ranks import ranks_among, ranks_of, store_found

TABLES = tl.constexpr(2)
# Standard deviations on each side, and further sampled entries. A miss is cheaper here than in `listing.py`.
MARGIN, SLACK = tl.constexpr(4), tl.constexpr(5)
LOOSENESS = tl.constexpr(1 / 8)  # of the margin, by which a bound may lie further out if that saves a round


@triton.jit
def _columns_of_ties(
    listed: Listed, keys: tl.tensor, columns: tl.tensor, tied: tl.tuple, most: tl.tensor, CLUSTER: tl.constexpr
) -> tl.tuple:
    """Goes on with two searches for keys, by column. Returns the first one's first column, and the other's last."""
    last = (1 << listed.column_bits.to(tl.uint32)) - 1
    searches = search_from(last, listed.column_bits, tied[0].rank), search_from(last, listed.column_bits, tied[1].rank)
    while holds_more_than(most, searches):
        clear_tables(listed.tables, TABLES)
        for at in tl.static_range(2):
            numbers = tl.where(keys == tied[at].high, last - columns.to(tl.uint32), 2**31)
            count_into(listed.tables + at * TABLE_BYTES, numbers, (searches[at],))
        searches = narrowed(listed.tables, searches, CLUSTER)
    return last - searches[0].high, last - lowest_in(searches[1])


@triton.jit
def _bounds(
    listed: Listed,
    x: tl.tensor,
    columns: tl.tensor,
    share: tl.tensor,
    ORDER: tl.constexpr,
    NANS: tl.constexpr,
    CLUSTER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns two short entries, which in the sample `x` enclose the one at this `share` of the row.

    The keys alone take half the instructions to search. Columns are needed only where many tie with a bound.
    """
    KEY_BITS: tl.constexpr = x.dtype.primitive_bitwidth
    keys, size, worst = to_key(x, ORDER), tl.full((), x.numel * CLUSTER, tl.int32), tl.zeros((), tl.uint64)
    if NANS == "skip":
        size = tl.sum(all_gather((tl.sum((keys != 0).to(tl.int32)),), CLUSTER)[0])
        worst = (worst + 1) << listed.column_bits
    margin = tl.sqrt(tl.abs(share * (1 - share)) * size) * MARGIN + SLACK
    first, last = (share * size - margin).to(tl.int32), (share * size + margin).to(tl.int32) + 1
    top, most = tl.full((), 2**KEY_BITS - 1, tl.uint32), (margin * LOOSENESS).to(tl.int32) + 1
    ranks = tl.maximum(first, 1), tl.maximum(tl.minimum(last, size), 1)
    searches = search_from(top, KEY_BITS, ranks[0]), search_from(top, KEY_BITS, ranks[1])
    while holds_more_than(most, searches):
        clear_tables(listed.tables, TABLES)
        count_into(listed.tables, keys, searches)
        searches = narrowed(listed.tables, searches, CLUSTER)
    start, end = tl.zeros((), tl.uint32), (1 << listed.column_bits.to(tl.uint32)) - 1
    if (searches[0].size > most) | (searches[1].size > most):
        start, end = _columns_of_ties(listed, keys, columns, searches, most, CLUSTER)
    low = tl.where(last <= size, short_entry(listed, lowest_in(searches[1]), end), worst)
    return low, tl.where(first >= 1, short_entry(listed, searches[0].high, start), best_short_entry(listed, x.dtype))


@triton.jit
def _stream(
    listed: Listed,
    part: Part,
    src: Rows,
    low: tl.tensor,
    high: tl.tensor,
    ORDER: tl.constexpr,
    NANS: tl.constexpr,
    BLOCK: tl.constexpr,
    CLUSTER: tl.constexpr,
) -> tl.tuple:
    """Lists the part's share of the band. Returns how many of its items are above that, and how many are no NaN."""
    bounds = cluster_list.bounds_in_part(listed, part, low, high, CLUSTER)
    above, numbers, done = tl.zeros((1, BLOCK // 32), tl.uint32), tl.zeros((1, BLOCK // 32), tl.uint32), 0
    while done < part.last:
        x = load_block(part, src, done, ORDER, BLOCK, CLUSTER)
        is_above, in_band = listing.mark_band(x, done - part.first, part.last - part.first, bounds, ORDER)
        above += count_bits(is_above).to(tl.uint32)
        if NANS != "last":
            numbers += count_bits(listing.bitmasks_of_numbers(x)).to(tl.uint32)
        cluster_list.append(listed, part, src, done, in_band, CLUSTER)
        done += BLOCK
    return sums_and_maxima((above, numbers), 2)


@triton.jit
def _first_nan(part: Part, src: Rows, ORDER: tl.constexpr, BLOCK: tl.constexpr, CLUSTER: tl.constexpr) -> tl.tensor:
    """Returns its column to the first member, and -1 to the others. A part is read again up to its own first NaN."""
    nan, done = tl.zeros((), tl.uint32), 0
    while (nan == 0) & (done < part.last):
        x = load_block(part, src, done, ORDER, BLOCK, CLUSTER)
        nan, done = listing.first_nan(x, done - part.first, part.last - part.first), done + BLOCK
    position = tl.where(nan != 0, positions_of(part, 0, column_in(nan) + part.first, CLUSTER), part.end)
    column = tl.min(all_gather((position,), CLUSTER)[0]) - part.skew
    return tl.where(tl.program_id(0) % CLUSTER == 0, column, -1)


@triton.jit
def sample_rank_kernel(
    input_ptr: tl.tensor,
    ks_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    numbers_ptr: tl.tensor,
    smem_fallback_ptr: tl.tensor,
    k: tl.tensor,
    src: Rows,
    ks: Rows,
    dst: Rows,
    ORDER: tl.constexpr,
    PAIR: tl.constexpr,
    NANS: tl.constexpr,
    METHOD: tl.constexpr,
    SAMPLE: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    SMEM_BYTES: tl.constexpr,
    CLUSTER: tl.constexpr,
) -> None:
    """Contiguous input (rows, n), perhaps ks (rows, groups) -> values, indices (rows, groups * (1 + PAIR)).

    Each group has a cluster of its own, and each member draws a `SAMPLE`.
    """
    pdl_wait(launch_dependents=False)
    cluster, member = row_and_part(CLUSTER)
    groups, n = dst.length // (1 + PAIR), src.length
    row, group = cluster // groups, cluster % groups
    row_start = input_ptr + row_offset(src, row)
    part = part_of(row_start, src, CLUSTER)
    listed = cluster_list.open_list(program_smem(smem_fallback_ptr, SMEM_BYTES), src, TABLES, SMEM_BYTES)
    best = best_short_entry(listed, input_ptr.dtype.element_ty)

    runs = member * (SAMPLE // RUN) + tl.arange(0, SAMPLE // RUN)
    columns = spread(sampled_columns(n, SAMPLE * CLUSTER, RUN, runs))
    x = tl.load(row_start + columns)
    prefetch_start(part, BLOCK, CLUSTER)
    share = ranks_of(k, ks_ptr, ks, row, group, n, METHOD)[0].to(tl.float32) / n
    low, high = _bounds(listed, x, columns, share, ORDER, NANS, CLUSTER)

    above, numbers = _stream(listed, part, src, low, high, ORDER, NANS, BLOCK, CLUSTER)
    length = cluster_list.close_list(listed, part, ORDER)
    aboves, all_numbers, lengths = all_gather((above.to(tl.int32), numbers.to(tl.int32), length), CLUSTER)
    numbers = tl.sum(all_numbers)
    rank, following = ranks_among(numbers, k, ks_ptr, ks, row, group, n, NANS, METHOD)
    before = tl.sum(aboves)
    holds = (rank > before) & ((following if PAIR else rank) <= before + tl.sum(lengths))
    low, high, before = tl.where(holds, low, 0), tl.where(holds, high, best), tl.where(holds, before, 0)
    length = tl.where(holds & (tl.max(lengths) <= listed.capacity), length, -1)

    first, second = search_between(low, high, rank - before), search_between(low, high, following - before)
    if NANS == "win" and numbers < n:
        nan = _first_nan(part, src, ORDER, BLOCK, CLUSTER)
        found = (nan, nan) if PAIR else (nan,)
    else:
        found = cluster_list.find_columns(
            listed, part, length, (first, second) if PAIR else (first,), None, ORDER, CLUSTER
        )
    for each in tl.static_range(1 + PAIR):
        if found[each] >= 0:
            position = group * (1 + PAIR) + each
            store_found(row_start, src, (found[each],), Winners(values_ptr, indices_ptr, row), dst, position, False)
    if numbers_ptr is not None:
        tl.store(numbers_ptr + row, numbers, (group == 0) & (member == 0))
    if CLUSTER > 1:
        cluster_barrier(CLUSTER)
