"""Attention by gathering. A program takes `HEADS` heads of one query, which share a kv head, and walks their list.

The keys are the long side of each matmul, because the tensor cores take a narrow group of heads only as the short one.
A kv head has `GROUP` query heads, and a *sequence* is the keys of one kv head in one batch.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert, float32_from_bits
from triton_ops.device.portable import flushing_exp2, pipelined_range
from triton_ops.device.rows import row_offset, widened
from triton_ops.ops.attention.kernels.choices import KEY_TILE
from triton_ops.ops.attention.kernels.columns import add_weighted, load_tile, products, scaled, store_sums, zero_sums
from triton_ops.ops.attention.kernels.softmax import advance_peak, finish_softmax, load_offsets, logit_scale, probs_from


@triton.jit
def own_heads(
    queries: Rows,
    q_len: tl.tensor,
    first_row: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the program's query in its chunk, its sequence, its group's first row in `queries`, and its first head.

    That head is counted within the group. The kv head is the grid's second axis, so that its keys stay in the L2 cache.
    """
    TILES: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    local, kv_head = tl.program_id(0) // TILES, tl.program_id(1)
    row = widened(first_row, queries.total) + local
    return (
        local,
        row // q_len * KV_HEADS + kv_head,
        (row * KV_HEADS + kv_head) * GROUP,
        tl.program_id(0) % TILES * HEADS,
    )


@triton.jit
def own_list(
    lists_ptr: tl.tensor, counts_ptr: tl.tensor, local: tl.tensor, list_tiles: tl.tensor, CHOICES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a pointer to the program's list, and its count."""
    choice = local * CHOICES + tl.program_id(1) % CHOICES
    return lists_ptr + choice.to(tl.int64) * list_tiles * KEY_TILE, tl.load(counts_ptr + choice)


@triton.jit
def first_slot(local: tl.tensor, chunk_rows: tl.tensor, list_tiles: tl.tensor) -> tl.tensor:
    """Returns the program's first slot in scratch memory of shape (KV_HEADS, chunk_rows, list_tiles * KEY_TILE)."""
    return (tl.program_id(1).to(tl.int64) * chunk_rows + local) * list_tiles * KEY_TILE


@triton.jit
def gather_forward_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    output_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    queries: Rows,
    keys: Rows,
    key_sequences: Rows,
    values: Rows,
    value_sequences: Rows,
    sinks: Rows,
    scale: tl.tensor,
    q_len: tl.tensor,
    first_row: tl.tensor,
    list_tiles: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    CHOICES: tl.constexpr,
    DV: tl.constexpr,
    KEY_WIDTHS: tl.constexpr,
    VALUE_WIDTHS: tl.constexpr,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    TF32_PRODUCTS: tl.constexpr,
) -> None:
    """query (rows, heads, d), key (batch, n, KV_HEADS, d), value (batch, n, KV_HEADS, DV), sinks (heads,), lists,
    counts -> output (rows, heads, DV), logsumexp (rows, heads). With no `value_ptr`, the keys are the values too.
    """
    local, sequence, first_head, member = own_heads(queries, q_len, first_row, KV_HEADS, GROUP, HEADS)
    lists_ptr, count = own_list(lists_ptr, counts_ptr, local, list_tiles, CHOICES)
    member += tl.arange(0, HEADS)
    row, is_head = first_head + member, member < GROUP
    query = load_tile(query_ptr, queries, row, is_head, KEY_WIDTHS, TRANSPOSED=True)
    key_ptr += row_offset(key_sequences, sequence)
    if value_ptr is not None:
        value_ptr += row_offset(value_sequences, sequence)
    peak, masses = tl.full((HEADS,), -float("inf"), tl.float32), tl.zeros((SLOTS, HEADS), tl.float32)
    sums = zero_sums(HEADS, VALUE_WIDTHS)
    for done in pipelined_range(0, count, SLOTS, flatten=False):
        index = tl.load(lists_ptr + done + tl.arange(0, SLOTS))
        key = load_tile(key_ptr, keys, index, index >= 0, KEY_WIDTHS, TRANSPOSED=False)
        value = key if value_ptr is None else load_tile(value_ptr, values, index, index >= 0, VALUE_WIDTHS, False)
        logits = tl.where(index[:, None] >= 0, products(key, query, TF32_PRODUCTS) * logit_scale(scale), -float("inf"))
        peak, offset, shrink = advance_peak(peak, tl.max(logits, 0))
        weights = flushing_exp2(logits - offset[None, :])
        masses = masses * shrink[None, :] + weights
        sums = add_weighted(scaled(sums, shrink), value, convert(weights, query_ptr.dtype.element_ty), TF32_PRODUCTS)
    factor, logsumexp = finish_softmax(
        peak, tl.sum(masses, 0), count, sinks_ptr, sinks, tl.program_id(1) * GROUP + member
    )
    store_sums(output_ptr, row, is_head, scaled(sums, factor), VALUE_WIDTHS, DV)
    tl.store(logsumexp_ptr + row, logsumexp, is_head)


@triton.jit
def gather_backward_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    deltas_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    query_grad_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    queries: Rows,
    keys: Rows,
    key_sequences: Rows,
    values: Rows,
    value_sequences: Rows,
    grads: Rows,
    logsumexps: Rows,
    scale: tl.tensor,
    q_len: tl.tensor,
    first_row: tl.tensor,
    chunk_rows: tl.tensor,
    list_tiles: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    CHOICES: tl.constexpr,
    D: tl.constexpr,
    KEY_WIDTHS: tl.constexpr,
    VALUE_WIDTHS: tl.constexpr,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    TF32_PRODUCTS: tl.constexpr,
) -> None:
    """The forward pass's operands, grad (rows, heads, dv), logsumexp, deltas (rows, heads) -> query_grad (rows, heads,
    D), coefficients (KV_HEADS, chunk_rows, slots, 2, PADDED_GROUP). See `key_gradients.py` for the coefficients.
    """
    DTYPE: tl.constexpr = query_ptr.dtype.element_ty
    local, sequence, first_head, member = own_heads(queries, q_len, first_row, KV_HEADS, GROUP, HEADS)
    lists_ptr, count = own_list(lists_ptr, counts_ptr, local, list_tiles, CHOICES)
    member += tl.arange(0, HEADS)
    row, is_head = first_head + member, member < GROUP
    query = load_tile(query_ptr, queries, row, is_head, KEY_WIDTHS, TRANSPOSED=True)
    grad = load_tile(grad_ptr, grads, row, is_head, VALUE_WIDTHS, TRANSPOSED=True)
    offsets, deltas = load_offsets(logsumexp_ptr, logsumexps, row, is_head), tl.load(deltas_ptr + row, is_head, 0.0)
    key_ptr += row_offset(key_sequences, sequence)
    if value_ptr is not None:
        value_ptr += row_offset(value_sequences, sequence)
    if coefficients_ptr is not None:
        coefficients_ptr += first_slot(local, chunk_rows, list_tiles) * (2 * PADDED_GROUP)
    sums = zero_sums(HEADS, KEY_WIDTHS)
    for done in pipelined_range(0, count, SLOTS, flatten=False):
        slot = done + tl.arange(0, SLOTS)
        index = tl.load(lists_ptr + slot)
        key = load_tile(key_ptr, keys, index, index >= 0, KEY_WIDTHS, TRANSPOSED=False)
        value = key if value_ptr is None else load_tile(value_ptr, values, index, index >= 0, VALUE_WIDTHS, False)
        scores, of_probs = products(key, query, TF32_PRODUCTS), products(value, grad, TF32_PRODUCTS)
        probs = tl.where(index[:, None] >= 0, probs_from(scores, scale, offsets[None, :]), 0.0)
        of_scores = probs * (of_probs - deltas[None, :]) * float32_from_bits(scale)
        of_scores = convert(tl.where(index[:, None] >= 0, of_scores, 0.0), DTYPE)
        sums = add_weighted(sums, key, of_scores, TF32_PRODUCTS)
        if coefficients_ptr is not None:
            pointers = coefficients_ptr + slot.to(tl.int64)[:, None] * (2 * PADDED_GROUP) + member[None, :]
            tl.store(pointers, of_scores, member[None, :] < PADDED_GROUP)
            tl.store(pointers + PADDED_GROUP, convert(probs, DTYPE), member[None, :] < PADDED_GROUP)
    store_sums(query_grad_ptr, row, is_head, sums, KEY_WIDTHS, D)
