"""The gradients of the indexer's scores, from the chosen keys alone and with no atomics.

A *slot* is one chosen key of one query. A head's *gate* is open in a slot where its ReLU let the product through.

    query_gradient_kernel   gathers a query's keys, gives its own gradient and its weights', and notes the gates
    slot_gradients_kernel   gives each slot's term of its key's gradient, as a row

Those rows are then added up by key in a fixed order, as a table's gradient is.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.portable import dot_accumulate, maximum, pipelined_range
from triton_ops.device.rows import load_rows, row_length, row_offset, widened
from triton_ops.ops.indexer.kernels.scores import weights_of

GATES = tl.constexpr(32)  # in a bitmask, where bit h stands for head h of the group


@triton.jit
def _high_and_low(x: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Splits float32s into two 16-bit terms, so that the tensor cores keep twice as many of their bits."""
    high = convert(x, DTYPE)
    return high, convert(x - convert(high, tl.float32), DTYPE)


@triton.jit
def _load_slots(
    indices_ptr: tl.tensor,
    chosen: Rows,
    own: tl.tensor,
    grad_ptr: tl.tensor,
    grads: Rows,
    row: tl.tensor,
    slot: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the keys of a query's slots and their scores' gradients. Padding has -1 and 0."""
    index = tl.where(slot < chosen.length, load_rows(indices_ptr, chosen, own, slot, True), -1)
    return index, tl.where(index >= 0, load_rows(grad_ptr, grads, row, slot, True), 0.0)


@triton.jit
def _survey(
    indices_ptr: tl.tensor, chosen: Rows, own: tl.tensor, grad_ptr: tl.tensor, grads: Rows, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the slots up to a query's last key, and the largest magnitude among their gradients."""
    done, filled, peak = 0, 0, 0.0
    while done < chosen.length:
        slot = done + tl.arange(0, 1024)
        index, grad = _load_slots(indices_ptr, chosen, own, grad_ptr, grads, row, slot)
        filled, peak = (
            tl.maximum(filled, tl.max(tl.where(index >= 0, slot + 1, 0))),
            tl.maximum(peak, tl.max(tl.abs(grad))),
        )
        done += 1024
    return filled, peak


@triton.jit
def query_gradient_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    query_grad_ptr: tl.tensor,
    weights_grad_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    queries: Rows,
    keys: Rows,
    batches: Rows,
    weights: Rows,
    chosen: Rows,
    grads: Rows,
    q_len: tl.tensor,
    first_row: tl.tensor,
    first_chosen: tl.tensor,
    HEADS: tl.constexpr,
    RELU: tl.constexpr,
    GROUP: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    IN_TF32: tl.constexpr,
) -> None:
    """query (rows, HEADS, d), key (batch, n, d), weights (rows, HEADS), indices, grad (rows, k) -> the gradients of
    query and weights, and gates (rows, groups, k). A program takes a `GROUP` of one query's heads.
    """
    DTYPE: tl.constexpr = query_ptr.dtype.element_ty
    row, own = widened(first_row, queries.total) + tl.program_id(0), first_chosen + tl.program_id(0)
    head, columns = tl.program_id(1) * GROUP + tl.arange(0, GROUP), tl.arange(0, WIDTH)
    factors = load_rows(query_ptr, queries, row * HEADS + head[:, None], columns[None, :], head[:, None] < HEADS).T
    key_ptr += row_offset(batches, row // q_len)
    filled, peak = _survey(indices_ptr, chosen, own, grad_ptr, grads, row)
    unit = tl.maximum(peak, 1e-30) if DTYPE == tl.float16 else 1.0  # or small gradients would underflow
    of_query, of_weights = tl.zeros((WIDTH, GROUP), tl.float32), tl.zeros((SLOTS, GROUP), tl.float32)
    for done in pipelined_range(0, filled, SLOTS, flatten=False):
        slot = done + tl.arange(0, SLOTS)
        index, grad = _load_slots(indices_ptr, chosen, own, grad_ptr, grads, row, slot)
        gathered = load_rows(key_ptr, keys, index[:, None], columns[None, :], index[:, None] >= 0)
        x = dot_accumulate(tl.zeros((SLOTS, GROUP), tl.float32), gathered, factors, IN_TF32)
        is_open = ((x <= 0) == 0) if RELU else tl.full(x.shape, 1, tl.int1)  # as in torch, NaN passes
        of_weights += tl.where(index[:, None] >= 0, grad[:, None] * (maximum(x, 0.0, NAN=True) if RELU else x), 0.0)
        if gates_ptr is not None:
            gates = tl.sum(is_open.to(tl.uint32) << tl.arange(0, GROUP).to(tl.uint32)[None, :], 1)
            group = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
            tl.store(gates_ptr + group * chosen.length + slot, gates, index >= 0)
        if query_grad_ptr is not None:
            passed = tl.where(is_open, (grad / unit if DTYPE == tl.float16 else grad)[:, None], 0.0)
            if DTYPE == tl.float32:
                of_query = dot_accumulate(of_query, gathered.T, passed, IN_TF32)
            else:
                high, low = _high_and_low(passed, DTYPE)
                of_query = dot_accumulate(dot_accumulate(of_query, gathered.T, low), gathered.T, high)
    at = row.to(tl.int64) * HEADS + head
    if weights_grad_ptr is not None:
        tl.store(weights_grad_ptr + at, convert(tl.sum(of_weights, 0), weights_ptr.dtype.element_ty), head < HEADS)
    if query_grad_ptr is not None:
        of_query = convert(of_query * unit * weights_of(weights_ptr, weights, row, head)[None, :], DTYPE)
        mask = (head < HEADS)[None, :] & (columns < row_length(queries))[:, None]
        tl.store(query_grad_ptr + at[None, :] * row_length(queries) + columns[:, None], of_query, mask)


@triton.jit
def slot_gradients_kernel(
    query_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    queries: Rows,
    weights: Rows,
    chosen: Rows,
    grads: Rows,
    terms: Rows,
    totals: Rows,
    q_len: tl.tensor,
    first_row: tl.tensor,
    first_chosen: tl.tensor,
    first_target: tl.tensor,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    IN_TF32: tl.constexpr,
) -> None:
    """query (rows, HEADS, d), weights, indices, grad (rows, k), gates -> terms (rows * k, d), targets (rows * k,).

    A slot's target is its key's row in the keys' gradient, less the `first_target`, or -1. `totals` has the row of each
    batch's first key there. A program takes `WIDTH` columns of one query.
    """
    GROUPS: tl.constexpr = (PADDED + GATES - 1) // GATES
    row, own = widened(first_row, queries.total) + tl.program_id(0), first_chosen + tl.program_id(0)
    head, columns, k = tl.arange(0, PADDED), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :], chosen.length
    factors = load_rows(query_ptr, queries, row * HEADS + head[:, None], columns, head[:, None] < HEADS)
    factors = convert(factors, tl.float32) * weights_of(weights_ptr, weights, row, head)[:, None]
    high, low = _high_and_low(factors, tl.bfloat16)
    first_slot, first_key = tl.program_id(0).to(tl.int64) * k, row_offset(totals, row // q_len) - first_target
    gates_ptr += first_slot * ((HEADS + GATES - 1) // GATES)
    filled, _ = _survey(indices_ptr, chosen, own, grad_ptr, grads, row)
    for done in pipelined_range(0, filled, SLOTS, flatten=False):
        slot, group = done + tl.arange(0, SLOTS), tl.arange(0, GROUPS)[None, :]
        index, grad = _load_slots(indices_ptr, chosen, own, grad_ptr, grads, row, slot)
        gates = tl.load(
            gates_ptr + group * k + slot[:, None], (slot[:, None] < filled) & (group * GATES < HEADS), other=0
        )
        bits = tl.arange(0, PADDED // GROUPS).to(tl.uint32)[None, None, :]
        is_open = tl.reshape(((gates[:, :, None] >> bits) & 1).to(tl.float32), (SLOTS, PADDED))
        total = tl.zeros((SLOTS, WIDTH), tl.float32)
        if query_ptr.dtype.element_ty == tl.float32:
            total = dot_accumulate(total, is_open, factors, IN_TF32)
        else:
            is_open = convert(is_open, tl.bfloat16)
            total = dot_accumulate(dot_accumulate(total, is_open, low), is_open, high)
        pointers = terms_ptr + row_offset(terms, first_slot + slot)[:, None] + columns
        total = convert(total * grad[:, None], terms_ptr.dtype.element_ty)
        tl.store(pointers, total, (slot[:, None] < filled) & (columns < row_length(terms)))
    done = tl.program_id(1) * 1024
    while done < k:
        slot = done + tl.arange(0, 1024)
        index = load_rows(indices_ptr, chosen, own, slot, True)
        tl.store(targets_ptr + first_slot + slot, tl.where(index < 0, -1, first_key + index), slot < k)
        done += tl.num_programs(1) * 1024
