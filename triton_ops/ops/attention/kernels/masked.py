"""Flash attention under a bitmask. A program takes a row tile, and walks its list of key tiles. See `tiles.py`.

A launch covers `chunk_tiles` row tiles of some sequences. The last tiles come first, as under a causal mask they take
longest. Sequences are counted from the `first_mask`, where the scratch memory starts.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert, float32_from_bits
from triton_ops.device.layout import store_in_held_order
from triton_ops.device.portable import dot_accumulate, flushing_exp2, fma, pipelined_range, where_compared
from triton_ops.device.rows import load_rows
from triton_ops.ops.attention.kernels.choices import KEY_TILE
from triton_ops.ops.attention.kernels.columns import store_rows
from triton_ops.ops.attention.kernels.softmax import advance_peak, finish_softmax, load_offsets, logit_scale, probs_from
from triton_ops.ops.attention.kernels.tiles import TILE_BITMASKS


@triton.jit
def locate(
    sequence: tl.tensor,
    position: tl.tensor,
    q_len: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the query of each `position` among an int64 `sequence`'s rows, its row in the queries, and if it exists.

    The query is counted within its batch. Past the end, it is the last one.
    """
    query, member = tl.minimum(position // PADDED_GROUP, q_len - 1), position % PADDED_GROUP
    row = ((sequence // KV_HEADS * q_len + query) * KV_HEADS + sequence % KV_HEADS) * GROUP + member
    return query, row, (position // PADDED_GROUP < q_len) & (member < GROUP)


@triton.jit
def _own_tile(chunk_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the program's sequence and row tile, both counted within the launch."""
    sequences = tl.num_programs(0) // chunk_tiles
    return tl.program_id(0) % sequences, chunk_tiles - 1 - tl.program_id(0) // sequences


@triton.jit
def _steps(tile_count_ptr: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """If the loop might be skipped, the assembler would wait after every instruction of its matmuls."""
    return tl.maximum(tl.load(tile_count_ptr) * (KEY_TILE // KEYS), 1)


@triton.jit
def _first_key(tile_lists_ptr: tl.tensor, step: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    STEPS: tl.constexpr = KEY_TILE // KEYS
    return tl.load(tile_lists_ptr + step // STEPS) * KEY_TILE + step % STEPS * KEYS


@triton.jit
def load_marks(marks_ptr: tl.tensor, first_key: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Takes a pointer to each row's bitmasks, and returns uint32s of shape (rows, KEYS), which are 0 for no mark.

    In a matmul's result, bits 1 and 2 of a column belong to the thread and its other bits to the register. So each
    bitmask is shifted once, and then tested against constants.
    """
    column, marks_ptr = tl.arange(0, KEYS)[None, :], marks_ptr + first_key // 32
    marks = tl.load(marks_ptr)[:, None]
    for part in tl.static_range(1, KEYS // 32):
        marks = tl.where(column // 32 == part, tl.load(marks_ptr + part)[:, None], marks)
    return (marks >> (column & 0b00110).to(tl.uint32)) & (1 << (column & 0b11001)).to(tl.uint32)


@triton.jit
def masked_forward_kernel(
    query_ptr: tl.tensor,
    key_desc: tl.tensor_descriptor,
    value_desc: tl.tensor_descriptor,
    sinks_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    tile_lists_ptr: tl.tensor,
    tile_counts_ptr: tl.tensor,
    output_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    queries: Rows,
    sinks: Rows,
    scale: tl.tensor,
    q_len: tl.tensor,
    first_mask: tl.tensor,
    row_tiles: tl.tensor,
    key_tiles: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SHARING: tl.constexpr,
    DV: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TF32_PRODUCTS: tl.constexpr,
) -> None:
    """query (rows, heads, d), packed keys, sinks (heads,), marks, tile lists -> output (rows, heads, DV), logsumexp."""
    sequence, row_tile = _own_tile(row_tiles)
    position = row_tile * ROWS + tl.arange(0, ROWS)
    token, row, is_row = locate(first_mask.to(tl.int64) * SHARING + sequence, position, q_len, KV_HEADS, GROUP, GROUP)
    query = load_rows(query_ptr, queries, row[:, None], tl.arange(0, KEY_WIDTH)[None, :], is_row[:, None])
    listed, choice = sequence // SHARING * row_tiles + row_tile, sequence // SHARING * q_len + token
    tile_lists_ptr += listed.to(tl.int64) * key_tiles
    marks_ptr += choice.to(tl.int64) * key_tiles * TILE_BITMASKS
    peak, mass = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, VALUE_WIDTH), tl.float32)
    for step in pipelined_range(0, _steps(tile_counts_ptr + listed, KEYS), 1, flatten=False):
        first_key = _first_key(tile_lists_ptr, step, KEYS)
        marks, packed_row = load_marks(marks_ptr, first_key, KEYS), sequence * key_tiles * KEY_TILE + first_key
        scores = dot_accumulate(
            tl.zeros((ROWS, KEYS), tl.float32), query, key_desc.load([packed_row, 0]).T, TF32_PRODUCTS
        )
        logits = where_compared(marks, "ne", 0, scores * logit_scale(scale), -float("inf"))
        peak, offset, shrink = advance_peak(peak, tl.max(logits, 1))
        weights = flushing_exp2(logits - offset[:, None])
        mass = mass * shrink + tl.sum(weights, 1)
        value = value_desc.load([packed_row, KEY_WIDTH])
        sums = dot_accumulate(sums * shrink[:, None], convert(weights, value.dtype), value, TF32_PRODUCTS)
    head = (row % (KV_HEADS * GROUP)).to(tl.int32)
    factor, logsumexp = finish_softmax(peak, mass, tl.load(counts_ptr + choice), sinks_ptr, sinks, head)
    store_rows(output_ptr, row[:, None], is_row[:, None], sums * factor[:, None], DV)
    tl.store(logsumexp_ptr + row, logsumexp, is_row)


@triton.jit
def masked_backward_kernel(
    query_desc: tl.tensor_descriptor,
    grad_desc: tl.tensor_descriptor,
    key_desc: tl.tensor_descriptor,
    value_desc: tl.tensor_descriptor,
    coefficients_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    deltas_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    tile_lists_ptr: tl.tensor,
    tile_counts_ptr: tl.tensor,
    query_grad_ptr: tl.tensor,
    logsumexps: Rows,
    scale: tl.tensor,
    q_len: tl.tensor,
    first_mask: tl.tensor,
    first_sequence: tl.tensor,
    first_tile: tl.tensor,
    chunk_tiles: tl.tensor,
    row_tiles: tl.tensor,
    key_tiles: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SHARING: tl.constexpr,
    D: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TF32_PRODUCTS: tl.constexpr,
) -> None:
    """Packed queries, packed keys, logsumexp, deltas (rows, heads), marks, tile lists -> query_grad (rows, heads, D),
    coefficients (sequences, chunk_tiles, key_tiles, 2, ROWS, KEY_TILE), of which it writes the listed tiles.

    In place of the coefficients it may store offsets, shifts (sequences, chunk_tiles, ROWS), from which they follow.
    """
    DTYPE: tl.constexpr = query_grad_ptr.dtype.element_ty
    sequence, row_tile = _own_tile(chunk_tiles)
    own, sequence, row_tile = sequence * chunk_tiles + row_tile, first_sequence + sequence, first_tile + row_tile
    position = row_tile * ROWS + tl.arange(0, ROWS)
    token, row, is_row = locate(first_mask.to(tl.int64) * SHARING + sequence, position, q_len, KV_HEADS, GROUP, GROUP)
    query, grad = query_desc.load([own * ROWS, 0]), grad_desc.load([own * ROWS, KEY_WIDTH])
    offsets, deltas = load_offsets(logsumexp_ptr, logsumexps, row, is_row), tl.load(deltas_ptr + row, is_row, 0.0)
    listed, choice = sequence // SHARING * row_tiles + row_tile, sequence // SHARING * q_len + token
    tile_lists_ptr += listed.to(tl.int64) * key_tiles
    marks_ptr += choice.to(tl.int64) * key_tiles * TILE_BITMASKS
    sums, shifts = tl.zeros((ROWS, KEY_WIDTH), tl.float32), -deltas * float32_from_bits(scale)
    shifts = tl.where(offsets == -float("inf"), 0.0, shifts)  # a logsumexp of -inf may get NaN as its gradient
    if offsets_ptr is not None:
        tl.store(offsets_ptr + own * ROWS + tl.arange(0, ROWS), offsets)
        tl.store(shifts_ptr + own * ROWS + tl.arange(0, ROWS), shifts)
    for step in pipelined_range(0, _steps(tile_counts_ptr + listed, KEYS), 1, flatten=False):
        first_key = _first_key(tile_lists_ptr, step, KEYS)
        marks, packed_row = load_marks(marks_ptr, first_key, KEYS), sequence * key_tiles * KEY_TILE + first_key
        key, value = key_desc.load([packed_row, 0]), value_desc.load([packed_row, KEY_WIDTH])
        scores = dot_accumulate(tl.zeros((ROWS, KEYS), tl.float32), query, key.T, TF32_PRODUCTS)
        probs = where_compared(marks, "ne", 0, probs_from(scores, scale, offsets[:, None]), 0.0)
        if coefficients_ptr is not None:
            first_row = (own * key_tiles + first_key // KEY_TILE).to(tl.int64) * (2 * ROWS)
            pointers = coefficients_ptr + first_row * KEY_TILE + first_key % KEY_TILE + tl.arange(0, ROWS) * KEY_TILE
            store_in_held_order(pointers + ROWS * KEY_TILE, convert(probs, DTYPE))
        of_probs = dot_accumulate(tl.zeros((ROWS, KEYS), tl.float32), grad, value.T, TF32_PRODUCTS)
        of_scores = convert(probs * fma(of_probs, float32_from_bits(scale), shifts[:, None]), DTYPE)
        if coefficients_ptr is not None:
            store_in_held_order(pointers, of_scores)
        sums = dot_accumulate(sums, of_scores, key, TF32_PRODUCTS)
    store_rows(query_grad_ptr, row[:, None], is_row[:, None], sums, D)
