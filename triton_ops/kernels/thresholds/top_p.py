"""The cut of a top-p: the first element at which the running mass reaches what is wanted.

A search over a whole row takes a dozen passes or more. So a long row first gets a band (see `listing.py`),
and the exact masses show whether the cut lies in it. If it does not, the whole row is searched.
"""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.layout import spread
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.rows import aligned_start, row_and_part, row_length, row_offset
from triton_ops.kernels.thresholds.entries import best_entry, column_in, entry_of, key_in
from triton_ops.kernels.thresholds.listing import (
    ABOVE,
    LISTED,
    MARGIN,
    PEAK,
    RECORD,
    SLACK,
    TOTAL,
    as_mask,
    list_band,
    load_by_word,
    mark_band,
    open_record,
    words_above,
)
from triton_ops.kernels.thresholds.mass import (
    Scale,
    last_allowed,
    logit_in,
    mass_of,
    odds_of,
    scale_of,
    setting_of,
    wanted_mass,
)
from triton_ops.kernels.topk.bitonic import best_first
from triton_ops.kernels.topk.loading import load_padded
from triton_ops.kernels.topk.order import best_key, float_of_key, largest, to_key, worst_value
from triton_ops.kernels.topk.threshold import load_group, sampled_columns

STRIDE = tl.constexpr(8)  # one of so many in a sorted sample stands for them all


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
    groups: tl.tensor,
    GROUP: tl.constexpr,
) -> None:
    """Each group's best key, and the sum of its odds against that. The sum serves only to place the band."""
    await_previous_launch(LETS_NEXT_START=False)
    row, group = row_and_part(groups)
    row_start = logits_ptr + row_offset(src, row)
    origin, skew = aligned_start(row_start, src)
    x = load_group(origin, src, group * GROUP, skew, row_length(src) + skew, False, largest(), GROUP)
    if limits_ptr is not None:
        entries = entry_of(x, group * GROUP - skew + tl.arange(0, GROUP), largest())
        x = tl.where(entries >= last_allowed(row_start, limits_ptr, row), x, worst_value(x.dtype, largest()))
    peak = best_key(x, 0, largest())
    scale = scale_of(peak, setting_of(temperature, temperatures_ptr, temperatures, row), x.dtype)
    tl.store(peaks_ptr + tl.program_id(0), peak)
    tl.store(sums_ptr + tl.program_id(0), tl.sum(odds_of(x, scale)))


@triton.jit
def mass_bounds_kernel(
    logits_ptr: tl.tensor,
    ps_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    records_ptr: tl.tensor,
    p: tl.tensor,
    temperature: tl.tensor,
    src: Rows,
    ps: Rows,
    temperatures: Rows,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
    SAMPLE: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Opens the record. A sample may lack the few logits that hold most of the mass, but it tells that of a tail well.

    So the bounds are the sampled entries whose tails are surely lighter and surely heavier than what is to be dropped.
    """
    DTYPE: tl.constexpr = logits_ptr.dtype.element_ty
    await_previous_launch()
    row = tl.program_id(0).to(tl.int64)
    row_start, group = logits_ptr + row_offset(src, row), tl.arange(0, GROUPS)
    peaks = tl.load(peaks_ptr + row * groups + group, group < groups, other=0)
    sums, peak = tl.load(sums_ptr + row * groups + group, group < groups, other=0), tl.max(peaks)
    scale = scale_of(peak, setting_of(temperature, temperatures_ptr, temperatures, row), DTYPE)
    total = tl.sum(sums * odds_of(float_of_key(peaks, DTYPE), scale))
    dropped = (1 - setting_of(p, ps_ptr, ps, row)).to(tl.float32) * total * SAMPLE / src.length

    columns = sampled_columns(src.length, SAMPLE, RUN)
    keys = spread(to_key(tl.load(row_start + columns), largest()))
    order = best_first(keys, tl.arange(0, SAMPLE), DTYPE.primitive_bitwidth)
    places = tl.gather(order, tl.arange(0, SAMPLE // STRIDE) * STRIDE + STRIDE // 2, 0)
    columns = tl.gather(tl.ravel(columns), places, 0)
    x, least = tl.load(row_start + columns), last_allowed(row_start, limits_ptr, row)
    entries = entry_of(x, columns, largest())
    odds = tl.where(entries >= least, odds_of(x, scale), 0)
    tail = (tl.cumsum(odds, reverse=True) - odds / 2) * STRIDE
    squares = (tl.cumsum(odds * odds, reverse=True) - odds * odds / 2) * STRIDE
    margin = tl.sqrt(tl.abs(squares - tail * tail / SAMPLE)) * MARGIN + odds * SLACK
    high = tl.min(tl.where(tail - margin > dropped, entries, best_entry()))
    low = tl.max(tl.where((tail + margin < dropped) & (entries < high), entries, least))
    open_record(records_ptr + row * RECORD, tl.maximum(low, least), high, PEAK, peak)


@triton.jit
def mass_band_kernel(
    logits_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    records_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    temperature: tl.tensor,
    src: Rows,
    temperatures: Rows,
    capacity: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
) -> None:
    """Lists the band, and adds up the mass above it and that of the whole row."""
    await_previous_launch(LETS_NEXT_START=False)
    row, group = row_and_part(groups)
    row_start, record_ptr = logits_ptr + row_offset(src, row), records_ptr + row.to(tl.int64) * RECORD
    x, origin, first = load_by_word(row_start, src, group, largest(), GROUP)
    above, in_band = mark_band(x, first, src.length, record_ptr, largest())
    peak = tl.load(record_ptr + PEAK).to(tl.uint32)
    masses = mass_of(x, scale_of(peak, setting_of(temperature, temperatures_ptr, temperatures, row), x.dtype))
    if limits_ptr is not None:
        allowed = words_above(x, first, last_allowed(row_start, limits_ptr, row) - 1, largest())
        masses = tl.where(as_mask(allowed), masses, 0)
    tl.atomic_add(record_ptr + ABOVE, tl.sum(tl.sum(tl.where(as_mask(above), masses, 0), 2)), sem="relaxed")
    tl.atomic_add(record_ptr + TOTAL, tl.sum(tl.sum(masses, 2)), sem="relaxed")
    list_band(in_band, origin, first, record_ptr, lists_ptr + row.to(tl.int64) * capacity, capacity, largest())


@triton.jit
def _load_block(
    start_ptr: tl.tensor, length: tl.tensor, first: tl.tensor, least: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The entries of a list, or of a contiguous row. Those below the `least` become padding."""
    slots = first + tl.arange(0, BLOCK)
    x = tl.load(start_ptr + slots, slots < length, other=0)
    if x.dtype == tl.uint64:
        return x
    else:
        entries = entry_of(x, slots, largest())
        return tl.where((slots < length) & (entries >= least), entries, 0)


@triton.jit
def _digits(entries: tl.tensor, tie: tl.tensor, AMONG_TIES: tl.constexpr) -> tl.tensor:
    """The half of each entry that a search goes by: its key, or among the ties its column."""
    if AMONG_TIES:
        return tl.where(key_in(entries) == tie, entries.to(tl.uint32), 0)
    else:
        return key_in(entries)


@triton.jit
def _masses(
    entries: tl.tensor, tie: tl.tensor, scale: Scale, DTYPE: tl.constexpr, AMONG_TIES: tl.constexpr
) -> tl.tensor:
    """Ties weigh the same, so they are counted."""
    if AMONG_TIES:
        return (_digits(entries, tie, True) != 0).to(tl.int32)
    else:
        return mass_of(logit_in(entries, DTYPE), scale)


@triton.jit
def _around(digits: tl.tensor, masses: tl.tensor, probe: tl.tensor) -> tl.tuple:
    """The mass that reaches a probe, and how far the nearest digits on both sides lie above it, wrapping around."""
    distances = digits - probe
    return tl.sum(tl.where(digits >= probe, masses, 0)), tl.min(distances), tl.max(distances)


@triton.jit
def _bisect(
    held: tl.tensor,
    source: tl.tuple,
    wanted: tl.tensor,
    tie: tl.tensor,
    scale: Scale,
    DTYPE: tl.constexpr,
    AMONG_TIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The digit at which the running mass reaches what is `wanted`, and the mass before it.

    Each round moves one end to the nearest digit that is there, so gaps and ties cost no rounds.
    """
    start_ptr, length, least = source
    digits, masses = _digits(held, tie, AMONG_TIES), _masses(held, tie, scale, DTYPE, AMONG_TIES)
    low, high = tl.min(tl.where(masses > 0, digits, 0xFFFFFFFF)), tl.max(digits)
    if length > held.numel:
        low, high = tl.zeros_like(low), tl.zeros_like(high) | 0xFFFFFFFF
    before = tl.zeros((), masses.dtype)
    while low < high:
        probe = high - (high - low) // 2
        mass, up, down = _around(digits, masses, probe)
        done = held.numel
        while done < length:
            more = _load_block(start_ptr, length, done, least, held.numel)
            found = _around(_digits(more, tie, AMONG_TIES), _masses(more, tie, scale, DTYPE, AMONG_TIES), probe)
            mass, up, down = mass + found[0], tl.minimum(up, found[1]), tl.maximum(down, found[2])
            done += held.numel
        reaches = mass >= wanted
        low, high = tl.where(reaches, probe + up, low), tl.where(reaches, high, probe + down)
        before = tl.where(reaches, before, mass)
    return high, before


@triton.jit
def _column_at_mass(
    held: tl.tensor, source: tl.tuple, wanted: tl.tensor, scale: Scale, DTYPE: tl.constexpr
) -> tl.tensor:
    """The source must have so much mass. Its first block is `held` in registers, and any others are read each round."""
    key, before = _bisect(held, source, wanted, 0, scale, DTYPE, False)
    ties = tl.cdiv(wanted - before, mass_of(float_of_key(key, DTYPE), scale)).to(tl.int32)
    return column_in(_bisect(held, source, ties, key, scale, DTYPE, True)[0])


@triton.jit
def _total_mass(held: tl.tensor, source: tl.tuple, scale: Scale, DTYPE: tl.constexpr) -> tl.tensor:
    start_ptr, length, least = source
    masses, done = mass_of(logit_in(held, DTYPE), scale), held.numel
    while done < length:
        masses += mass_of(logit_in(_load_block(start_ptr, length, done, least, held.numel), DTYPE), scale)
        done += held.numel
    return tl.sum(masses)


@triton.jit
def _cut_of_row(
    row_start: tl.tensor, src: Rows, least: tl.tensor, p: tl.tensor, temperature: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """With no band. A row of nothing but -inf has no mass, and is cut at its first element."""
    DTYPE: tl.constexpr = row_start.dtype.element_ty
    source = row_start, row_length(src), least
    held = _load_block(row_start, row_length(src), 0, least, BLOCK)
    peak, done = tl.max(key_in(held)), BLOCK
    while done < src.length:
        columns = done + tl.arange(0, BLOCK)
        x = load_padded(row_start, src, columns, columns < row_length(src), largest())
        peak, done = tl.maximum(peak, best_key(x, 0, largest())), done + BLOCK
    scale, column = scale_of(peak, temperature, DTYPE), 0
    if peak > 0:
        column = _column_at_mass(held, source, wanted_mass(p, _total_mass(held, source, scale, DTYPE)), scale, DTYPE)
    return column


@triton.jit
def top_p_kernel(
    logits_ptr: tl.tensor,
    ps_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    records_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    cuts_ptr: tl.tensor,
    p: tl.tensor,
    temperature: tl.tensor,
    src: Rows,
    ps: Rows,
    temperatures: Rows,
    dst: Rows,
    capacity: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Stores the column of a row's last kept element, or -1 to keep all. The list is searched if it has that element.

    With `columns_ptr`, the row holds the k best of a longer one, in index order, and those are their columns.
    """
    DTYPE: tl.constexpr = logits_ptr.dtype.element_ty
    await_previous_launch()
    row = tl.program_id(0).to(tl.int64)
    row_start = logits_ptr + row_offset(src, row)
    p, temperature = setting_of(p, ps_ptr, ps, row), setting_of(temperature, temperatures_ptr, temperatures, row)
    least, column = last_allowed(row_start, limits_ptr, row), -1
    if records_ptr is not None:
        record_ptr, list_ptr = records_ptr + row * RECORD, lists_ptr + row * capacity
        listed, wanted = tl.load(record_ptr + LISTED), wanted_mass(p, tl.load(record_ptr + TOTAL))
        wanted -= tl.load(record_ptr + ABOVE)
        if (p < 1) & (wanted > 0) & (listed <= capacity):
            scale = scale_of(tl.load(record_ptr + PEAK).to(tl.uint32), temperature, DTYPE)
            source = list_ptr, listed.to(tl.int32), least
            held = _load_block(list_ptr, source[1], 0, least, BLOCK)
            if _total_mass(held, source, scale, DTYPE) >= wanted:
                column = _column_at_mass(held, source, wanted, scale, DTYPE)
    if (p < 1) & (column < 0):
        column = _cut_of_row(row_start, src, least, p, temperature, BLOCK)
    cut = column.to(tl.int64)
    if columns_ptr is not None:
        cut = tl.load(columns_ptr + row * src.length + tl.where(column < 0, _last_place(row_start, src, BLOCK), column))
    elif limits_ptr is not None:
        cut = tl.where(column < 0, column_in(least), cut)
    tl.store(cuts_ptr + row_offset(dst, row), cut)


@triton.jit
def _last_place(row_start: tl.tensor, src: Rows, BLOCK: tl.constexpr) -> tl.tensor:
    """Of the worst in a row of one block."""
    entries = _load_block(row_start, src.length, 0, 1, BLOCK)
    return column_in(tl.min(tl.where(entries > 0, entries, best_entry())))
