"""Which ranks are wanted of each row, and where the elements that have them go.

A row has `dst.length` results, in *groups* of one rank or, for a quantile to interpolate, of a `PAIR` of neighbours.
A group's first rank is in `ks_ptr`, or is `k` where that has no positive one. Ranks count from 1, in top-k's order.
With a quantile's `METHOD`, `ks_ptr` holds quantiles instead, or else `k` is one as the bits of a float64.

`NANS` says what a NaN does. It ranks "last", or the row's first one will "win" at every rank, or the ranks "skip" NaNs
and count among the row's *numbers*. A search then also writes how many those are to any `numbers_ptr` (rows,).
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.keys import smallest, to_key
from triton_ops.device.loads import load_padded
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import Winners, at, parts_in, row_and_part, row_length, row_offset, start_of, widened


@dataclass(frozen=True, repr=False)
class QuantileMethod:
    """How a quantile becomes a rank."""

    interpolation: str
    in_float32: bool  # whether its position is rounded to that

    def __repr__(self) -> str:
        return self.interpolation + "_float32" * self.in_float32  # goes into the names of functions


@triton.jit
def rank_and_weight(
    k: tl.tensor, ks_ptr: tl.tensor, ks: Rows, row: tl.tensor, group: tl.tensor, n: tl.tensor, METHOD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a quantile's rank among n, and the next rank's float64 weight. That is NaN for a q outside [0, 1]."""
    if ks_ptr is None:
        q = k.to(tl.int64).to(tl.float64, bitcast=True)
    else:
        q = tl.load(at(start_of(ks_ptr, ks, row), ks, tl.minimum(group, ks.length - 1)))
    q = convert(q, tl.float32 if METHOD.in_float32 else tl.float64)
    is_valid = (q >= 0) & (q <= 1)
    position = (tl.where(is_valid, q, 0) * tl.maximum(n - 1, 0).to(q.dtype)).to(tl.float64)
    below = position.to(tl.int64)
    weight = position - below.to(tl.float64)
    if METHOD.interpolation == "midpoint":
        weight = tl.where(weight > 0, 0.5, weight)
    elif METHOD.interpolation == "higher":
        below += (weight > 0).to(tl.int64)
    elif METHOD.interpolation == "nearest":
        below += ((weight > 0.5) | ((weight == 0.5) & (below % 2 == 1))).to(tl.int64)
    return below + 1, tl.where(is_valid, weight, float("nan"))


@triton.jit
def ranks_of(
    k: tl.tensor, ks_ptr: tl.tensor, ks: Rows, row: tl.tensor, group: tl.tensor, n: tl.tensor, METHOD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A group's rank and the next, both clamped to n, or 1 if that is 0."""
    if METHOD is not None:
        k, _ = rank_and_weight(k, ks_ptr, ks, row, group, n, METHOD)
    elif ks_ptr is not None:
        own = tl.load(at(start_of(ks_ptr, ks, row), ks, group)).to(tl.int64)
        k = tl.where(own > 0, own, k)
    rank = widened(tl.maximum(tl.minimum(k.to(tl.int64), n), 1), n)
    return rank, rank + (rank < n).to(rank.dtype)


@triton.jit
def ranks_among(
    numbers: tl.tensor,
    k: tl.tensor,
    ks_ptr: tl.tensor,
    ks: Rows,
    row: tl.tensor,
    group: tl.tensor,
    n: tl.tensor,
    NANS: tl.constexpr,
    METHOD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Is `ranks_of` for a row that is known to have so many `numbers`."""
    rank, following = ranks_of(k, ks_ptr, ks, row, group, numbers if NANS == "skip" else n, METHOD)
    if NANS == "win":
        rank, following = tl.where(numbers < n, numbers + 1, rank), tl.where(numbers < n, numbers + 1, following)
    return rank, following


@triton.jit
def store_found(
    row_start: tl.tensor,
    src: Rows,
    columns: tl.tuple,
    winners: Winners,
    dst: Rows,
    position: tl.tensor,
    PAIR: tl.constexpr,
) -> None:
    """Any value is read again, because its key has lost the sign of a zero and the bits of a NaN."""
    offset, exists = row_offset(dst, winners.row), winners.row < dst.total
    for each in tl.static_range(1 + PAIR):
        tl.store(at(winners.indices_ptr + offset, dst, position + each), columns[each].to(tl.int64), exists)
        if winners.values_ptr is not None:
            tl.store(
                at(winners.values_ptr + offset, dst, position + each),
                tl.load(at(row_start, src, columns[each])),
                exists,
            )


@triton.jit
def count_numbers_kernel(input_ptr: tl.tensor, numbers_ptr: tl.tensor, src: Rows, BLOCK: tl.constexpr) -> None:
    """input (rows, n) -> numbers (rows,), which must start as zeros. It serves the algorithms that count none."""
    pdl_wait(launch_dependents=False)
    row, block = row_and_part(parts_in(src.length, BLOCK))
    columns = widened(block, src.length) * BLOCK + tl.arange(0, BLOCK)
    x = load_padded(input_ptr + row_offset(src, row), src, columns, columns < row_length(src), smallest())
    tl.atomic_add(numbers_ptr + row, tl.sum((to_key(x, smallest()) != 0).to(tl.int32)).to(tl.int64), sem="relaxed")


@triton.jit
def every_rank_kernel(
    ks_ptr: tl.tensor,
    numbers_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    k: tl.tensor,
    ks: Rows,
    src: Rows,
    dst: Rows,
    PAIR: tl.constexpr,
    METHOD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """ks (rows, groups) or `k` -> ranks (rows, results), for the algorithms that take the results one by one."""
    pdl_wait()
    result = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, position = result // dst.length, result % dst.length
    n = src.length if numbers_ptr is None else tl.load(numbers_ptr + row, row < dst.total)
    rank, following = ranks_of(k, ks_ptr, ks, row, position // (1 + PAIR), n, METHOD)
    tl.store(ranks_ptr + result, tl.where(position % (1 + PAIR) == 0, rank, following), row < dst.total)
