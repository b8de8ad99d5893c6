"""Attention block by block. A program keeps one block of keys, and streams the heads of the queries that chose it.

Gathering reads a block once for each such query, and so is bound by the L2 cache. Here each query only leaves a
*partial* result for each of its blocks, which is much smaller than a large block, and a last kernel merges those. See
`targets.py` for how a block finds its queries. Each list has 2 ** `shift` entries.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert, float32_from_bits
from triton_ops.device.layout import in_held_order, store_in_held_order
from triton_ops.device.portable import (
    dot_accumulate,
    flushing_exp2,
    flushing_reciprocal,
    pipelined_range,
    where_compared,
)
from triton_ops.device.rows import load_rows, row_offset, widened
from triton_ops.ops.attention.kernels.choices import is_shown
from triton_ops.ops.attention.kernels.columns import store_rows
from triton_ops.ops.attention.kernels.key_gradients import add_piece
from triton_ops.ops.attention.kernels.softmax import advance_peak, finish_softmax, load_offsets, logit_scale, probs_from
from triton_ops.ops.attention.kernels.targets import keys_of_block, own_piece


@triton.jit
def _is_within(offset: tl.tensor, bounds: tl.tensor) -> tl.tensor:
    return (offset - (bounds & 0xFFFF)).to(tl.uint32) < (bounds >> 16).to(tl.uint32)


@triton.jit
def _is_used(order_ptr: tl.tensor, bounds_ptr: tl.tensor, count: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Which of the block's keys lie within the bounds of any entry of the piece."""
    done, is_used = 0, tl.zeros((KEYS,), tl.int32)
    while done < count:
        entry = tl.load(order_ptr + tl.minimum(done + tl.arange(0, 128), count - 1))
        is_within = _is_within(tl.arange(0, KEYS)[None, :], tl.load(bounds_ptr + entry)[:, None])
        done, is_used = done + 128, is_used | tl.max(is_within.to(tl.int32), 0)
    return is_used != 0


@triton.jit
def _load_block(
    table_ptr: tl.tensor,
    table: Rows,
    sequences: Rows,
    sequence: tl.tensor,
    key: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A key that no query sees becomes zeros, because a matmul would spread its NaN."""
    return load_rows(
        table_ptr + row_offset(sequences, sequence), table, key[:, None], tl.arange(0, WIDTH)[None, :], mask[:, None]
    )


@triton.jit
def _own_heads(
    order_ptr: tl.tensor,
    lane: tl.tensor,
    count: tl.tensor,
    first_head: tl.tensor,
    first_list: tl.tensor,
    shift: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the entry of each of a piece's heads, its row in the queries, and its row in the partials.

    Past the last entry, that one repeats.
    """
    entry = tl.load(order_ptr + tl.minimum(lane // GROUP, count - 1))
    row = first_head + widened((entry >> shift) - first_list, first_head) * (KV_HEADS * GROUP) + lane % GROUP
    return entry, row, entry * GROUP + lane % GROUP


@triton.jit
def block_forward_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    key_mask_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    order_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    partial_logs_ptr: tl.tensor,
    queries: Rows,
    keys: Rows,
    key_sequences: Rows,
    values: Rows,
    value_sequences: Rows,
    masks: Rows,
    scale: tl.tensor,
    slots: tl.tensor,
    targets: tl.tensor,
    n: tl.tensor,
    first_batch: tl.tensor,
    first_row: tl.tensor,
    chunk_rows: tl.tensor,
    shift: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TF32_PRODUCTS: tl.constexpr,
) -> None:
    """query (rows, heads, d), key, value (batch, n, KV_HEADS, d), the sorted entries and their bounds -> partials
    (entries, GROUP, VALUE_WIDTH), partial_logs (entries, GROUP): attention over the block, and its logsumexp to base 2.
    """
    target, first, count, _ = own_piece(keys_ptr, starts_ptr, slots, targets, PIECE)
    if count > 0:
        sequence, index, is_key = keys_of_block(target, tl.arange(0, KEYS), n, BLOCK)
        sequence, kv_head = sequence + first_batch.to(tl.int64) * KV_HEADS, (sequence % KV_HEADS).to(tl.int32)
        is_key &= _is_used(order_ptr + first, bounds_ptr, count, KEYS)
        is_key = is_shown(key_mask_ptr, masks, sequence // KV_HEADS, index, is_key)
        key = _load_block(key_ptr, keys, key_sequences, sequence, index, is_key, KEY_WIDTH).T
        value = _load_block(value_ptr, values, value_sequences, sequence, index, is_key, VALUE_WIDTH)
        offset = tl.arange(0, KEYS) if key_mask_ptr is None else tl.where(is_key, tl.arange(0, KEYS), -1)
        first_head = (widened(first_row, queries.total) * KV_HEADS + kv_head) * GROUP
        for step in pipelined_range(0, tl.maximum(tl.cdiv(count * GROUP, ROWS), 1), 1, flatten=False):
            lane = step * ROWS + tl.arange(0, ROWS)
            entry, row, partial = _own_heads(
                order_ptr + first, lane, count, first_head, kv_head * chunk_rows, shift, KV_HEADS, GROUP
            )
            query = load_rows(query_ptr, queries, row[:, None], tl.arange(0, KEY_WIDTH)[None, :], True)
            bounds = tl.load(bounds_ptr + entry)[:, None]
            scores = dot_accumulate(tl.zeros((ROWS, KEYS), tl.float32), query, key, TF32_PRODUCTS)
            logits = where_compared(
                offset[None, :] - (bounds & 0xFFFF), "lt", bounds >> 16, scores * logit_scale(scale), -float("inf")
            )
            peak, highest = advance_peak(-float("inf"), tl.max(logits, 1))[:2]
            weights = flushing_exp2(logits - highest[:, None])
            mass = tl.sum(weights, 1)
            sums = dot_accumulate(
                tl.zeros((ROWS, VALUE_WIDTH), tl.float32), convert(weights, value.dtype), value, TF32_PRODUCTS
            )
            sums *= tl.where(mass == 0, 0.0, flushing_reciprocal(mass))[:, None]
            store_in_held_order(partials_ptr + partial.to(tl.int64) * VALUE_WIDTH, convert(sums, value.dtype))
            tl.store(partial_logs_ptr + partial, peak + tl.log2(mass))


@triton.jit
def block_backward_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    key_mask_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    deltas_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    order_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sorted_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    queries: Rows,
    keys: Rows,
    key_sequences: Rows,
    values: Rows,
    value_sequences: Rows,
    masks: Rows,
    grads: Rows,
    logsumexps: Rows,
    scale: tl.tensor,
    slots: tl.tensor,
    targets: tl.tensor,
    n: tl.tensor,
    first_batch: tl.tensor,
    first_row: tl.tensor,
    chunk_rows: tl.tensor,
    shift: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TF32_PRODUCTS: tl.constexpr,
) -> None:
    """The forward pass's operands, grad (rows, heads, dv), logsumexp, deltas (rows, heads) -> partials (entries, GROUP,
    KEY_WIDTH) of the queries' gradient, and the block's share of the totals or the sums. See `key_gradients.py`.

    The heads are the columns of each matmul, and a thread holds many. So the program first copies their softmax
    offsets, deltas and bounds to sorted (3, entries * GROUP), where their addresses cost nothing.
    """
    DTYPE: tl.constexpr = query_ptr.dtype.element_ty
    target, first, count, window = own_piece(keys_ptr, starts_ptr, slots, targets, PIECE)
    if count > 0:
        sequence, index, is_key = keys_of_block(target, tl.arange(0, KEYS), n, BLOCK)
        sequence, kv_head = sequence + first_batch.to(tl.int64) * KV_HEADS, (sequence % KV_HEADS).to(tl.int32)
        is_key &= _is_used(order_ptr + first, bounds_ptr, count, KEYS)
        is_key = is_shown(key_mask_ptr, masks, sequence // KV_HEADS, index, is_key)
        key = _load_block(key_ptr, keys, key_sequences, sequence, index, is_key, KEY_WIDTH)
        value, transposed = _load_block(value_ptr, values, value_sequences, sequence, index, is_key, VALUE_WIDTH), key.T
        offset = tl.arange(0, KEYS) if key_mask_ptr is None else tl.where(is_key, tl.arange(0, KEYS), -1)
        first_head = (widened(first_row, queries.total) * KV_HEADS + kv_head) * GROUP
        sorted_ptr, heads, field, done = sorted_ptr + first * GROUP, count * GROUP, slots * GROUP, 0
        while done < heads:
            own = done + tl.arange(0, 1024)
            entries, rows = _own_heads(
                order_ptr + first, own, count, first_head, kv_head * chunk_rows, shift, KV_HEADS, GROUP
            )[:2]
            tl.store(sorted_ptr + own, load_offsets(logsumexp_ptr, logsumexps, rows, True), own < heads)
            tl.store(sorted_ptr + field + own, tl.load(deltas_ptr + rows), own < heads)
            tl.store(
                sorted_ptr + 2 * field + own, tl.load(bounds_ptr + entries).to(tl.float32, bitcast=True), own < heads
            )
            done += 1024
        tl.debug_barrier()
        columns, value_columns = tl.arange(0, KEY_WIDTH), tl.arange(0, VALUE_WIDTH)
        of_key, of_value = tl.zeros((KEYS, KEY_WIDTH), tl.float32), tl.zeros((KEYS, VALUE_WIDTH), tl.float32)
        for step in pipelined_range(0, tl.maximum(tl.cdiv(count * GROUP, ROWS), 1), 1, flatten=False):
            lane = step * ROWS + tl.arange(0, ROWS)
            row, partial = _own_heads(
                order_ptr + first, lane, count, first_head, kv_head * chunk_rows, shift, KV_HEADS, GROUP
            )[1:]
            query = load_rows(query_ptr, queries, row[:, None], columns[None, :], True)
            grad = load_rows(grad_ptr, grads, row[:, None], value_columns[None, :], True)
            offsets = tl.load(sorted_ptr + lane, lane < heads, 0.0)
            deltas = tl.load(sorted_ptr + field + lane, lane < heads, 0.0)
            bounds = tl.load(sorted_ptr + 2 * field + lane, lane < heads, 0.0).to(tl.int32, bitcast=True)
            scores = dot_accumulate(tl.zeros((KEYS, ROWS), tl.float32), key, query.T, TF32_PRODUCTS)
            probs = probs_from(scores, scale, offsets[None, :])
            probs = tl.where(_is_within(offset[:, None], bounds[None, :]), probs, 0.0)
            of_probs = dot_accumulate(tl.zeros((KEYS, ROWS), tl.float32), value, grad.T, TF32_PRODUCTS)
            of_scores = convert(probs * (of_probs - deltas[None, :]) * float32_from_bits(scale), DTYPE)
            if totals_ptr is not None:
                of_value = dot_accumulate(of_value, convert(probs, DTYPE), grad, TF32_PRODUCTS)
                of_key = dot_accumulate(of_key, of_scores, query, TF32_PRODUCTS)
            of_query = dot_accumulate(tl.zeros((KEY_WIDTH, ROWS), tl.float32), transposed, of_scores, TF32_PRODUCTS)
            pointers = partials_ptr + partial.to(tl.int64)[None, :] * KEY_WIDTH + columns[:, None]
            tl.store(pointers, convert(of_query, partials_ptr.dtype.element_ty), lane[None, :] < heads)
        if totals_ptr is not None:
            WIDTH: tl.constexpr = KEY_WIDTH + VALUE_WIDTH
            each = tl.arange(0, KEYS)[:, None]
            add_piece(totals_ptr, sums_ptr, of_key, target, window, each, columns[None, :], n, BLOCK, WIDTH)
            after_key = KEY_WIDTH + value_columns[None, :]
            add_piece(totals_ptr, sums_ptr, of_value, target, window, each, after_key, n, BLOCK, WIDTH)


@triton.jit
def merge_blocks_kernel(
    partials_ptr: tl.tensor,
    partial_logs_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    result_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    sinks: Rows,
    first_row: tl.tensor,
    chunk_rows: tl.tensor,
    shift: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """partials (entries, GROUP, WIDTH), partial_logs -> result (rows, heads, D), logsumexp (rows, heads).

    Without the logs it adds the partials up, which gives the queries' gradient.
    """
    kv_head, position = tl.program_id(1), tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None]
    local, member, is_head = position // GROUP, position % GROUP, position < chunk_rows * GROUP
    count = tl.load(counts_ptr + local * CHOICES + kv_head % CHOICES, is_head, other=0)
    peak, mass = tl.full((HEADS, 1), -float("inf"), tl.float32), tl.zeros((HEADS, 1), tl.float32)
    sums, rank, listed = tl.zeros((HEADS, WIDTH), tl.float32), 0, tl.max(count) // BLOCK
    while rank < listed:
        entry = ((kv_head * chunk_rows + local) << shift) + rank
        is_written, partial = tl.load(targets_ptr + entry, is_head, other=-1) >= 0, entry * GROUP + member
        pointers = partials_ptr + partial.to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
        terms = convert(tl.load(pointers, is_written, other=0.0), tl.float32)
        if partial_logs_ptr is None:
            sums += terms
        else:
            log = tl.load(partial_logs_ptr + partial, is_written, other=-float("inf"))
            peak, offset, shrink = advance_peak(peak, log)
            weight = flushing_exp2(log - offset)
            mass, sums = mass * shrink + weight, sums * shrink + terms * weight
        rank += 1
    row = ((first_row.to(tl.int64) + local) * KV_HEADS + kv_head) * GROUP + member
    if partial_logs_ptr is not None:
        factor, logsumexp = finish_softmax(peak, mass, count, sinks_ptr, sinks, kv_head * GROUP + member)
        sums = in_held_order(sums * factor)
        tl.store(logsumexp_ptr + row, logsumexp, is_head)
    store_rows(result_ptr, row, is_head, sums, D)
