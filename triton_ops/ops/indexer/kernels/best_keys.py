"""The key that gave a chosen block its score, which is where the block's gradient goes."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.entries import column_in, entry_of
from triton_ops.device.keys import largest
from triton_ops.device.portable import pipelined_range
from triton_ops.device.rows import load_rows, row_offset, widened
from triton_ops.device.windows import load_window
from triton_ops.ops.indexer.kernels.scores import is_shown, load_queries, load_weights, sum_heads, tile_products


@triton.jit
def best_keys_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    key_mask_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    best_ptr: tl.tensor,
    queries: Rows,
    keys: Rows,
    batches: Rows,
    weights: Rows,
    starts: Rows,
    lengths: Rows,
    masks: Rows,
    chosen: Rows,
    q_len: tl.tensor,
    first_row: tl.tensor,
    HEADS: tl.constexpr,
    RELU: tl.constexpr,
    BLOCK: tl.constexpr,
    SPACING: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    K_STEPS: tl.constexpr,
    IN_TF32: tl.constexpr,
) -> None:
    """The operands of `scores_kernel`, indices (rows, k) of blocks -> best (rows, k): each one's first best key, or -1.

    It scores those blocks again, with the same bits. Its tile holds one query `QUERIES` times.
    """
    POOL: tl.constexpr = min(SPACING, KEYS)
    row, k, lane = widened(first_row, queries.total) + tl.program_id(0), chosen.length, tl.arange(0, KEYS)
    batch, rows = row // q_len, (row, row)
    first, length = load_window(starts_ptr, starts, lengths_ptr, lengths, row, keys.total)
    factors = load_queries(query_ptr, queries, rows, 0, HEADS, QUERIES, WIDTH)
    scales = load_weights(weights_ptr, weights, rows, HEADS, QUERIES)
    offset, best = row_offset(batches, batch), tl.zeros((KEYS // POOL,), tl.uint64)
    for position in pipelined_range(0, k * SPACING, KEYS, flatten=False):
        slot, before = position // SPACING, position % SPACING
        block = load_rows(indices_ptr, chosen, row, slot + lane // POOL, True)
        index = block * BLOCK + before + lane % POOL
        is_key = (index >= first) & (index < first + length) & (before + lane % POOL < BLOCK)
        products = tile_products(
            key_ptr, keys, (offset, index, position, is_key), factors, query_ptr, queries, rows, HEADS, K_STEPS, IN_TF32
        )
        entries = entry_of(sum_heads(products, scales, HEADS, RELU), index[:, None], largest())
        entries = tl.where(is_shown(key_mask_ptr, masks, batch, index, is_key), tl.max(entries, 1), 0)
        best = tl.maximum(tl.where(before == 0, 0, best), tl.max(tl.reshape(entries, (KEYS // POOL, POOL)), 1))
        slots = slot + tl.arange(0, KEYS // POOL)
        tl.store(best_ptr + tl.program_id(0).to(tl.int64) * k + slots, column_in(best), slots < k)  # 0 gives -1
