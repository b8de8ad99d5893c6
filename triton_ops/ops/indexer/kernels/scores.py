"""The indexer's scores: a GEMM of keys by (head, query) columns, whose epilogue adds up the heads in registers.

A score has the same bits in any tile. Its products come from one instruction whose result does not depend on the rest
of the tile, and the order in which the heads are added depends only on their number:

    columns   | step 0                          | step 1 | ... | step 7 |      a chain of FMAs runs over the steps
    a step    | head 0    | head 1    | ...     |                              a binary tree runs over a step's heads
    a head    | query 0 | query 1 | ...                                        with 8 queries, a thread has all heads

With `block` above 1, the keys are spaced out so that a block takes `SPACING` positions: a power of two, or whole tiles.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.keys import best_float, float_of_key, largest, to_key
from triton_ops.device.layout import halves, log2, store_as_held
from triton_ops.device.matmul import is_tma_descriptor
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.portable import dot_accumulate, fma, maximum, pipelined_range
from triton_ops.device.rows import at, load_rows, row_offset, widened
from triton_ops.device.windows import load_window

HEAD_STEPS = tl.constexpr(8)


@triton.jit
def load_queries(
    query_ptr: tl.tensor,
    queries: Rows,
    rows: tl.tuple,
    step: tl.tensor,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads a tile of shape (WIDTH, heads * QUERIES). `rows` has its first query, and the last that exists.

    Were it transposed where it is used, Triton 3.9 would copy it to shared memory again in each round of a loop.
    """
    column = tl.arange(0, triton.next_power_of_2(HEADS) * QUERIES)[:, None]
    row, head = tl.minimum(rows[0] + column % QUERIES, rows[1]), column // QUERIES
    columns = tl.arange(0, WIDTH)[None, :] + step * WIDTH
    return load_rows(query_ptr, queries, row * HEADS + head, columns, head < HEADS).T


@triton.jit
def weights_of(weights_ptr: tl.tensor, weights: Rows, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    if weights_ptr is None:
        return tl.full(head.shape, 1, tl.float32)
    else:
        return convert(load_rows(weights_ptr, weights, row, head, True), tl.float32)


@triton.jit
def load_weights(
    weights_ptr: tl.tensor, weights: Rows, rows: tl.tuple, HEADS: tl.constexpr, QUERIES: tl.constexpr
) -> tl.tuple:
    """Returns the weights of each step's columns."""
    STEPS: tl.constexpr = min(triton.next_power_of_2(HEADS), HEAD_STEPS)
    IN_STEP: tl.constexpr = triton.next_power_of_2(HEADS) // STEPS
    column = tl.arange(0, IN_STEP * QUERIES)[None, :]
    row = tl.minimum(rows[0] + column % QUERIES, rows[1])
    loaded: tl.tuple = ()
    for step in tl.static_range(STEPS):
        loaded += (weights_of(weights_ptr, weights, row, column // QUERIES + step * IN_STEP),)
    return loaded


@triton.jit
def _load_keys(key: tl.tensor, keys: Rows, key_tile: tl.tuple, step: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`key_tile` has the offset of the batch's keys, the indices, the first of them, and which to read.

    TMA reads neighbouring keys whatever the mask, and counts the offset in keys.
    """
    offset, index, first, mask = key_tile
    if is_tma_descriptor(key):
        return key.load([offset.to(tl.int32) + first, step * WIDTH])
    else:
        return load_rows(key + offset, keys, index[:, None], tl.arange(0, WIDTH)[None, :] + step * WIDTH, mask[:, None])


@triton.jit
def tile_products(
    key: tl.tensor,
    keys: Rows,
    key_tile: tl.tuple,
    first_step: tl.tensor,
    query_ptr: tl.tensor,
    queries: Rows,
    rows: tl.tuple,
    HEADS: tl.constexpr,
    K_STEPS: tl.constexpr,
    IN_TF32: tl.constexpr,
) -> tl.tensor:
    """Multiplies keys by queries, of which the `first_step` is at hand. Only wide ones have further steps."""
    WIDTH: tl.constexpr = first_step.shape[0]
    total = tl.zeros((key_tile[1].numel, first_step.shape[1]), tl.float32)
    if K_STEPS == 1:
        return dot_accumulate(total, _load_keys(key, keys, key_tile, 0, WIDTH), first_step, IN_TF32)
    else:
        for step in range(K_STEPS):
            factors = load_queries(
                query_ptr, queries, rows, step, HEADS, first_step.shape[1] // triton.next_power_of_2(HEADS), WIDTH
            )
            total = dot_accumulate(total, _load_keys(key, keys, key_tile, step, WIDTH), factors, IN_TF32)
        return total


@triton.jit
def sum_heads(products: tl.tensor, weights: tl.tuple, HEADS: tl.constexpr, RELU: tl.constexpr) -> tl.tensor:
    """(keys, heads * queries) -> (keys, queries). `tl.sum` would add in an order that depends on the layout."""
    IN_STEP: tl.constexpr = triton.next_power_of_2(HEADS) // len(weights)
    pieces = (products,)
    for _ in tl.static_range(log2(len(weights))):
        halved: tl.tuple = ()
        for each in tl.static_range(len(pieces)):
            halved += halves(pieces[each])
        pieces = halved
    total = tl.zeros_like(pieces[0])
    for step in tl.static_range((HEADS + IN_STEP - 1) // IN_STEP):
        x = maximum(pieces[step], 0.0, NAN=True) if RELU else pieces[step]
        if (step + 1) * IN_STEP > HEADS:  # a head that is padding would make NaN of an infinite key
            x = tl.where(tl.arange(0, x.shape[1])[None, :] < HEADS % IN_STEP * (x.shape[1] // IN_STEP), x, 0.0)
        total = fma(x, weights[step], total)
    for _ in tl.static_range(log2(IN_STEP)):
        total = tl.sum(tl.reshape(total, (total.shape[0], 2, total.shape[1] // 2)), 1)
    return total + 0.0  # which turns -0.0 into 0.0, as `as_ordered` does


@triton.jit
def as_ordered(scores: tl.tensor, is_visible: tl.tensor) -> tl.tensor:
    """Returns uint32s in the scores' order, with 0 for a hidden key, which so ranks below a score of -inf."""
    return tl.where(is_visible, to_key(scores, largest()) + 1, 0)


@triton.jit
def from_ordered(ordered: tl.tensor) -> tl.tensor:
    return float_of_key(ordered - 1, tl.float32) + 0.0  # the sum gives a NaN the bits that arithmetic does


@triton.jit
def is_shown(key_mask_ptr: tl.tensor, masks: Rows, batch: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if key_mask_ptr is not None:
        mask &= tl.load(at(key_mask_ptr + row_offset(masks, batch), masks, index), mask, other=0) != 0
    return mask


@triton.jit
def _pooled(scores: tl.tensor, is_visible: tl.tensor, POOL: tl.constexpr, key_mask_ptr: tl.tensor) -> tl.tensor:
    """Returns the best visible score of each `POOL` keys. With no key mask, each block in a window has one."""
    SHAPE: tl.constexpr = (scores.shape[0] // POOL, POOL, scores.shape[1])
    if key_mask_ptr is None:
        return best_float(tl.reshape(tl.where(is_visible, scores, -float("inf")), SHAPE), 1, largest())
    else:
        return tl.max(tl.reshape(as_ordered(scores, is_visible), SHAPE), 1)


@triton.jit
def scores_kernel(
    query_ptr: tl.tensor,
    key: tl.tensor,
    weights_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    key_mask_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    block_starts_ptr: tl.tensor,
    block_lengths_ptr: tl.tensor,
    queries: Rows,
    keys: Rows,
    batches: Rows,
    weights: Rows,
    starts: Rows,
    lengths: Rows,
    masks: Rows,
    dst: Rows,
    q_len: tl.tensor,
    first_row: tl.tensor,
    last_tile: tl.tensor,
    least_share: tl.tensor,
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
    """query (batch, q_len, HEADS, d), key (batch, n, d), weights -> scores (rows, n / BLOCK), and their windows.

    The results have the rows of a chunk of queries, from `first_row` on. A program keeps a tile of queries, and streams
    its share of the keys that they see. What lies outside a row's window is left as it was, or is junk. With a key
    mask, the scores are stored `as_ordered`.
    """
    pdl_wait(launch_dependents=False)
    POOL: tl.constexpr = min(SPACING, KEYS)
    TOGETHER: tl.constexpr = KEYS // POOL  # the blocks that one program must take
    # Later queries go first, because under a causal mask they take longest.
    tile, tiles = widened(last_tile, queries.total) - tl.program_id(0), tl.cdiv(q_len, QUERIES)
    batch, n = tile // tiles, keys.total
    rows = (batch * q_len + tile % tiles * QUERIES, batch * q_len + q_len - 1)
    row = rows[0] + tl.arange(0, QUERIES)
    exists, own = row <= rows[1], row - first_row
    first, length = load_window(starts_ptr, starts, lengths_ptr, lengths, tl.minimum(row, rows[1]), n)
    first, end = first.to(tl.int32), (first + length).to(tl.int32)
    first_block, end_block = tl.where(end > first, first // BLOCK, 0), tl.where(end > first, tl.cdiv(end, BLOCK), 0)
    if tl.program_id(1) == 0:
        tl.store(block_lengths_ptr + own, end_block - first_block, exists)
        if starts_ptr is not None:
            tl.store(block_starts_ptr + own, first_block, exists)

    begin, stop = tl.min(tl.where(end > first, first_block, n)) // TOGETHER, tl.cdiv(tl.max(end_block), TOGETHER)
    share = tl.maximum(tl.cdiv(stop - begin, tl.num_programs(1)), least_share)
    begin += tl.program_id(1) * share
    stop = tl.minimum(stop, begin + share)
    if begin < stop:
        factors = load_queries(query_ptr, queries, rows, 0, HEADS, QUERIES, WIDTH)
        scales = load_weights(weights_ptr, weights, rows, HEADS, QUERIES)
        offset, lane = row_offset(batches, batch), tl.arange(0, KEYS)
        targets = scores_ptr + row_offset(dst, own)[None, :] + tl.arange(0, TOGETHER)[:, None]
        best = tl.zeros((TOGETHER, QUERIES), scores_ptr.dtype.element_ty)
        for position in pipelined_range(begin * (TOGETHER * SPACING), stop * (TOGETHER * SPACING), KEYS, flatten=False):
            block, before = position // SPACING, position % SPACING if SPACING > KEYS else 0
            index = position + lane if SPACING == BLOCK else (block + lane // POOL) * BLOCK + before + lane % POOL
            is_key = index < n if SPACING == BLOCK else (index < n) & (before + lane % POOL < BLOCK)
            products = tile_products(
                key, keys, (offset, index, position, is_key), factors, query_ptr, queries, rows, HEADS, K_STEPS, IN_TF32
            )
            scores = sum_heads(products, scales, HEADS, RELU)
            is_visible = is_shown(key_mask_ptr, masks, batch, index, is_key)
            if BLOCK > 1:
                from_first = tl.where(is_visible, index, -1)[:, None] - first[None, :]
                pooled = _pooled(scores, from_first.to(tl.uint32) < length.to(tl.uint32)[None, :], POOL, key_mask_ptr)
                best = tl.where(before == 0, pooled, maximum(best, pooled, NAN=True)) if SPACING > KEYS else pooled
                tl.store(targets + block, best, exists[None, :])
            else:
                stored = scores if key_mask_ptr is None else as_ordered(scores, is_visible[:, None])
                store_as_held(targets + block, stored, exists[None, :])
