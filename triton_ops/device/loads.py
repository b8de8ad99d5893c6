"""Loads that put the order's worst value wherever a row has no element."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.keys import largest, worst_value
from triton_ops.device.layout import log2
from triton_ops.device.rows import at, row_offset


@triton.jit
def _padding(DTYPE: tl.constexpr, ORDER: tl.constexpr) -> tl.tensor:
    """Given a negative constant, Triton 3.8 fills most of a vector of narrow integers with -1. So it sees none."""
    worst = worst_value(DTYPE, ORDER)
    return worst | (tl.program_id(0) >> 31).to(DTYPE) if DTYPE.is_int() and DTYPE.primitive_bitwidth < 32 else worst


@triton.jit
def load_padded(row_start: tl.tensor, rows: Rows, column: tl.tensor, mask: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    return tl.load(at(row_start, rows, column), mask, other=_padding(row_start.dtype.element_ty, ORDER))


@triton.jit
def load_across(
    input_ptr: tl.tensor,
    rows: Rows,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    ORDER: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """Loads each `column` of `SIDE` strided rows that lie side by side in memory, which make a last axis.

    Spare rows repeat the last ones. Triton cannot see along which axis addresses lie close, so the arguments are flat.
    """
    offset = row_offset(rows, tl.minimum(row, rows.total - SIDE)) + tl.cast(column, tl.int64) * rows.step
    start = input_ptr + (offset >> log2(SIDE) << log2(SIDE))  # already so, but now the compiler knows
    worst = _padding(input_ptr.dtype.element_ty, ORDER)
    return tl.load(start[:, None] + tl.arange(0, SIDE)[None, :], mask[:, None], other=worst)


@triton.jit
def _patched(
    x: tl.tensor,
    origin: tl.tensor,
    rows: Rows,
    start: tl.tensor,
    is_there: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    ORDER: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """`x` with the vector at `start`, loaded an element at a time, where that `is_there`."""
    columns = start + tl.arange(0, VECTOR)[None, :]
    vector = load_padded(origin, rows, columns, (columns >= begin) & (columns < end), ORDER)
    return tl.where(is_there, tl.reshape(tl.broadcast_to(vector, (x.numel // VECTOR, VECTOR)), x.shape), x)


@triton.jit
def load_between(
    origin: tl.tensor,
    rows: Rows,
    columns: tl.tensor,
    mask: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    HAS_LENGTHS: tl.constexpr,
    ORDER: tl.constexpr,
) -> tl.tensor:
    """Loads the `columns` from `begin`, which is a skew, to `end`, in vectors from an `aligned_start`.

    A mask that could end inside a vector would make every load one element wide. So the two vectors in which that can
    happen are left out, and patched in afterwards.
    """
    VECTOR: tl.constexpr = 128 // origin.dtype.element_ty.primitive_bitwidth
    if rows.contiguous and (rows.align == 1 or HAS_LENGTHS):
        first, last = (begin + (VECTOR - 1)) // VECTOR * VECTOR, end // VECTOR * VECTOR
        x = load_padded(origin, rows, columns, mask & (columns >= first) & (columns < last), ORDER)
        if rows.align == 1:
            x = _patched(x, origin, rows, 0, mask & (columns < first), begin, end, ORDER, VECTOR)
        is_last = mask & (columns >= last) & (columns < last + VECTOR)
        return _patched(x, origin, rows, last, is_last, begin, end, ORDER, VECTOR)
    else:
        return load_padded(origin, rows, columns, mask & (columns < end), ORDER)


@triton.jit
def rotated_parts(
    x: tl.tensor, origin: tl.tensor, rows: Rows, skew: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Arranges logits that were loaded from an `aligned_start` as the parts of `softmax.py`, with their mask.

    `x` has a row for each part. Its first `skew` positions hold the end of the part before, and now get that of their
    own.
    """
    PARTS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    VECTOR: tl.constexpr = min(128 // x.dtype.primitive_bitwidth, WIDTH)
    start, positions = tl.arange(0, PARTS)[:, None] * WIDTH, tl.arange(0, WIDTH)[None, :]
    if rows.contiguous and rows.align == 1:
        lane = tl.arange(0, VECTOR)[None, :]
        ends = load_padded(origin, rows, start + WIDTH + lane, (lane < skew) & (start + WIDTH + lane < end), largest())
        ends = tl.reshape(tl.broadcast_to(ends[:, None, :], (PARTS, WIDTH // VECTOR, VECTOR)), x.shape)
        is_wrapped = (positions < VECTOR) & (positions < skew)
        x, positions = tl.where(is_wrapped, ends, x), tl.where(is_wrapped, positions + WIDTH, positions)
    return x, start + positions < end


@triton.jit
def sampled_columns(length: tl.tensor, SAMPLE: tl.constexpr, RUN: tl.constexpr, runs: tl.tensor = None) -> tl.tensor:
    """A run of neighbours from each equal part of the row. A hash places it, so that no period in the data can hide.

    They have two axes because Triton gives all loads of one shape one layout, which would not suit the network's.
    Given the numbers of some `runs`, they are only those.
    """
    part, lane = (tl.arange(0, SAMPLE // RUN) if runs is None else runs)[:, None], tl.arange(0, RUN)[None, :]
    scrambled = part.to(tl.uint32) * 0x9E3779B1
    scrambled = (scrambled ^ (scrambled >> 15)) * 0x85EBCA6B
    # A fraction of the row in 32 bits:  | the part | the hash's highest bits |
    fraction = (part.to(tl.uint32) << (32 - log2(SAMPLE // RUN))) | (scrambled >> log2(SAMPLE // RUN))
    return ((fraction.to(tl.uint64) * (length // RUN).to(tl.uint32)) >> 32).to(tl.int32) * RUN + lane


@triton.jit
def load_group(
    origin: tl.tensor,
    src: Rows,
    start: tl.tensor,
    skew: tl.tensor,
    end: tl.tensor,
    HAS_LENGTHS: tl.constexpr,
    ORDER: tl.constexpr,
    GROUP: tl.constexpr,
    EVICT_FIRST: tl.constexpr = False,
) -> tl.tensor:
    """Loads `GROUP` elements from `start`, a multiple of 32. Positions count from the row's `aligned_start`."""
    origin += tl.multiple_of(start, 32)
    if (start >= skew) & (start + GROUP <= end):
        x = tl.load(origin + tl.arange(0, GROUP), eviction_policy="evict_first" if EVICT_FIRST else "")
    else:
        first, last = tl.where(start == 0, skew, 0), tl.maximum(tl.minimum(end - start, GROUP), 0)
        x = load_between(origin, src, tl.arange(0, GROUP), True, first, last, HAS_LENGTHS, ORDER)
    return x
