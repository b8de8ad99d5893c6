"""A band that the members of a cluster list in their own shared memory, and the search for an entry in it.

    | the tables of `bucket_search.py` | the list's length, and two columns that were found | the list |

The lists hold *short* entries, whose column has only the bits that the row needs, because each bit costs a search time.
If the band has missed or does not fit, the same search reads the row itself, several times. That is as exact.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.bitmasks import count_bits
from triton_ops.device.bucket_search import (
    BITS,
    BUCKETS,
    TABLE_BYTES,
    WEIGHT_LIMBS,
    Search,
    clear_tables,
    count_into,
    holds_more_than,
    lowest_in,
    narrowed,
    search_from,
)
from triton_ops.device.cluster import cluster_barrier
from triton_ops.device.keys import as_key, bit_length, float_of_key, from_bits, to_key
from triton_ops.device.layout import log2, spread
from triton_ops.device.smem import smem_add, smem_load, smem_store
from triton_ops.device.target import is_hopper_or_later, threads
from triton_ops.ops.thresholds.kernels.listing import mark_band, vector_of
from triton_ops.ops.thresholds.kernels.mass import Scale, mass_of
from triton_ops.ops.thresholds.kernels.parts import Part, load_block, positions_of, within_part

HEADER_BYTES = tl.constexpr(16)
_NO_ENTRY = tl.constexpr(2**63)  # is in no search's range


class Listed(NamedTuple):
    tables: tl.tensor
    header: tl.tensor
    capacity: tl.tensor
    column_bits: tl.tensor


@triton.jit
def open_list(smem: tl.tensor, src: Rows, TABLES: tl.constexpr, SMEM_BYTES: tl.constexpr) -> Listed:
    """A barrier must come before the first `append`."""
    header, word = smem + TABLES * TABLE_BYTES, tl.arange(0, 4)
    smem_store(header, word, tl.where(word == 0, 0, -1).to(tl.uint32))
    capacity = tl.full((), (SMEM_BYTES - TABLES * TABLE_BYTES - HEADER_BYTES) // 8, tl.int32)
    return Listed(smem, header, capacity, bit_length(tl.cast(src.length, tl.uint32)).to(tl.uint64))


@triton.jit
def empty_list(listed: Listed, CLUSTER: tl.constexpr) -> None:
    """Prepares for another pass, once all members are done with the last."""
    cluster_barrier(CLUSTER)
    smem_store(listed.header, tl.zeros((), tl.int32), tl.zeros((), tl.uint32))
    tl.debug_barrier()


@triton.jit
def short_entry(listed: Listed, key: tl.tensor, column: tl.tensor) -> tl.tensor:
    return ((key.to(tl.uint64) + 1) << listed.column_bits) - 1 - column.to(tl.uint32)


@triton.jit
def full_entry(listed: Listed, short: tl.tensor) -> tl.tensor:
    key = short >> listed.column_bits
    return (key << 32) | ((short_entry(listed, key, tl.zeros_like(key)) - short) ^ 0xFFFFFFFF)


@triton.jit
def bounds_in_part(listed: Listed, part: Part, low: tl.tensor, high: tl.tensor, CLUSTER: tl.constexpr) -> tl.tuple:
    """Returns the bounds with which `mark_band` finds the short entries from `low` to `high`."""
    below = tl.maximum(full_entry(listed, low), 1) - 1
    return within_part(part, below, CLUSTER), within_part(part, full_entry(listed, high), CLUSTER)


@triton.jit
def listed_entry(listed: Listed, place: tl.tensor) -> tl.tensor:
    return smem_load(listed.header + HEADER_BYTES, place, tl.uint64)


@triton.jit
def best_short_entry(listed: Listed, DTYPE: tl.constexpr) -> tl.tensor:
    return short_entry(listed, tl.full((), 2**DTYPE.primitive_bitwidth - 1, tl.uint32), tl.zeros((), tl.int32))


@triton.jit
def search_between(low: tl.tensor, high: tl.tensor, rank: tl.tensor) -> Search:
    return search_from(high, bit_length(high - low), rank)


@triton.constexpr_function
def _appending(dtype: tl.dtype, period: int, has_end: bool) -> str:
    """Returns the PTX of `append`, for a bitmask, its first position, the origin, the header, the capacity and the end.

    A warp leaves the loop when its own bitmasks are empty, and waits for no copy. But a copy takes a whole word. So in
    a block that `has_end`, an element whose word reaches past the row is loaded by itself, into the same bytes.
    """
    size, vector, header = dtype.primitive_bitwidth // 8, vector_of(dtype), HEADER_BYTES.value
    to_word = f"and.b32 x, position, {-4 // size};" + " setp.ge.u32 stops, x, $6; @stops bra LAST;" * has_end
    return f"""{{
        .reg .b32 bits, bit, count, place, position, x; .reg .b64 address; .reg .pred stops;
        setp.eq.u32 stops, $1, 0; @stops bra END;
        popc.b32 count, $1; atom.shared.add.u32 place, [$4], count;
        add.u32 count, count, place; setp.gt.u32 stops, count, $5; @stops bra END;
        mov.b32 bits, $1; mad.lo.u32 place, place, 8, $4;
    NEXT:
        bfind.u32 bit, bits; shr.u32 x, bit, {log2(vector)}; add.u32 position, $2, bit;
        mad.lo.u32 position, x, {period - vector}, position; st.shared.u32 [place + {header}], position;
        {to_word}
        mad.wide.u32 address, x, {size}, $3; cp.async.ca.shared.global [place + {header + 4}], [address], 4;
    COPIED:
        shl.b32 bit, 1, bit; xor.b32 bits, bits, bit; add.u32 place, place, 8;
        setp.ne.u32 stops, bits, 0; @stops bra NEXT; bra END;
    LAST:
        sub.u32 count, position, x; mad.lo.u32 count, count, {size}, place; mad.wide.u32 address, position, {size}, $3;
        ld.global.u{8 * size} x, [address]; st.shared.u{8 * size} [count + {header + 4}], x; bra COPIED;
    END:
    }}"""


@triton.jit
def append(listed: Listed, part: Part, src: Rows, first: tl.tensor, bitmasks: tl.tensor, CLUSTER: tl.constexpr) -> None:
    """Lists the position and the bits of each marked item, as far as they fit. They are read again from the cache."""
    DTYPE: tl.constexpr = part.origin.dtype.element_ty
    VECTOR: tl.constexpr = vector_of(DTYPE)
    PERIOD: tl.constexpr = bitmasks.numel * VECTOR * CLUSTER
    bitmasks, starts = spread(bitmasks), positions_of(part, first, tl.arange(0, bitmasks.numel) * VECTOR, CLUSTER)
    if is_hopper_or_later() and not listed.header.dtype.is_ptr():
        operands = [bitmasks, starts, part.origin.to(tl.int64), listed.header, listed.capacity]
        operands += (part.end // (VECTOR // 4) * (VECTOR // 4),)  # that of the last whole word
        if VECTOR > 4 and src.align == 1 and first + 32 * bitmasks.numel >= part.last:
            tl.inline_asm_elementwise(_appending(DTYPE, PERIOD, True), "=r,r,r,l,r,r,r", operands, tl.int32, False, 1)
        else:
            tl.inline_asm_elementwise(_appending(DTYPE, PERIOD, False), "=r,r,r,l,r,r,r", operands, tl.int32, False, 1)
    else:
        counts, zero = count_bits(bitmasks), tl.zeros((), tl.int32)
        length, rounds = smem_load(listed.header, zero, tl.uint32).to(tl.int32), tl.max(counts)
        places = length + tl.cumsum(counts) - counts
        tl.debug_barrier()
        smem_store(listed.header, zero, (length + tl.sum(counts)).to(tl.uint32))
        while rounds > 0:
            bit, is_listed = (
                count_bits((bitmasks - 1) & (bitmasks ^ 0xFFFFFFFF)),
                (bitmasks != 0) & (places < listed.capacity),
            )
            positions = starts + bit // VECTOR * PERIOD + bit % VECTOR
            bits = as_key(tl.load(part.origin + positions, is_listed)).to(tl.uint64)
            smem_store(listed.header + HEADER_BYTES, places, (bits << 32) | positions.to(tl.uint32), is_listed)
            bitmasks, places, rounds = bitmasks & (bitmasks - 1), places + 1, rounds - 1
        tl.debug_barrier()


@triton.jit
def close_list(listed: Listed, part: Part, ORDER: tl.constexpr) -> tl.tensor:
    """Turns what was appended into short entries. Returns how many were marked, which may be more than fit."""
    DTYPE: tl.constexpr = part.origin.dtype.element_ty
    COPIES_WORDS: tl.constexpr = is_hopper_or_later() and not listed.header.dtype.is_ptr()
    if COPIES_WORDS:
        tl.inline_asm_elementwise("cp.async.wait_all;", "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()
    length, done = smem_load(listed.header, tl.zeros((), tl.int32), tl.uint32).to(tl.int32), 0
    while done < tl.minimum(length, listed.capacity):
        places = done + tl.arange(0, 2 * threads())
        exists = places < tl.minimum(length, listed.capacity)
        both = smem_load(listed.header + HEADER_BYTES, places, tl.uint64, exists)
        shift = both.to(tl.uint32) * DTYPE.primitive_bitwidth % 32 if COPIES_WORDS else 0
        keys = to_key(from_bits((both >> 32).to(tl.uint32) >> shift, DTYPE), ORDER)
        smem_store(
            listed.header + HEADER_BYTES, places, short_entry(listed, keys, both.to(tl.int32) - part.skew), exists
        )
        done += places.numel
    return length


@triton.jit
def _start(part: Part, IN_LIST: tl.constexpr) -> tl.tensor:
    return tl.zeros_like(part.first) if IN_LIST else part.first // 32 * 32


@triton.jit
def _entries(
    listed: Listed,
    part: Part,
    done: tl.tensor,
    end: tl.tensor,
    IN_LIST: tl.constexpr,
    ORDER: tl.constexpr,
    CLUSTER: tl.constexpr,
) -> tl.tensor:
    if IN_LIST:
        places = done + tl.arange(0, 2 * threads())
        exists = places < end
        entries = smem_load(listed.header + HEADER_BYTES, places, tl.uint64, exists)
    else:
        positions = spread(positions_of(part, done, tl.arange(0, 8 * threads()), CLUSTER))
        exists = (positions >= part.skew) & (positions < part.end)
        entries = short_entry(listed, to_key(tl.load(part.origin + positions, exists), ORDER), positions - part.skew)
    return tl.where(exists, entries, tl.full((), _NO_ENTRY, tl.uint64))


@triton.jit
def _masses(listed: Listed, entries: tl.tensor, scale: Scale, DTYPE: tl.constexpr) -> tl.tensor:
    return mass_of(float_of_key((entries >> listed.column_bits).to(tl.uint32), DTYPE), scale)


@triton.jit
def mass_of_list(listed: Listed, length: tl.tensor, scale: Scale, DTYPE: tl.constexpr) -> tl.tensor:
    tl.debug_barrier()
    totals, done = tl.zeros((threads(),), tl.int64), 0
    while done < tl.minimum(length, listed.capacity):
        places = done + tl.arange(0, threads())
        exists = places < tl.minimum(length, listed.capacity)
        entries = smem_load(listed.header + HEADER_BYTES, places, tl.uint64, exists)
        totals, done = totals + tl.where(exists, _masses(listed, entries, scale, DTYPE), 0), done + threads()
    return tl.sum(totals)


@triton.jit
def _count(
    listed: Listed,
    part: Part,
    end: tl.tensor,
    searches: tl.tuple,
    scale: Scale,
    IN_LIST: tl.constexpr,
    ORDER: tl.constexpr,
    CLUSTER: tl.constexpr,
) -> None:
    done = _start(part, IN_LIST)
    while done < end:
        entries = _entries(listed, part, done, end, IN_LIST, ORDER, CLUSTER)
        masses = None if scale is None else _masses(listed, entries, scale, part.origin.dtype.element_ty)
        count_into(listed.tables, entries, searches, masses)
        done += entries.numel


@triton.jit
def _note_columns(
    listed: Listed,
    part: Part,
    end: tl.tensor,
    searches: tl.tuple,
    IN_LIST: tl.constexpr,
    ORDER: tl.constexpr,
    CLUSTER: tl.constexpr,
) -> None:
    done, column_mask = _start(part, IN_LIST), (1 << listed.column_bits.to(tl.uint32)) - 1
    while done < end:
        entries = _entries(listed, part, done, end, IN_LIST, ORDER, CLUSTER)
        columns = (entries.to(tl.uint32) ^ 0xFFFFFFFF) & column_mask
        for at in tl.static_range(len(searches)):
            is_found = (entries >= lowest_in(searches[at])) & (entries <= searches[at].high)
            smem_store(listed.header, tl.full(entries.shape, 1 + at, tl.int32), columns, is_found)
        done += entries.numel


@triton.jit
def find_columns(
    listed: Listed,
    part: Part,
    length: tl.tensor,
    searches: tl.tuple,
    scale: Scale,
    ORDER: tl.constexpr,
    CLUSTER: tl.constexpr,
) -> tl.tuple:
    """Ends the searches in the lists, or in the row if their `length` is -1 or None. Given a `scale`, by mass.

    Returns each one's column to the member that has it, and -1 to the others.
    """
    LIMBS: tl.constexpr = 0 if scale is None else WEIGHT_LIMBS
    in_row = part.last if length is None else tl.where(length < 0, part.last, 0)
    while holds_more_than(1, searches):
        clear_tables(listed.tables, len(searches) + LIMBS)
        if length is not None:
            _count(listed, part, length, searches, scale, True, ORDER, CLUSTER)
        _count(listed, part, in_row, searches, scale, False, ORDER, CLUSTER)
        searches = narrowed(listed.tables, searches, CLUSTER, LIMBS)
    if length is not None:
        _note_columns(listed, part, length, searches, True, ORDER, CLUSTER)
    _note_columns(listed, part, in_row, searches, False, ORDER, CLUSTER)
    tl.debug_barrier()
    columns: tl.tuple = ()
    for at in tl.static_range(len(searches)):
        columns += (smem_load(listed.header, tl.full((), 1 + at, tl.int32), tl.uint32).to(tl.int32),)
    return columns


@triton.jit
def find_among_ties(
    listed: Listed,
    part: Part,
    src: Rows,
    low: tl.tensor,
    high: tl.tensor,
    rank: tl.tensor,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
    CLUSTER: tl.constexpr,
) -> tl.tensor:
    """Is `find_columns` for a band of one key. A quick pass counts it in each block, and only one block is searched."""
    bounds, done = bounds_in_part(listed, part, low, high, CLUSTER), 0
    clear_tables(listed.tables, 1)
    while done < part.last:
        x = load_block(part, src, done, ORDER, BLOCK, CLUSTER)
        counts = tl.ravel(count_bits(mark_band(x, done - part.first, part.last - part.first, bounds, ORDER)[1]))
        smem_add(listed.tables, tl.zeros_like(counts) + done // BLOCK, counts.to(tl.uint32), counts > 0)
        done += BLOCK
    found = narrowed(listed.tables, (search_from(tl.full((), BUCKETS - 1, tl.uint32), BITS, rank),), CLUSTER)[0]
    start = (BUCKETS - 1 - found.high.to(tl.int32)) * BLOCK
    block = Part(part.origin, part.skew, part.end, start, tl.minimum(start + BLOCK, part.last))
    return find_columns(listed, block, None, (search_between(low, high, found.rank),), None, ORDER, CLUSTER)[0]
