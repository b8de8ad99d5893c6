"""The gradients of the keys and the values, with no atomics.

The kernel that gives the queries' gradient leaves two *coefficients* for each head and key: the score's gradient, and
the probability. A key's gradient is the sum of the queries times the first, and a value's that of the upstream
gradients times the second. So what remains is a GEMM, which adds a chunk's share to float32 *totals*, of shape
(batch, KV_HEADS, n, width). A row of those has the key's columns, and then the value's.

    slot_terms_kernel     gives each slot's term as a row, and the rows are then added up as a table's gradient is
    block_totals_kernel   gathers the queries that chose a block

`masked_keys.py` has the kernels for flash attention under a bitmask.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.portable import dot_accumulate, pipelined_range
from triton_ops.device.rows import load_rows, widened
from triton_ops.device.runs import later_piece
from triton_ops.ops.attention.kernels.choices import KEY_TILE
from triton_ops.ops.attention.kernels.gather import first_slot
from triton_ops.ops.attention.kernels.targets import keys_of_block, own_piece


@triton.jit
def _load_factors(
    query_ptr: tl.tensor,
    queries: Rows,
    grad_ptr: tl.tensor,
    grads: Rows,
    first_head: tl.tensor,
    columns: tl.tensor,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    VALUE_COLUMN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns what a slot's coefficients multiply: the group's queries, and below them its upstream gradients."""
    half, member = tl.arange(0, DEPTH)[:, None] // PADDED_GROUP, tl.arange(0, DEPTH)[:, None] % PADDED_GROUP
    query = load_rows(query_ptr, queries, first_head + member, columns, (half == 0) & (member < GROUP))
    is_value = (half == 1) & (member < GROUP) & (columns >= VALUE_COLUMN)
    return tl.where(half == 0, query, load_rows(grad_ptr, grads, first_head + member, columns - VALUE_COLUMN, is_value))


@triton.jit
def slot_terms_kernel(
    query_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    coefficients_desc: tl.tensor_descriptor,
    terms_desc: tl.tensor_descriptor,
    queries: Rows,
    grads: Rows,
    first_row: tl.tensor,
    chunk_rows: tl.tensor,
    list_tiles: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    CHOICES: tl.constexpr,
    VALUE_COLUMN: tl.constexpr,
    COLUMN_TILES: tl.constexpr,
    TOGETHER: tl.constexpr,
    TF32_PRODUCTS: tl.constexpr,
) -> None:
    """query, grad (rows, heads, d), coefficients (slots, 2 * PADDED_GROUP) -> terms (slots, width).

    A program takes a tile of columns for one query and kv head. Where two queries go `TOGETHER`, it takes only their
    shared slots, and otherwise only the rest. The value's columns start at `VALUE_COLUMN`, which is 0 where the keys
    are the values: then one matmul adds up both gradients.
    """
    SLOTS: tl.constexpr = terms_desc.block_shape[0]
    WIDTH: tl.constexpr = terms_desc.block_shape[1]
    DEPTH: tl.constexpr = coefficients_desc.block_shape[1]
    local, column = tl.program_id(0) // COLUMN_TILES * TOGETHER, tl.program_id(0) % COLUMN_TILES * WIDTH
    choice, columns = local * CHOICES + tl.program_id(1) % CHOICES, column + tl.arange(0, WIDTH)[None, :]
    shared = 0 if shared_ptr is None else tl.load(shared_ptr + choice)
    start, end = (shared, tl.load(counts_ptr + choice)) if TOGETHER == 1 else (0, shared)
    if start < end:
        factors, first = (), first_slot(local, chunk_rows, list_tiles).to(tl.int32)
        for each in tl.static_range(TOGETHER):
            head = ((widened(first_row, queries.total) + local + each) * KV_HEADS + tl.program_id(1)) * GROUP
            factors += (
                _load_factors(
                    query_ptr, queries, grad_ptr, grads, head, columns, GROUP, PADDED_GROUP, VALUE_COLUMN, DEPTH
                ),
            )
        for slot in pipelined_range(first + start, first + end, SLOTS, flatten=False):
            terms = tl.zeros((SLOTS, WIDTH), tl.float32)
            for each in tl.static_range(TOGETHER):
                coefficients = coefficients_desc.load([slot + each * list_tiles * KEY_TILE, 0])
                terms = dot_accumulate(terms, coefficients, factors[each], TF32_PRODUCTS)
            terms_desc.store([slot, column], convert(terms, terms_desc.dtype))


@triton.jit
def add_piece(
    totals_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    x: tl.tensor,
    target: tl.tensor,
    window: tl.tensor,
    offset: tl.tensor,
    columns: tl.tensor,
    n: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Adds a run's first piece to the totals, or stores a later one in sums (windows, BLOCK, WIDTH)."""
    sequence, key, is_key = keys_of_block(target, offset, n, BLOCK)
    if window < 0:
        pointers = totals_ptr + (sequence * n + key) * WIDTH + columns
        total = x + tl.load(pointers, is_key)
        tl.debug_barrier()  # several threads may hold one element
        tl.store(pointers, total, is_key)
    else:
        tl.store(sums_ptr + (window.to(tl.int64) * BLOCK + offset) * WIDTH + columns, x, is_key)


@triton.jit
def block_totals_kernel(
    packed_queries_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    order_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    slots: tl.tensor,
    targets: tl.tensor,
    n: tl.tensor,
    list_tiles: tl.tensor,
    shift: tl.tensor,
    PADDED_GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    TF32_PRODUCTS: tl.constexpr,
) -> None:
    """Packed queries, coefficients, the sorted targets -> totals, sums (windows, BLOCK, width).

    A program takes `KEYS` keys by `WIDTH` columns, for a piece of a block's run. Each list has 2 ** `shift` entries.
    """
    TOTAL_WIDTH: tl.constexpr = KEY_WIDTH + VALUE_WIDTH
    target, first, count, window = own_piece(keys_ptr, starts_ptr, slots, targets, PIECE)
    if count > 0:
        offset, column = tl.program_id(1) * KEYS + tl.arange(0, KEYS), tl.program_id(2) * WIDTH
        columns, heads = column + tl.arange(0, WIDTH), count * PADDED_GROUP
        of_keys = coefficients_ptr + (2 * offset[None, :] + (column >= KEY_WIDTH).to(tl.int32)) * PADDED_GROUP
        sums = tl.zeros((WIDTH, KEYS), tl.float32)
        for done in pipelined_range(0, tl.cdiv(heads, ROWS), 1, flatten=False):
            lane = done * ROWS + tl.arange(0, ROWS)
            is_head, member = lane < heads, lane % PADDED_GROUP
            entry = tl.load(order_ptr + first + lane // PADDED_GROUP, is_head, other=0)
            choice = entry >> shift
            slot = choice * list_tiles * KEY_TILE + (entry - (choice << shift)) * BLOCK
            pointers = of_keys + (slot.to(tl.int64) * (2 * PADDED_GROUP) + member)[:, None]
            coefficients = tl.load(pointers, is_head[:, None] & (offset < BLOCK)[None, :], other=0.0)
            pointers = packed_queries_ptr + (choice * PADDED_GROUP + member).to(tl.int64)[:, None] * TOTAL_WIDTH
            factors = tl.load(pointers + columns[None, :], is_head[:, None], other=0.0)
            sums = dot_accumulate(sums, factors.T, coefficients, TF32_PRODUCTS)
        add_piece(totals_ptr, sums_ptr, sums, target, window, offset[None, :], columns[:, None], n, BLOCK, TOTAL_WIDTH)


@triton.jit
def later_pieces_kernel(
    keys_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    slots: tl.tensor,
    targets: tl.tensor,
    n: tl.tensor,
    BLOCK: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Adds sums (windows, BLOCK, width) to the totals. The window of a run's second piece adds all that follow it."""
    TOTAL_WIDTH: tl.constexpr = KEY_WIDTH + VALUE_WIDTH
    window, columns = tl.program_id(0), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
    target, _, number, left = later_piece(keys_ptr, starts_ptr, window, slots, targets, PIECE)
    if (number == 1) & (left > 0):
        offset, sums = tl.program_id(1) * KEYS + tl.arange(0, KEYS)[:, None], tl.zeros((KEYS, WIDTH), tl.float32)
        is_key = keys_of_block(target, offset, n, BLOCK)[2]
        while left > 0:
            sums += tl.load(
                sums_ptr + (window.to(tl.int64) * BLOCK + offset) * TOTAL_WIDTH + columns, is_key, other=0.0
            )
            window, left = window + 1, left - PIECE
        add_piece(totals_ptr, sums_ptr, sums, target, -number, offset, columns, n, BLOCK, TOTAL_WIDTH)
