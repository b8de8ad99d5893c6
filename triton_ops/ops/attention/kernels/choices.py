"""Turns a row of indices into the set of keys that are both chosen and visible: as a list, or as a bitmask.

A *choice* is one row of `indices`. A query has `CHOICES` of them: one, or one for each kv head. Both kernels give a
*count* for each, which is 0 if it has no such key, and -1 if an index is past the end. The attention kernels then know
nothing of blocks, windows, masks, padding or repeats.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.bitmasks import count_bits, low_bits
from triton_ops.device.rows import at, row_offset, start_of, widened
from triton_ops.device.smem import program_smem, smem_load, smem_or, smem_store, static_smem
from triton_ops.device.windows import load_window

KEY_TILE = tl.constexpr(128)  # lists and bitmasks are padded to a multiple of so many keys


@triton.jit
def _load_blocks(
    indices_ptr: tl.tensor, chosen: Rows, entry: tl.tensor, blocks: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns some entries of a choice as int32s, with -1 for padding, and whether any is past the last block."""
    index = tl.load(at(indices_ptr, chosen, entry), entry < chosen.length, other=0).to(tl.int64)
    index = tl.where(entry < chosen.length, index, -1)
    return tl.where((index >= 0) & (index < blocks), index, -1).to(tl.int32), tl.max((index >= blocks).to(tl.int32))


@triton.jit
def is_shown(key_mask_ptr: tl.tensor, masks: Rows, batch: tl.tensor, key: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if key_mask_ptr is not None:
        mask &= tl.load(at(key_mask_ptr + row_offset(masks, batch), masks, key), mask, other=0) != 0
    return mask


@triton.jit
def list_keys_kernel(
    indices_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    key_mask_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    smem_fallback_ptr: tl.tensor,
    chosen: Rows,
    starts: Rows,
    lengths: Rows,
    masks: Rows,
    q_len: tl.tensor,
    n: tl.tensor,
    first_row: tl.tensor,
    list_tiles: tl.tensor,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    ENTRIES: tl.constexpr,
    SPAN: tl.constexpr,
    BITMASKS: tl.constexpr,
) -> None:
    """indices (rows, CHOICES, k) -> lists (rows, CHOICES, list_tiles * KEY_TILE), counts (rows, CHOICES).

    A list has a *slot* for each key of each distinct block that reaches into the window, in ascending order. A slot
    holds its key, or -1 if that is hidden. The program marks the blocks in shared memory, 32 * `BITMASKS` at a time.
    A block's rank is then the number of marks before its own, so its repeats write the same slots. `entries` may ask
    for the first position in `indices` of each listed block, and is like `lists`.
    """
    row = widened(first_row, chosen.total) + tl.program_id(0) // CHOICES
    indices_ptr, batch = start_of(indices_ptr, chosen, row * CHOICES + tl.program_id(0) % CHOICES), row // q_len
    own = tl.program_id(0).to(tl.int64) * list_tiles * KEY_TILE
    first, length = load_window(starts_ptr, starts, lengths_ptr, lengths, row, n)
    first, end = first.to(tl.int32), (first + length).to(tl.int32)
    low, high = first // BLOCK, tl.where(length > 0, tl.cdiv(end, BLOCK), first // BLOCK)
    marks, lane = program_smem(smem_fallback_ptr, 8 * BITMASKS), tl.arange(0, BITMASKS)
    ranks = marks + 4 * BITMASKS
    if entries_ptr is not None:
        done = 0
        while done < list_tiles * KEY_TILE:
            tl.store(entries_ptr + own + done + tl.arange(0, KEY_TILE), chosen.length)
            done += KEY_TILE
    listed, is_mistake, base = 0, 0, low
    while (base == low) | (base < high):  # an empty window's indices are still checked
        limit = tl.minimum(high, base + 32 * BITMASKS)
        smem_store(marks, lane, tl.zeros((BITMASKS,), tl.uint32))
        tl.debug_barrier()
        done = 0
        while done < chosen.length:
            block, is_past = _load_blocks(indices_ptr, chosen, done + tl.arange(0, ENTRIES), tl.cdiv(n, BLOCK))
            is_taken = (block >= base) & (block < limit)
            if BLOCK == 1:
                is_taken = is_shown(key_mask_ptr, masks, batch, block, is_taken)
            smem_or(marks, (block - base) >> 5, (1 << ((block - base) & 31)).to(tl.uint32), is_taken)
            done, is_mistake = done + ENTRIES, is_mistake | is_past
        tl.debug_barrier()
        counts = count_bits(smem_load(marks, lane, tl.uint32))
        smem_store(ranks, lane, (listed + tl.cumsum(counts) - counts).to(tl.uint32))
        listed += tl.sum(counts)
        tl.debug_barrier()
        done = 0
        while done < chosen.length:
            entry = done + tl.arange(0, ENTRIES)
            block, _ = _load_blocks(indices_ptr, chosen, entry, tl.cdiv(n, BLOCK))
            is_near, bit = (block >= base) & (block < limit), (block - base) & 31
            bitmask = smem_load(marks, (block - base) >> 5, tl.uint32, is_near)
            before = smem_load(ranks, (block - base) >> 5, tl.uint32, is_near).to(tl.int32)
            rank, is_marked = before + count_bits(bitmask & low_bits(bit)), (bitmask >> bit.to(tl.uint32)) & 1 != 0
            if entries_ptr is not None:
                tl.atomic_min(entries_ptr + own + rank, entry, is_marked, sem="relaxed", scope="cta")
            if BLOCK == 1:
                tl.store(lists_ptr + own + rank, block, is_marked)
            else:
                for part in range(0, BLOCK, SPAN):
                    offset = part + tl.arange(0, SPAN)[None, :]
                    key, is_slot = block[:, None] * BLOCK + offset, is_marked[:, None] & (offset < BLOCK)
                    is_seen = is_shown(key_mask_ptr, masks, batch, key, is_slot & (key >= first) & (key < end))
                    tl.store(lists_ptr + own + rank[:, None] * BLOCK + offset, tl.where(is_seen, key, -1), is_slot)
            done += ENTRIES
        tl.debug_barrier()
        base += 32 * BITMASKS
    slot = listed * BLOCK + tl.arange(0, KEY_TILE)
    tl.store(lists_ptr + own + slot, -1, slot < tl.cdiv(listed * BLOCK, KEY_TILE) * KEY_TILE)
    tl.store(counts_ptr + tl.program_id(0), tl.where(is_mistake != 0, -1, listed * BLOCK))


@triton.jit
def _bits_of_keys(
    key_mask_ptr: tl.tensor,
    masks: Rows,
    batch: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    position: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the bitmasks at each `position` that mark a block's shown keys from `low` up to `high`."""
    if BLOCK == 1:
        return is_shown(key_mask_ptr, masks, batch, low, low < high).to(tl.uint32) << (low & 31).to(tl.uint32)
    else:
        bits = low_bits(high - 32 * position) & (low_bits(low - 32 * position) ^ 0xFFFFFFFF)
        if key_mask_ptr is not None:
            bit = tl.arange(0, 32)[None, None, :]
            is_chosen = (bits[:, :, None] >> bit.to(tl.uint32)) & 1 != 0
            is_seen = is_shown(key_mask_ptr, masks, batch, 32 * position[:, :, None] + bit, is_chosen)
            bits = tl.sum(is_seen.to(tl.uint32) << bit.to(tl.uint32), 2)
        return bits


@triton.jit
def mark_keys_kernel(
    indices_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    key_mask_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    chosen: Rows,
    starts: Rows,
    lengths: Rows,
    masks: Rows,
    q_len: tl.tensor,
    n: tl.tensor,
    first_mask: tl.tensor,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    ENTRIES: tl.constexpr,
    SPAN: tl.constexpr,
    BITMASKS: tl.constexpr,
    IN_SMEM: tl.constexpr,
) -> None:
    """indices (rows, CHOICES, k) -> marks (masks, q_len, key tiles * 4), counts (masks, q_len), which are at most 1.

    Bit j of a row's bitmask i stands for key 32 * i + j. The program fills so many `BITMASKS` at a time, in shared
    memory or else in place, and marks a block in `SPAN` of them at once. See `tiles.py` for the masks.
    """
    REACH: tl.constexpr = (BLOCK + 31) // 32 + (BLOCK % 32 != 0 and 32 % BLOCK != 0)  # the bitmasks of one block
    mask = first_mask.to(tl.int64) + tl.program_id(0) // q_len
    batch, row = mask // CHOICES, widened(mask // CHOICES * q_len + tl.program_id(0) % q_len, chosen.total)
    indices_ptr = start_of(indices_ptr, chosen, row * CHOICES + widened(mask % CHOICES, chosen.total))
    bitmasks = tl.cdiv(n, KEY_TILE) * (KEY_TILE // 32)
    marks_ptr += tl.program_id(0).to(tl.int64) * bitmasks
    first, length = load_window(starts_ptr, starts, lengths_ptr, lengths, row, n)
    first, end = first.to(tl.int32), (first + length).to(tl.int32)
    base, has_keys, is_mistake, lane = 0, 0, 0, tl.arange(0, BITMASKS)
    while base < bitmasks:
        marks = static_smem(4 * BITMASKS) if IN_SMEM else marks_ptr + base
        smem_store(marks, lane, tl.zeros((BITMASKS,), tl.uint32), base + lane < bitmasks)
        tl.debug_barrier()
        done, lowest, highest = 0, tl.maximum(first, 32 * base), tl.minimum(end, 32 * (base + BITMASKS))
        while done < chosen.length:
            block, is_past = _load_blocks(indices_ptr, chosen, done + tl.arange(0, ENTRIES), tl.cdiv(n, BLOCK))
            low, high = tl.maximum(block * BLOCK, lowest)[:, None], tl.minimum((block + 1) * BLOCK, highest)[:, None]
            for part in range(0, REACH, SPAN):
                position = (low >> 5) + part + tl.arange(0, SPAN)[None, :]
                bits = _bits_of_keys(key_mask_ptr, masks, batch, low, high, position, BLOCK)
                smem_or(marks, position - base, bits, bits != 0)
                has_keys |= tl.max((bits != 0).to(tl.int32))
            done, is_mistake = done + ENTRIES, is_mistake | is_past
        if IN_SMEM:
            tl.debug_barrier()
            tl.store(marks_ptr + base + lane, smem_load(marks, lane, tl.uint32), base + lane < bitmasks)
            tl.debug_barrier()
        base += BITMASKS
    tl.store(counts_ptr + tl.program_id(0), tl.where(is_mistake != 0, -1, has_keys))
