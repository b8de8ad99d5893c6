"""The first and the last step of every algorithm's backward pass."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.layout import in_held_order
from triton_ops.device.rows import load_rows, row_offset
from triton_ops.ops.attention.kernels.masked import locate


@triton.jit
def deltas_kernel(
    query_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    output_ptr: tl.tensor,
    logsumexp_grad_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    deltas_ptr: tl.tensor,
    packed_queries_ptr: tl.tensor,
    queries: Rows,
    grads: Rows,
    outputs: Rows,
    logsumexp_grads: Rows,
    q_len: tl.tensor,
    first_row: tl.tensor,
    first_mask: tl.tensor,
    first_sequence: tl.tensor,
    first_position: tl.tensor,
    positions: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    SHARING: tl.constexpr,
    IS_BY_MASK: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """grad, output (rows, heads, dv), logsumexp_grad (rows, heads) -> deltas (rows, heads).

    A head's *delta* is what the softmax's backward pass subtracts from the gradient of each of its probabilities. The
    kernel may also copy each query beside its upstream gradient, to packed_queries (sequences, positions, both widths).
    A query without keys becomes zeros there, because a matmul would spread its NaN. The counts are those of
    `mark_keys_kernel` if it `IS_BY_MASK`, and otherwise those of `list_keys_kernel`.
    """
    tiles = tl.cdiv(positions, HEADS)
    sequence, own = tl.program_id(0) // tiles, tl.program_id(0) % tiles * HEADS + tl.arange(0, HEADS)[:, None]
    in_round = first_sequence + sequence
    in_call = first_mask.to(tl.int64) * SHARING + in_round
    token, row, is_row = locate(in_call, first_position + own, q_len, KV_HEADS, GROUP, PADDED_GROUP)
    row, is_row = first_row.to(tl.int64) * (KV_HEADS * GROUP) + row, is_row & (own < positions)
    choice = in_round // SHARING * q_len + token if IS_BY_MASK else token * (KV_HEADS // SHARING) + in_round // SHARING
    has_keys, columns = is_row & (tl.load(counts_ptr + choice) != 0), tl.arange(0, VALUE_WIDTH)[None, :]
    grad = load_rows(grad_ptr, grads, row, columns, has_keys)
    output = load_rows(output_ptr, outputs, row, columns, has_keys)
    deltas = tl.sum(convert(grad, tl.float32) * convert(output, tl.float32), 1, keep_dims=True)
    if logsumexp_grad_ptr is not None:
        deltas -= tl.load(logsumexp_grad_ptr + row_offset(logsumexp_grads, row), is_row, other=0.0)
    tl.store(deltas_ptr + row, deltas, is_row)
    if packed_queries_ptr is not None:
        packed_queries_ptr += (sequence.to(tl.int64) * positions + own) * (KEY_WIDTH + VALUE_WIDTH)
        tl.store(packed_queries_ptr + KEY_WIDTH + columns, grad, own < positions)
        key_columns = tl.arange(0, KEY_WIDTH)[None, :]
        query = load_rows(query_ptr, queries, row, key_columns, has_keys)
        tl.store(packed_queries_ptr + key_columns, query, own < positions)


@triton.jit
def round_totals_kernel(
    totals_ptr: tl.tensor,
    key_grad_ptr: tl.tensor,
    value_grad_ptr: tl.tensor,
    total_rows: tl.tensor,
    n: tl.tensor,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    VALUE_COLUMN: tl.constexpr,
    TOTAL_WIDTH: tl.constexpr,
    IS_IN_HELD_ORDER: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """totals (batch, KV_HEADS, n, TOTAL_WIDTH) -> key_grad (batch, n, KV_HEADS, D), value_grad (..., DV).

    With no `value_grad_ptr` the keys are the values, and get both gradients.
    """
    own = tl.program_id(0).to(tl.int64) * KEYS + tl.arange(0, KEYS)[:, None]
    columns, sequence = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :], own // n
    row = (sequence // KV_HEADS * n + own % n) * KV_HEADS + sequence % KV_HEADS
    totals_ptr += own * TOTAL_WIDTH
    is_key, is_value = (own < total_rows) & (columns < D), (own < total_rows) & (columns < DV)
    of_key = tl.load(totals_ptr + columns, is_key)
    if IS_IN_HELD_ORDER:
        of_key = in_held_order(of_key)
    if VALUE_COLUMN > 0:
        of_value = tl.load(totals_ptr + VALUE_COLUMN + columns, is_value, other=0.0)
        if value_grad_ptr is None:
            of_key += of_value
        else:
            tl.store(value_grad_ptr + row * DV + columns, convert(of_value, value_grad_ptr.dtype.element_ty), is_value)
    tl.store(key_grad_ptr + row * D + columns, convert(of_key, key_grad_ptr.dtype.element_ty), is_key)
