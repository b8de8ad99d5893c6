"""A band around the cut of a top-p, in a long row. See `listing.py`.

It is a guess from a sample. The masses are not, and they show whether the cut lies in it.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.bitonic import best_first
from triton_ops.device.entries import best_entry, entry_of, key_in
from triton_ops.device.keys import best_key, float_of_key, largest, to_key, worst_value
from triton_ops.device.layout import spread
from triton_ops.device.loads import load_group, sampled_columns
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import aligned_start, row_and_part, row_length, row_offset
from triton_ops.ops.thresholds.kernels import listing, mass
from triton_ops.ops.thresholds.kernels.listing import ABOVE, MARGIN, RECORD, SCALE, SLACK, TOTAL

STRIDE = tl.constexpr(8)  # one of so many in a sorted sample stands for them all


@triton.jit
def sorted_sample_kernel(
    logits_ptr: tl.tensor, samples_ptr: tl.tensor, src: Rows, SAMPLE: tl.constexpr, RUN: tl.constexpr
) -> None:
    """logits (rows, n) -> samples (rows, SAMPLE / STRIDE): one entry for each `STRIDE` of a sample, best first."""
    pdl_wait()
    row, kept = tl.program_id(0).to(tl.int64), tl.arange(0, SAMPLE // STRIDE)
    row_start = logits_ptr + row_offset(src, row)
    columns = spread(sampled_columns(src.length, SAMPLE, RUN))  # so that no vectors are loaded, which slow the network
    x = tl.load(row_start + columns)
    order = best_first(to_key(x, largest()), tl.arange(0, SAMPLE), x.dtype.primitive_bitwidth)
    columns = tl.gather(columns, tl.gather(order, kept * STRIDE + STRIDE // 2, 0), 0)
    tl.store(samples_ptr + row * kept.numel + kept, entry_of(tl.load(row_start + columns), columns, largest()))


@triton.jit
def peaks_kernel(
    logits_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    temperature: tl.tensor,
    src: Rows,
    temperatures: Rows,
    blocks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """logits (rows, n) -> peaks, sums (rows, blocks): each block's best key, and the sum of its odds against that.

    The sum serves only to place the band. The kernel runs beside `sorted_sample_kernel`, and waits for it, so that
    the next launch may count on both.
    """
    row, block = row_and_part(blocks)
    row_start = logits_ptr + row_offset(src, row)
    origin, skew = aligned_start(row_start, src)
    x = load_group(origin, src, block * BLOCK, skew, row_length(src) + skew, False, largest(), BLOCK)
    if limits_ptr is not None:
        entries = entry_of(x, block * BLOCK - skew + tl.arange(0, BLOCK), largest())
        x = tl.where(entries >= mass.last_allowed(row_start, limits_ptr, row), x, worst_value(x.dtype, largest()))
    peak = best_key(x, 0, largest())
    scale = mass.scale_of(peak, mass.setting_of(temperature, temperatures_ptr, temperatures, row), x.dtype)
    tl.store(peaks_ptr + tl.program_id(0), peak)
    tl.store(sums_ptr + tl.program_id(0), tl.sum(mass.odds_of(x, scale)))
    pdl_wait(launch_dependents=False)


@triton.jit
def mass_bounds_kernel(
    logits_ptr: tl.tensor,
    ps_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    samples_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    records_ptr: tl.tensor,
    p: tl.tensor,
    temperature: tl.tensor,
    src: Rows,
    ps: Rows,
    temperatures: Rows,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
    SAMPLE: tl.constexpr,
) -> None:
    """samples (rows, SAMPLE / STRIDE), peaks, sums (rows, blocks) -> records (rows, RECORD).

    A sample may lack the few logits that hold most of the mass, but it tells that of a tail well. So the bounds are the
    sampled entries whose tails are surely lighter and surely heavier than what is to be dropped.
    """
    DTYPE: tl.constexpr = logits_ptr.dtype.element_ty
    pdl_wait()
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    entries = tl.load(samples_ptr + (row + 1) * (SAMPLE // STRIDE) - 1 - tl.arange(0, SAMPLE // STRIDE))  # worst first
    peaks = tl.load(peaks_ptr + row * blocks + block, block < blocks, other=0)
    sums = tl.load(sums_ptr + row * blocks + block, block < blocks, other=0)
    least = mass.last_allowed(logits_ptr + row_offset(src, row), limits_ptr, row)
    scale = mass.scale_of(tl.max(peaks), mass.setting_of(temperature, temperatures_ptr, temperatures, row), DTYPE)
    total = tl.sum(sums * mass.odds_of(float_of_key(peaks, DTYPE), scale))
    dropped = (1 - mass.setting_of(p, ps_ptr, ps, row)).to(tl.float32) * total * SAMPLE / src.length

    odds = tl.where(entries >= least, mass.odds_of(float_of_key(key_in(entries), DTYPE), scale), 0)
    tail, squares = (tl.cumsum(odds) - odds / 2) * STRIDE, (tl.cumsum(odds * odds) - odds * odds / 2) * STRIDE
    margin = tl.sqrt(tl.abs(squares - tail * tail / SAMPLE)) * MARGIN + odds * SLACK
    high = tl.min(tl.where(tail - margin > dropped, entries, best_entry()))
    low = tl.max(tl.where((tail + margin < dropped) & (entries < high), entries, least))
    listing.open_record(records_ptr + row * RECORD, tl.maximum(low, least), high, SCALE, mass.packed(scale))


@triton.jit
def mass_band_kernel(
    logits_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    records_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    src: Rows,
    capacity: tl.tensor,
    blocks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """logits (rows, n) -> lists (rows, capacity), and in records (rows, RECORD) the mass above the band and in all."""
    pdl_wait(launch_dependents=False)
    row, block = row_and_part(blocks)
    row_start, record_ptr = logits_ptr + row_offset(src, row), records_ptr + row.to(tl.int64) * RECORD
    bounds, scale = listing.load_bounds(record_ptr), mass.unpacked(tl.load(record_ptr + SCALE))
    x, origin, first = listing.load_by_bitmask(row_start, src, block, largest(), BLOCK)
    above, in_band = listing.mark_band(x, first, src.length, bounds, largest())
    masses = mass.mass_of(x, scale)
    if limits_ptr is not None:
        allowed = listing.bitmasks_above(x, first, mass.last_allowed(row_start, limits_ptr, row) - 1, largest())
        masses = tl.where(listing.as_mask(allowed), masses, 0)
    tl.atomic_add(record_ptr + ABOVE, tl.sum(tl.sum(tl.where(listing.as_mask(above), masses, 0), 2)), sem="relaxed")
    tl.atomic_add(record_ptr + TOTAL, tl.sum(tl.sum(masses, 2)), sem="relaxed")
    listing.list_band(in_band, origin, first, record_ptr, lists_ptr + row.to(tl.int64) * capacity, capacity, largest())
