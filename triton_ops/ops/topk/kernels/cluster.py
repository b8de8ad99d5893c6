"""Cluster: the members of a cluster hold one row in their registers, and select from it in one launch.

They search together for the k-th key. Then each learns how many winners the earlier ones have, and writes its own
straight to their positions, in index order.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.bitmasks import (
    bitmasks_above,
    bitmasks_reaching,
    bits_per_bitmask,
    count_bits,
    first_bits,
    list_bits,
    tally,
)
from triton_ops.device.bucket_search import (
    BITS,
    TABLE_BYTES,
    Search,
    clear_tables,
    count_into,
    lowest_in,
    narrowed,
    search_from,
)
from triton_ops.device.cluster import cluster_barrier, sum_of_earlier
from triton_ops.device.keys import largest, order_bits
from triton_ops.device.layout import as_held
from triton_ops.device.loads import load_between, load_padded
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.portable import prefetch
from triton_ops.device.rows import Winners, at, readable_length, row_and_part, row_offset
from triton_ops.device.smem import program_smem
from triton_ops.device.target import threads
from triton_ops.ops.topk.kernels.finish import Source, copy_listed

_SAMPLE = tl.constexpr(128)


@triton.jit
def _keys_of(x: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    return order_bits(x, ORDER).to(tl.uint32)


@triton.jit
def _first_round(
    tables: tl.tensor, keys: tl.tensor, sample: tl.tensor, whole: Search, ORDER: tl.constexpr, CLUSTER: tl.constexpr
) -> Search:
    """Guesses that the k-th float lies in the eight binades around the sample's best, which saves a round.

    The table must be clear. Its first bucket also takes all that is above them. If the k-th is there, or in none, the
    search starts afresh.
    """
    BINADE: tl.constexpr = sample.dtype.fp_mantissa_width
    high = tl.minimum(tl.max(_keys_of(sample, ORDER)), whole.high - (2 << BINADE)) + (2 << BINADE)
    guess = search_from(high, max(BINADE + 3, BITS), whole.rank)
    count_into(tables, tl.minimum(keys, high), (guess,))
    search = narrowed(tables, (guess,), CLUSTER)[0]
    if (search.size == 0) | (search.high == high):
        search = whole
    return search


@triton.jit
def cluster_kernel(
    input_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    smem_fallback_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    dst: Rows,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    SMEM_BYTES: tl.constexpr,
    CLUSTER: tl.constexpr,
) -> None:
    """Contiguous input (rows, n) -> values, indices (rows, k), in index order. Each member holds a `BLOCK`."""
    DTYPE: tl.constexpr = input_ptr.dtype.element_ty
    VECTOR: tl.constexpr = src.align
    row, member = row_and_part(CLUSTER)
    smem, first, columns = program_smem(smem_fallback_ptr, SMEM_BYTES), member * BLOCK, tl.arange(0, BLOCK)
    if DTYPE.is_floating():
        clear_tables(smem, 1)
    if VECTOR > 1 and lengths_ptr is None:  # the L2 cache stays up to date, whatever the launch before this one writes
        if first < src.length:
            prefetch(input_ptr + row_offset(src, row) + first, tl.minimum(src.length - first, BLOCK) * (16 // VECTOR))
    pdl_wait()
    row_start, length = input_ptr + row_offset(src, row), readable_length(src, lengths_ptr, lengths, row)
    sampled = tl.arange(0, _SAMPLE) * length // _SAMPLE
    sample = load_padded(row_start, src, sampled, sampled < length, ORDER)
    if VECTOR > 1:
        x = load_between(
            row_start + first, src, columns, True, 0, tl.maximum(length, first) - first, lengths_ptr is not None, ORDER
        )
    else:
        x = load_padded(row_start + first, src, columns, columns < length - first, ORDER)
    keys = _keys_of(x, ORDER)

    KEY_BITS: tl.constexpr = DTYPE.primitive_bitwidth
    search = search_from(tl.full((), 2**KEY_BITS - 1, tl.uint32), KEY_BITS, dst.length)
    if DTYPE.is_floating():
        search = _first_round(smem, as_held(keys, VECTOR), sample, search, ORDER, CLUSTER)
    while (search.bits > 0) & (search.size != search.rank):
        clear_tables(smem, 1)
        count_into(smem, as_held(keys, VECTOR), (search,))
        search = narrowed(smem, (search,), CLUSTER)[0]

    PER_BITMASK: tl.constexpr = bits_per_bitmask(BLOCK, threads())
    wins = bitmasks_reaching(keys, lowest_in(search), largest(), VECTOR, PER_BITMASK)
    if search.size != search.rank:  # the range has only ties, of which the first win
        above = bitmasks_above(keys, search.high, largest(), VECTOR, PER_BITMASK)
        ties = wins ^ above
        wins = above | first_bits(ties, search.rank - sum_of_earlier(tl.sum(count_bits(ties)), CLUSTER))
        tl.debug_barrier()
    tallied, items = tally(wins), smem + TABLE_BYTES
    position = sum_of_earlier(tallied[1], CLUSTER)
    list_bits(wins, tallied, 0, items, tl.uint16, PER_BITMASK)
    if CLUSTER > 1:
        cluster_barrier(CLUSTER)
    winners = Winners(at(values_ptr, dst, position), at(indices_ptr, dst, position), row)
    copy_listed(items, None, tallied[1], Source(row_start, length, None, -first), src, winners, dst, ORDER, WIDTH)
