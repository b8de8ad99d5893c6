"""Histogram: one cluster finds the cut of a top-p in two passes over the row. See `cluster_list.py`.

The first pass finds the peak, and counts the logits into buckets of equal width. Those bound the mass of each tail, and
so place a thin band around the cut. The second pass lists that band, and adds up the exact masses, which show whether
the cut lies in it. So all that the first pass gives, but for the peak, is only a guess.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device import portable
from triton_ops.device.bucket_search import BUCKETS as MOST_BUCKETS
from triton_ops.device.bucket_search import TABLE_BYTES, WEIGHT_LIMBS, clear_tables
from triton_ops.device.cluster import all_gather, cluster_barrier, cluster_load
from triton_ops.device.conversion import convert
from triton_ops.device.entries import column_in
from triton_ops.device.keys import best_float, float_of_key, largest, to_key, worst_value
from triton_ops.device.layout import spread
from triton_ops.device.loads import sampled_columns
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import row_and_part, row_offset
from triton_ops.device.smem import program_smem, smem_increment, smem_store
from triton_ops.device.target import threads
from triton_ops.ops.thresholds.kernels import cluster_list, listing, mass
from triton_ops.ops.thresholds.kernels.cluster_list import (
    Listed,
    best_short_entry,
    search_between,
    short_entry,
)
from triton_ops.ops.thresholds.kernels.masks import keep_segment
from triton_ops.ops.thresholds.kernels.parts import Part, load_block, part_of, prefetch_start, within_part

TABLES = tl.constexpr(1 + WEIGHT_LIMBS)
_ATTEMPTS = tl.constexpr(8)
_SAMPLE = tl.constexpr(128)
_WIDEST = tl.constexpr(24.0)  # bits of probability below the sample's best, under which a logit hardly counts
_ROUNDING = tl.constexpr(1e-4)  # covers that of the sums in float32
_WHOLE = tl.constexpr(2.0**23)  # adding it leaves the nearest integer in a float32's last bits
_WHOLE_BITS = tl.constexpr(0x4B000000)


@triton.constexpr_function
def _bucket_count(threads: int) -> int:
    """Few threads mean a short row, which would take less time than so many buckets."""
    return min(8 * threads, MOST_BUCKETS.value)


class Buckets(NamedTuple):
    """Bucket b has the logits nearest to `top - b * width`. The first also has all above, and those below have none."""

    top: tl.tensor
    width: tl.tensor
    bits_per_logit: tl.tensor


@triton.jit
def _buckets_for(row_start: tl.tensor, n: tl.tensor, bits_per_logit: tl.tensor) -> Buckets:
    """Covers the range of a small sample, and a margin on both sides."""
    x = convert(tl.load(row_start + tl.ravel(sampled_columns(n, _SAMPLE, 1))), tl.float32)
    high = tl.max(tl.where(tl.abs(x) < 1e30, x, -1e30))
    span = tl.max(tl.where((x <= high) & ((high - x) * bits_per_logit < _WIDEST), high - x, 0))
    span = tl.where(span > 1e-30, span, 1 / bits_per_logit)
    return Buckets(high + span / 4, span * (1.5 / _bucket_count(threads())), bits_per_logit)


@triton.jit
def _allowed(
    part: Part, src: Rows, done: tl.tensor, limit: tl.tensor, BLOCK: tl.constexpr, CLUSTER: tl.constexpr
) -> tl.tensor:
    """Loads a block, with -inf for all that is not above the `limit`, if there is one."""
    x = load_block(part, src, done, largest(), BLOCK, CLUSTER)
    if limit is not None:
        is_allowed = listing.as_mask(listing.bitmasks_above(x, done - part.first, limit, largest()))
        x = tl.where(is_allowed, x, worst_value(x.dtype, largest()))
    return x


@triton.jit
def _count_logits(
    table: tl.tensor,
    part: Part,
    src: Rows,
    buckets: Buckets,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
    CLUSTER: tl.constexpr,
) -> tl.tuple:
    """Returns the part's best key, its odds against the buckets' top, and those of the logits below the buckets."""
    DTYPE: tl.constexpr = part.origin.dtype.element_ty
    peaks, done = tl.zeros((1, BLOCK // 32), tl.uint32), 0
    totals, below = tl.zeros(peaks.shape, tl.float32), tl.zeros(peaks.shape, tl.float32)
    BUCKETS: tl.constexpr = _bucket_count(threads())
    per_logit = -1 / buckets.width
    while done < part.last:
        x = convert(_allowed(part, src, done, limit, BLOCK, CLUSTER), tl.float32)
        peaks = tl.maximum(peaks, to_key(convert(best_float(x, 2, largest()), DTYPE), largest()))
        odds = portable.flushing_exp2((x - buckets.top) * buckets.bits_per_logit)
        depth = portable.fma(x - buckets.top, tl.broadcast_to(per_logit, x.shape), tl.full(x.shape, _WHOLE, tl.float32))
        bucket = tl.minimum(tl.maximum(depth.to(tl.int32, bitcast=True), _WHOLE_BITS) - _WHOLE_BITS, BUCKETS)
        smem_increment(table, tl.ravel(tl.permute(bucket, (0, 2, 1))))
        totals, below = totals + tl.sum(odds, 2), below + tl.sum(tl.where(bucket == BUCKETS, odds, 0), 2)
        done += BLOCK
    return tl.max(peaks), tl.sum(totals), tl.sum(below)


@triton.jit
def _counts_of_all(tables: tl.tensor, bucket: tl.tensor, CLUSTER: tl.constexpr) -> tl.tensor:
    """Each member adds up its share of the buckets first, or all would read every table."""
    SHARE: tl.constexpr = bucket.numel // CLUSTER
    if CLUSTER > 1:
        own = tl.program_id(0) % CLUSTER * SHARE + tl.arange(0, SHARE)
        counts = cluster_load(tables, own[None, :], tl.arange(0, CLUSTER)[:, None], CLUSTER)
        tables += TABLE_BYTES
        smem_store(tables, own, tl.sum(counts, 0))
        cluster_barrier(CLUSTER)
    return spread(cluster_load(tables, bucket, bucket // SHARE, CLUSTER))


@triton.jit
def _band(
    listed: Listed, buckets: Buckets, dropped: tl.tensor, DTYPE: tl.constexpr, CLUSTER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the keys between which the buckets' tail reaches what is to be `dropped` of them."""
    BUCKETS: tl.constexpr = _bucket_count(threads())
    bucket = BUCKETS - 1 - tl.arange(0, BUCKETS)
    counts = _counts_of_all(listed.tables, bucket, CLUSTER)
    step = buckets.width * buckets.bits_per_logit
    tails = tl.cumsum(counts.to(tl.float32) * portable.flushing_exp2(-step * bucket))
    error = portable.flushing_exp2(step / 2) + _ROUNDING
    is_sure, is_possible = (tails > dropped * error) & (bucket > 0), (tails * error > dropped) & (bucket > 0)
    both = tl.sum(is_sure.to(tl.int32) + (is_possible.to(tl.int32) << 16))
    first, last = both & 0xFFFF, both >> 16
    high = to_key(convert(buckets.top - (first - 0.51) * buckets.width, DTYPE), largest())
    low = tl.where(
        last < BUCKETS - 1, to_key(convert(buckets.top - (last + 0.51) * buckets.width, DTYPE), largest()), 1
    )
    high = tl.where(first > 0, high, 2**DTYPE.primitive_bitwidth - 1)
    return tl.minimum(tl.maximum(low, 1), high), high


@triton.jit
def _entries_of(listed: Listed, keys: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Returns the short entries that enclose the two keys with all their columns."""
    return keys[0].to(tl.uint64) << listed.column_bits, short_entry(listed, keys[1], tl.zeros((), tl.int32))


class Weighed(NamedTuple):
    """What the cluster learns from a pass with one band."""

    total: tl.tensor
    above: tl.tensor
    inside: tl.tensor  # is known if the band has one key, or `crowded` is 0
    crowded: tl.tensor  # a key from a list that overflowed, or 0
    length: tl.tensor  # of this member's list


@triton.jit
def _weigh(
    listed: Listed,
    part: Part,
    src: Rows,
    band: tl.tuple,
    scale: mass.Scale,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
    CLUSTER: tl.constexpr,
) -> Weighed:
    """Lists the band between two keys, and adds up the masses."""
    DTYPE: tl.constexpr = part.origin.dtype.element_ty
    low, high = _entries_of(listed, band)
    bounds = cluster_list.bounds_in_part(listed, part, low, high, CLUSTER)
    above, totals = tl.zeros((1, BLOCK // 32), tl.int64), tl.zeros((1, BLOCK // 32), tl.int64)
    done = tl.cdiv(part.last, BLOCK) * BLOCK
    while done > 0:  # backwards, because the cache may still have the end
        done -= BLOCK
        x = _allowed(part, src, done, limit, BLOCK, CLUSTER)
        is_above, in_band = listing.mark_band(x, done - part.first, part.last - part.first, bounds, largest())
        cluster_list.append(listed, part, src, done, in_band, CLUSTER)
        masses = mass.mass_of(x, scale)
        above, totals = above + tl.sum(tl.where(listing.as_mask(is_above), masses, 0), 2), totals + tl.sum(masses, 2)
    length = cluster_list.close_list(listed, part, largest())
    inside = cluster_list.mass_of_list(listed, length, scale, DTYPE)
    inside = tl.where(band[0] == band[1], length * mass.mass_of(float_of_key(band[0], DTYPE), scale), inside)
    middle = (cluster_list.listed_entry(listed, listed.capacity // 2) >> listed.column_bits).to(tl.uint32)
    own = tl.sum(totals), tl.sum(above), inside, tl.where(length > listed.capacity, middle, 0)
    totals, aboves, insides, crowded = all_gather(own, CLUSTER)
    return Weighed(tl.sum(totals), tl.sum(aboves), tl.sum(insides), tl.max(crowded), length)


@triton.jit
def _cut_in_band(
    listed: Listed,
    part: Part,
    src: Rows,
    band: tl.tuple,
    p: tl.tensor,
    scale: mass.Scale,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
    CLUSTER: tl.constexpr,
) -> tl.tensor:
    """Returns the cut to the member that has it, and -1 to the others.

    Ties can crowd a band. The next pass then tries one of its keys alone, and the one after that the side of the band
    which has the cut. When those attempts are spent, the search reads the whole row.
    """
    DTYPE: tl.constexpr = part.origin.dtype.element_ty
    tried, attempts, zero = band, _ATTEMPTS, tl.zeros((), tl.int64)
    weighed, rest, holds = Weighed(zero, zero, zero, zero.to(tl.uint32), zero.to(tl.int32)), zero, zero != 0
    while attempts > 0:
        weighed = _weigh(listed, part, src, tried, scale, limit, BLOCK, CLUSTER)
        rest, is_known = (
            mass.wanted_mass(p, weighed.total) - weighed.above,
            (weighed.crowded == 0) | (tried[0] == tried[1]),
        )
        holds = is_known & (rest > 0) & (rest <= weighed.inside)
        attempts = tl.where(holds | (is_known & (tried[0] == band[0]) & (tried[1] == band[1])), 0, attempts - 1)
        if attempts > 0:
            if is_known:
                band = tl.where(rest > 0, band[0], tried[1] + 1), tl.where(rest > 0, tried[0] - 1, band[1])
            tried = tl.where(is_known, band[0], weighed.crowded), tl.where(is_known, band[1], weighed.crowded)
            cluster_list.empty_list(listed, CLUSTER)
    low, high = _entries_of(listed, tried)
    if weighed.total == 0:  # a row of nothing but -inf is cut at its first element
        column = -(tl.program_id(0) % CLUSTER)
    elif holds & (weighed.crowded != 0):
        rank = tl.cdiv(rest, mass.mass_of(float_of_key(tried[0], DTYPE), scale)).to(tl.int32)
        column = cluster_list.find_among_ties(listed, part, src, low, high, rank, largest(), BLOCK, CLUSTER)
    else:
        low, high = tl.where(holds, low, 0), tl.where(holds, high, best_short_entry(listed, DTYPE))
        search, length = (
            search_between(low, high, rest + tl.where(holds, 0, weighed.above)),
            tl.where(holds, weighed.length, -1),
        )
        column = cluster_list.find_columns(listed, part, length, (search,), scale, largest(), CLUSTER)[0]
    return column


@triton.jit
def mass_histogram_kernel(
    logits_ptr: tl.tensor,
    ps_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    ranked_ptr: tl.tensor,
    cuts_ptr: tl.tensor,
    result_ptr: tl.tensor,
    smem_fallback_ptr: tl.tensor,
    p: tl.tensor,
    temperature: tl.tensor,
    fill: tl.tensor,
    src: Rows,
    ps: Rows,
    temperatures: Rows,
    ranked: Rows,
    dst: Rows,
    masked: Rows,
    IN_STEP: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    SMEM_BYTES: tl.constexpr,
    CLUSTER: tl.constexpr,
) -> None:
    """Contiguous logits (rows, n), perhaps limits (rows,) -> cuts (rows, 1): the last kept column, or -1 to keep all.

    It also writes result (rows, n), while the cache may still have the logits. `ranked` has those as they were given.
    """
    DTYPE: tl.constexpr = logits_ptr.dtype.element_ty
    pdl_wait(launch_dependents=False)
    row, member = row_and_part(CLUSTER)
    row_start = logits_ptr + row_offset(src, row)
    part, least = part_of(row_start, src, CLUSTER), mass.last_allowed(row_start, limits_ptr, row)
    p = mass.setting_of(p, ps_ptr, ps, row)
    p, temperature = tl.where(p > 0, p, 0), mass.setting_of(temperature, temperatures_ptr, temperatures, row)
    cut = tl.full((), -1, tl.int32) if limits_ptr is None else column_in(least)
    limit = None if limits_ptr is None else within_part(part, least - 1, CLUSTER)
    listed = cluster_list.open_list(program_smem(smem_fallback_ptr, SMEM_BYTES), src, TABLES, SMEM_BYTES)
    if p < 1:
        prefetch_start(part, BLOCK, CLUSTER)
        buckets = _buckets_for(row_start, src.length, mass.bits_per_logit_at(temperature))
        clear_tables(listed.tables, 1)
        sums = _count_logits(listed.tables, part, src, buckets, limit, BLOCK, CLUSTER)
        tl.debug_barrier()
        peaks, totals, belows = all_gather(sums, CLUSTER)
        scale = mass.scale_of(tl.max(peaks), temperature, DTYPE)
        band = _band(listed, buckets, (1 - p).to(tl.float32) * tl.sum(totals) - tl.sum(belows), DTYPE, CLUSTER)
        cut = tl.max(all_gather((_cut_in_band(listed, part, src, band, p, scale, limit, BLOCK, CLUSTER),), CLUSTER)[0])
        if CLUSTER > 1:
            cluster_barrier(CLUSTER)
    tl.store(cuts_ptr + row_offset(dst, row), cut.to(tl.int64), member == 0)
    cuts, blocks = tl.zeros((1, 1), tl.int64) + cut, tl.cdiv(src.length, BLOCK * CLUSTER)
    keep_segment(
        cuts,
        ranked_ptr,
        None,
        result_ptr,
        fill,
        ranked,
        None,
        masked,
        CLUSTER,
        blocks,
        largest(),
        False,
        IN_STEP,
        BLOCK,
        VECTOR,
    )
