"""Which ranks are wanted of each row, and where the elements that have them go.

A row has `dst.length` results, in *groups* of one rank or, for a quantile to interpolate, of a `PAIR` of neighbours.
A group's first rank is in `ks_ptr`, or is `k` where that has no positive one. Ranks count from 1, in top-k's order.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import Winners, at, row_offset, start_of, widened


@triton.jit
def ranks_of(
    k: tl.tensor, ks_ptr: tl.tensor, ks: Rows, row: tl.tensor, group: tl.tensor, n: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A group's rank and the next, both clamped to the row."""
    if ks_ptr is not None:
        own = tl.load(at(start_of(ks_ptr, ks, row), ks, group)).to(tl.int64)
        k = tl.where(own > 0, own, k)
    rank = widened(tl.minimum(tl.maximum(k.to(tl.int64), 1), n), n)
    return rank, rank + (rank < n).to(rank.dtype)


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
def every_rank_kernel(
    ks_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    k: tl.tensor,
    ks: Rows,
    src: Rows,
    dst: Rows,
    PAIR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """ks (rows, groups) or `k` -> ranks (rows, results), for the algorithms that take the results one by one."""
    pdl_wait()
    result = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, position = result // dst.length, result % dst.length
    rank, following = ranks_of(k, ks_ptr, ks, row, position // (1 + PAIR), src.length)
    tl.store(ranks_ptr + result, tl.where(position % (1 + PAIR) == 0, rank, following), row < dst.total)
