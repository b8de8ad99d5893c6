"""The cut of a top-p: the first element at which the running mass reaches what is wanted.

One program searches a *source*: the list of a band, or a whole row. It holds the first block in registers, and reads
any others in each round. It finds the key first, and then the column among the ties. Both are *digits* of an entry.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.entries import best_entry, column_in, entry_of, key_in
from triton_ops.device.keys import float_of_key, largest
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.reductions import by_thread, sums_and_maxima
from triton_ops.device.rows import row_offset
from triton_ops.ops.thresholds.kernels.listing import ABOVE, HIGH, LISTED, RECORD, SCALE, TOTAL
from triton_ops.ops.thresholds.kernels.mass import (
    Scale,
    last_allowed,
    mass_of,
    scale_of,
    setting_of,
    unpacked,
    wanted_mass,
)

_INTERPOLATED_ROUNDS = tl.constexpr(8)


class Source(NamedTuple):
    start: tl.tensor
    length: tl.tensor
    least: tl.tensor  # the entries below this count as padding


@triton.jit
def _entries(source: Source, first: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    items = first + tl.arange(0, BLOCK)
    entries = tl.load(source.start + items, items < source.length, other=0)
    if entries.dtype != tl.uint64:
        entries = entry_of(entries, items, largest())
        entries = tl.where((items < source.length) & (entries >= source.least), entries, 0)
    return by_thread(entries)


@triton.jit
def _weighed(
    source: Source, first: tl.tensor, scale: Scale, tie: tl.tensor, DTYPE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block's digits and masses. Given the key of a `tie`, those that have it weigh the same, and so are counted."""
    entries = _entries(source, first, BLOCK)
    if tie is None:
        return key_in(entries), mass_of(float_of_key(key_in(entries), DTYPE), scale)
    else:
        return tl.where(key_in(entries) == tie, entries.to(tl.uint32), 0), (key_in(entries) == tie).to(tl.int32)


@triton.jit
def _in_threads(digits: tl.tensor, masses: tl.tensor, probe: tl.tensor) -> tl.tuple:
    """The distances wrap around, so that the nearest digit below the probe has the largest."""
    distances = digits - probe
    return tl.sum(tl.where(digits >= probe, masses, 0), 0), tl.min(distances, 0), tl.max(distances, 0)


@triton.jit
def _around(
    probe: tl.tensor, held: tl.tuple, source: Source, scale: Scale, tie: tl.tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    """The mass that reaches a probe, the lowest digit that does, and the highest that does not."""
    mass, up, down = _in_threads(held[0], held[1], probe)
    done = held[0].numel
    while done < source.length:
        digits, masses = _weighed(source, done, scale, tie, DTYPE, held[0].numel)
        more = _in_threads(digits, masses, probe)
        mass, up, down, done = mass + more[0], tl.minimum(up, more[1]), tl.maximum(down, more[2]), done + digits.numel
    if tie is None:  # in three parts of 21 bits, whose sums fit in 32
        parts = (mass >> 42).to(tl.uint32), (mass >> 21).to(tl.uint32) & 0x1FFFFF, mass.to(tl.uint32) & 0x1FFFFF
        found = sums_and_maxima(parts + (up ^ 0xFFFFFFFF, down), 3)
        total = (found[0].to(tl.int64) << 42) + (found[1].to(tl.int64) << 21) + found[2].to(tl.int64)
    else:
        found = sums_and_maxima((mass.to(tl.uint32), up ^ 0xFFFFFFFF, down), 1)
        total = found[0].to(tl.int64)
    return total, probe + (found[len(found) - 2] ^ 0xFFFFFFFF), probe + found[len(found) - 1]


@triton.jit
def _search(
    source: Source,
    high: tl.tensor,
    goal: tl.tensor,
    scale: Scale,
    tie: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The digit at which the running mass reaches a `goal`, and what is left of that for the digit's own elements.

    No digit is above `high`. A float goal is a share of the source's mass. The digit is 0 if the source has too little.
    Each round moves one end to the nearest digit that is there, so gaps and ties cost no rounds. In a band, the mass is
    nearly linear in the digits, and interpolating takes half the rounds. Bisecting bounds the worst case.
    """
    held = _weighed(source, 0, scale, tie, DTYPE, BLOCK)
    reaching, low, _ = _around(tl.full((), 1, tl.uint32), held, source, scale, tie, DTYPE)
    wanted = wanted_mass(goal, reaching) if goal.dtype.is_floating() else goal
    high = tl.where(reaching >= wanted, high, 0)
    before, rounds = tl.zeros_like(reaching), _INTERPOLATED_ROUNDS if goal.dtype.is_floating() else 0
    while low < high:
        share = tl.where(rounds < _INTERPOLATED_ROUNDS, (wanted - before).to(tl.float32) / (reaching - before), 0.5)
        step = ((high - low).to(tl.float32) * tl.minimum(share, 0.999)).to(tl.uint32)
        mass, up, down = _around(high - tl.minimum(step, high - low - 1), held, source, scale, tie, DTYPE)
        reaches = mass >= wanted
        low, high = tl.where(reaches, up, low), tl.where(reaches, high, down)
        reaching, before, rounds = tl.where(reaches, mass, reaching), tl.where(reaches, before, mass), rounds + 1
    return high, wanted - before


@triton.jit
def _column_at(
    source: Source, high: tl.tensor, goal: tl.tensor, scale: Scale, DTYPE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """-1 if the source has too little mass."""
    key, rest = _search(source, high, goal, scale, None, DTYPE, BLOCK)
    column = -1
    if key != 0:
        ties = tl.cdiv(rest, mass_of(float_of_key(key, DTYPE), scale))
        column = column_in(_search(source, tl.full((), 0xFFFFFFFF, tl.uint32), ties, scale, key, DTYPE, BLOCK)[0])
    return column


@triton.jit
def _cut_of_row(row: Source, p: tl.tensor, temperature: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A row of nothing but -inf has no mass, and is cut at its first element."""
    DTYPE: tl.constexpr = row.start.dtype.element_ty
    peaks, done = tl.max(key_in(_entries(row, 0, BLOCK)), 0), BLOCK
    while done < row.length:
        peaks, done = tl.maximum(peaks, tl.max(key_in(_entries(row, done, BLOCK)), 0)), done + BLOCK
    peak = sums_and_maxima((peaks,), 0)[0]
    return tl.maximum(_column_at(row, peak, p, scale_of(peak, temperature, DTYPE), DTYPE, BLOCK), 0)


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
    """logits (rows, n), perhaps lists (rows, capacity) -> cuts (rows, 1): the last kept column, or -1 to keep all.

    A band that has missed costs only time. With columns (rows, n), a row holds the k best of a longer one, in index
    order and in one block, from those columns.
    """
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    row_start = logits_ptr + row_offset(src, row)
    whole, column = Source(row_start, src.length, last_allowed(row_start, limits_ptr, row)), tl.full((), -1, tl.int32)
    p = setting_of(p, ps_ptr, ps, row)
    p = tl.where(p > 0, p, 0)
    if records_ptr is not None:
        record_ptr = records_ptr + row * RECORD
        wanted = wanted_mass(p, tl.load(record_ptr + TOTAL)) - tl.load(record_ptr + ABOVE)
        listed, scale = tl.load(record_ptr + LISTED), unpacked(tl.load(record_ptr + SCALE))
        high = key_in(tl.load(record_ptr + HIGH))
        if (p < 1) & (wanted > 0) & (listed <= capacity):
            band = Source(lists_ptr + row * capacity, listed.to(tl.int32), whole.least)
            column = _column_at(band, high, wanted, scale, logits_ptr.dtype.element_ty, BLOCK)
    if (p < 1) & (column < 0):
        column = _cut_of_row(whole, p, setting_of(temperature, temperatures_ptr, temperatures, row), BLOCK)
    if columns_ptr is not None:
        if column < 0:
            entries = _entries(whole, 0, BLOCK)
            column = column_in(tl.min(tl.where(entries > 0, entries, best_entry())))
        column = tl.load(columns_ptr + row * src.length + column)
    elif limits_ptr is not None:
        column = tl.where(column < 0, column_in(whole.least), column)
    tl.store(cuts_ptr + row_offset(dst, row), column.to(tl.int64))
