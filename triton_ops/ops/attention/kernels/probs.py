"""The probability of each entry of `indices`, averaged over the heads that share it."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.portable import pipelined_range
from triton_ops.device.rows import row_offset
from triton_ops.ops.attention.kernels.choices import KEY_TILE
from triton_ops.ops.attention.kernels.columns import load_tile, products
from triton_ops.ops.attention.kernels.gather import own_heads, own_list
from triton_ops.ops.attention.kernels.softmax import load_offsets, probs_from


@triton.jit
def slot_probs_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    queries: Rows,
    keys: Rows,
    key_sequences: Rows,
    logsumexps: Rows,
    scale: tl.tensor,
    q_len: tl.tensor,
    first_row: tl.tensor,
    list_tiles: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    CHOICES: tl.constexpr,
    KEY_WIDTHS: tl.constexpr,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    TF32_PRODUCTS: tl.constexpr,
) -> None:
    """query (rows, heads, d), key (batch, n, KV_HEADS, d), logsumexp (rows, heads), lists, counts -> parts (rows,
    KV_HEADS, tiles of heads, slots): each slot's probability, added up over a program's heads.
    """
    TILES: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    local, sequence, first_head, member = own_heads(queries, q_len, first_row, KV_HEADS, GROUP, HEADS)
    lists_ptr, count = own_list(lists_ptr, counts_ptr, local, list_tiles, CHOICES)
    part = (local.to(tl.int64) * KV_HEADS + tl.program_id(1)) * TILES + member // HEADS
    member += tl.arange(0, HEADS)
    row, is_head = first_head + member, member < GROUP
    query = load_tile(query_ptr, queries, row, is_head, KEY_WIDTHS, TRANSPOSED=True)
    offsets = load_offsets(logsumexp_ptr, logsumexps, row, is_head)
    key_ptr += row_offset(key_sequences, sequence)
    for done in pipelined_range(0, count, SLOTS, flatten=False):
        slot = done + tl.arange(0, SLOTS)
        index = tl.load(lists_ptr + slot)
        key = load_tile(key_ptr, keys, index, index >= 0, KEY_WIDTHS, TRANSPOSED=False)
        probs = probs_from(products(key, query, TF32_PRODUCTS), scale, offsets[None, :])
        probs = tl.where((index[:, None] >= 0) & is_head[None, :], probs, 0.0)
        tl.store(parts_ptr + part * list_tiles * KEY_TILE + slot, tl.sum(probs, 1))


@triton.jit
def entry_probs_kernel(
    parts_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    k: tl.tensor,
    parts: tl.tensor,
    heads: tl.tensor,
    list_tiles: tl.tensor,
    BLOCK: tl.constexpr,
    ENTRIES: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """parts (choices, parts, slots), entries (choices, slots), counts -> probs (choices, k), as a mean of `heads`."""
    choice, capacity, lane = tl.program_id(0).to(tl.int64), list_tiles * KEY_TILE, tl.arange(0, ENTRIES)
    count, probs_ptr = tl.load(counts_ptr + choice), probs_ptr + choice * k
    done = 0
    while done < k:
        tl.store(probs_ptr + done + lane, tl.where(count < 0, float("nan"), 0.0), done + lane < k)
        done += ENTRIES
    tl.debug_barrier()
    done = 0
    while done * BLOCK < count:
        rank, total, part = done + lane, tl.zeros((ENTRIES, SPAN), tl.float32), 0
        is_listed = rank < count // BLOCK
        while part < parts:
            for first in range(0, BLOCK, SPAN):
                offset = first + tl.arange(0, SPAN)[None, :]
                pointers = parts_ptr + (choice * parts + part) * capacity + rank[:, None] * BLOCK + offset
                total += tl.load(pointers, is_listed[:, None] & (offset < BLOCK), other=0.0)
            part += 1
        entry = tl.load(entries_ptr + choice * capacity + rank, is_listed)
        tl.store(probs_ptr + entry, tl.sum(total, 1) / heads, is_listed)
        done += ENTRIES
