"""From each query's list of keys to each key's queries.

A *target* is the number of a key, or of a block, counted over all sequences from the chunk's first batch. Sorting the
targets of all lists leaves a run for each, which `device/runs.py` cuts into pieces. What is sorted are *entries*: each
list has a power of two of them, or one for each slot.
"""

import triton
import triton.language as tl

from triton_ops.device.runs import later_piece, run_of
from triton_ops.ops.attention.kernels.choices import KEY_TILE
from triton_ops.ops.attention.kernels.gather import own_list

SHARED_STEP = tl.constexpr(64)  # a pair's shared slots are a multiple of this


@triton.jit
def pair_lists_kernel(
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    paired_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    q_len: tl.tensor,
    first_query: tl.tensor,
    chunk_rows: tl.tensor,
    list_tiles: tl.tensor,
    first_step: tl.tensor,
    CHOICES: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Ascending lists with no gaps, counts -> paired (like lists), shared (like counts).

    Queries 2i and 2i + 1 of a chunk are a *pair*. The keys that both have move to the front of their lists, and so to
    the same slots. A bisection finds them, whose `first_step` is the highest set bit of a list's length.
    """
    own, local, capacity = tl.program_id(0), tl.program_id(0) // CHOICES, list_tiles * KEY_TILE
    partner = own + ((local ^ 1) - local) * CHOICES
    has_partner = ((local ^ 1) < chunk_rows) & ((first_query + local) // q_len == (first_query + (local ^ 1)) // q_len)
    count, others = tl.load(counts_ptr + own), tl.load(counts_ptr + partner, has_partner, other=0)
    others_ptr, first = lists_ptr + partner.to(tl.int64) * capacity, own.to(tl.int64) * capacity
    done, shared = 0, 0
    while done < count:
        slot, position, step = done + tl.arange(0, SLOTS), tl.zeros((SLOTS,), tl.int32), first_step
        key = tl.load(lists_ptr + first + slot, slot < count, other=-1)
        found = tl.full((SLOTS,), -2, tl.int32)
        while step > 0:
            other = tl.load(others_ptr + position + step - 1, position + step <= others, other=2**30)
            position += tl.where(other <= key, step, 0)
            found, step = tl.where(other <= key, other, found), step // 2
        is_shared = (found == key).to(tl.int32)
        before = shared + tl.cumsum(is_shared) - is_shared
        moved = tl.where(found == key, before, tl.where(slot < count, count - 1 - (slot - before), slot))
        tl.store(paired_ptr + first + moved, key, slot < capacity)
        done, shared = done + SLOTS, shared + tl.sum(is_shared)
    tl.store(shared_ptr + own, shared // SHARED_STEP * SHARED_STEP)


@triton.jit
def targets_kernel(
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    q_len: tl.tensor,
    n: tl.tensor,
    first_query: tl.tensor,
    list_tiles: tl.tensor,
    per_list: tl.tensor,
    KV_HEADS: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    ENTRIES: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """lists, counts -> targets, bounds (KV_HEADS, chunk_rows, per_list).

    The chunk starts at `first_query` in its batch. An entry with no visible key has the target -1, and so have the
    `shared` slots of a pair's second query. The bounds of the visible keys in a block are these bits:

        | their number, 16 bits | the first one's position, 16 bits |
    """
    local, kv_head = tl.program_id(0), tl.program_id(1)
    lists_ptr, count = own_list(lists_ptr, counts_ptr, local, list_tiles, CHOICES)
    skipped = 0 if shared_ptr is None else tl.load(shared_ptr + local * CHOICES + kv_head % CHOICES) * (local % 2)
    first_block = ((first_query.to(tl.int64) + local) // q_len * KV_HEADS + kv_head) * tl.cdiv(n, BLOCK)
    first_entry, done = (kv_head.to(tl.int64) * tl.num_programs(0) + local) * per_list, 0
    while done < per_list:
        rank, key = done + tl.arange(0, ENTRIES), tl.full((ENTRIES, SPAN), -1, tl.int32)
        is_listed = (rank >= skipped) & (rank < tl.maximum(count, 0) // BLOCK)
        for first in range(0, BLOCK, SPAN):
            offset = first + tl.arange(0, SPAN)[None, :]
            pointers = lists_ptr + rank[:, None] * BLOCK + offset
            key = tl.maximum(key, tl.load(pointers, is_listed[:, None] & (offset < BLOCK), other=-1))
        last = tl.max(key, 1)
        tl.store(targets_ptr + first_entry + rank, tl.where(last < 0, -1, first_block + last // BLOCK), rank < per_list)
        if bounds_ptr is not None:
            lowest = tl.min(tl.where(key < 0, 2**30, key), 1)
            tl.store(bounds_ptr + first_entry + rank, (last + 1 - lowest) << 16 | lowest % BLOCK, last >= 0)
        done += ENTRIES


@triton.jit
def own_piece(
    keys_ptr: tl.tensor, starts_ptr: tl.tensor, slots: tl.tensor, targets: tl.tensor, PIECE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the target of the program's piece, its start and its length among the sorted entries, and its window.

    There is a program for each target's first piece, whose window is negative, and then one for each window.
    """
    window, target = tl.program_id(0) - targets, tl.program_id(0).to(tl.int64)
    first, count = run_of(starts_ptr, target, targets)
    if window >= 0:
        target, first, _, count = later_piece(keys_ptr, starts_ptr, window, slots, targets, PIECE)
    return target, first, tl.minimum(count, PIECE), window


@triton.jit
def keys_of_block(
    target: tl.tensor, offset: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the block's sequence, its key at each `offset`, and which of those exist."""
    key = target % tl.cdiv(n, BLOCK) * BLOCK + offset
    return target // tl.cdiv(n, BLOCK), key, (offset < BLOCK) & (key < n)
