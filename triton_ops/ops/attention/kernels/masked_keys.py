"""The gradients of the keys and the values under a bitmask. See `key_gradients.py` for the coefficients and the totals.

A program keeps the sums of some keys, and walks the row tiles that have a mark in their key tile.
"""

import triton
import triton.language as tl

from triton_ops.device.conversion import convert, float32_from_bits
from triton_ops.device.layout import held_order
from triton_ops.device.portable import dot_accumulate, fma, pipelined_range, where_compared
from triton_ops.ops.attention.kernels.choices import KEY_TILE
from triton_ops.ops.attention.kernels.masked import load_marks
from triton_ops.ops.attention.kernels.softmax import probs_from
from triton_ops.ops.attention.kernels.tiles import TILE_BITMASKS


@triton.jit
def _list_row_tiles(
    flags_ptr: tl.tensor, row_list_ptr: tl.tensor, own: tl.tensor, chunk_tiles: tl.tensor, key_tiles: tl.tensor
) -> tl.tensor:
    """Lists and counts the row tiles with a mark in a key tile, so that the loop over them needs no branch."""
    done, listed = 0, 0
    while done < chunk_tiles:
        tile = done + tl.arange(0, 256)
        flags = tl.load(flags_ptr + tile.to(tl.int64) * key_tiles, tile < chunk_tiles, other=0).to(tl.int32)
        tl.store(row_list_ptr + listed + tl.cumsum(flags) - 1, own * chunk_tiles + tile, flags != 0)
        done, listed = done + 256, listed + tl.sum(flags)
    tl.debug_barrier()
    return listed


@triton.jit
def tile_totals_kernel(
    factors_desc: tl.tensor_descriptor,
    coefficients_desc: tl.tensor_descriptor,
    flags_ptr: tl.tensor,
    row_lists_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    n: tl.tensor,
    first_sequence: tl.tensor,
    first_tile: tl.tensor,
    chunk_tiles: tl.tensor,
    row_tiles: tl.tensor,
    key_tiles: tl.tensor,
    SHARING: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TF32_PRODUCTS: tl.constexpr,
) -> None:
    """Packed queries, coefficients (sequences, chunk_tiles, key_tiles, 2, ROWS, KEY_TILE), flags -> totals.

    A program takes a tile of columns of one key tile. row_lists (programs, chunk_tiles) is its scratch memory.
    """
    STEP: tl.constexpr = factors_desc.block_shape[0]
    WIDTH: tl.constexpr = factors_desc.block_shape[1]
    COLUMN_TILES: tl.constexpr = (KEY_WIDTH + VALUE_WIDTH) // WIDTH
    sequences, column = tl.num_programs(0) // (key_tiles * COLUMN_TILES), tl.program_id(0) % COLUMN_TILES * WIDTH
    own, key_tile = tl.program_id(0) // COLUMN_TILES % sequences, tl.program_id(0) // COLUMN_TILES // sequences
    sequence, row_lists_ptr = first_sequence + own, row_lists_ptr + tl.program_id(0).to(tl.int64) * chunk_tiles
    flags_ptr += ((sequence // SHARING).to(tl.int64) * row_tiles + first_tile) * key_tiles + key_tile
    listed = _list_row_tiles(flags_ptr, row_lists_ptr, own, chunk_tiles, key_tiles)
    if listed > 0:
        key = key_tile * KEY_TILE + held_order(tl.arange(0, KEY_TILE))[:, None]  # as the coefficients were stored
        half = (column >= KEY_WIDTH).to(tl.int32)
        pointers = totals_ptr + (sequence.to(tl.int64) * n + key) * (KEY_WIDTH + VALUE_WIDTH) + column
        sums = tl.load(pointers + tl.arange(0, WIDTH)[None, :], key < n, other=0.0)
        for step in pipelined_range(0, listed * (ROWS // STEP), 1, flatten=False):
            row_tile, offset = tl.load(row_lists_ptr + step // (ROWS // STEP)), step % (ROWS // STEP) * STEP
            coefficients = coefficients_desc.load([((row_tile * key_tiles + key_tile) * 2 + half) * ROWS + offset, 0])
            sums = dot_accumulate(
                sums, coefficients.T, factors_desc.load([row_tile * ROWS + offset, column]), TF32_PRODUCTS
            )
        tl.debug_barrier()  # several threads may hold one element
        tl.store(pointers + tl.arange(0, WIDTH)[None, :], sums, key < n)


@triton.jit
def _add_to_totals(totals_ptr: tl.tensor, is_key: tl.tensor, sums: tl.tensor) -> None:
    pointers = totals_ptr + tl.arange(0, sums.shape[1])[None, :]
    sums += tl.load(pointers, is_key)
    tl.debug_barrier()  # several threads may hold one element
    tl.store(pointers, sums, is_key)


@triton.jit
def recomputed_totals_kernel(
    query_desc: tl.tensor_descriptor,
    grad_desc: tl.tensor_descriptor,
    key_desc: tl.tensor_descriptor,
    value_desc: tl.tensor_descriptor,
    offsets_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    row_lists_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    scale: tl.tensor,
    n: tl.tensor,
    q_len: tl.tensor,
    first_sequence: tl.tensor,
    first_tile: tl.tensor,
    chunk_tiles: tl.tensor,
    row_tiles: tl.tensor,
    key_tiles: tl.tensor,
    GROUP: tl.constexpr,
    SHARING: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Packed queries, packed keys, offsets, shifts (sequences, chunk_tiles, ROWS), marks, flags -> totals.

    Is `tile_totals_kernel` for narrow heads, whose coefficients take less time to compute again than to store and load.
    """
    STEP: tl.constexpr = query_desc.block_shape[0]
    KEYS: tl.constexpr = key_desc.block_shape[0]
    KEY_WIDTH: tl.constexpr = key_desc.block_shape[1]
    VALUE_WIDTH: tl.constexpr = value_desc.block_shape[1]
    sequences = tl.num_programs(0) // (key_tiles * (KEY_TILE // KEYS))
    own, first_key = tl.program_id(0) % sequences, tl.program_id(0) // sequences * KEYS
    sequence, row_lists_ptr = first_sequence + own, row_lists_ptr + tl.program_id(0).to(tl.int64) * chunk_tiles
    mask = (sequence // SHARING).to(tl.int64)
    flags_ptr += (mask * row_tiles + first_tile) * key_tiles + first_key // KEY_TILE
    listed = _list_row_tiles(flags_ptr, row_lists_ptr, own, chunk_tiles, key_tiles)
    if listed > 0:
        packed_row = sequence * key_tiles * KEY_TILE + first_key
        key, value = key_desc.load([packed_row, 0]), value_desc.load([packed_row, KEY_WIDTH])
        of_keys, of_values = tl.zeros((KEYS, KEY_WIDTH), tl.float32), tl.zeros((KEYS, VALUE_WIDTH), tl.float32)
        marks_ptr += mask * q_len * key_tiles * TILE_BITMASKS
        for step in pipelined_range(0, listed * (ROWS // STEP), 1, flatten=False):
            first = tl.load(row_lists_ptr + step // (ROWS // STEP)) * ROWS + step % (ROWS // STEP) * STEP
            query, grad = query_desc.load([first, 0]), grad_desc.load([first, KEY_WIDTH])
            row = first + tl.arange(0, STEP)
            token = tl.minimum((row + (first_tile - own * chunk_tiles) * ROWS) // GROUP, q_len - 1)
            offsets, shifts = tl.load(offsets_ptr + row), tl.load(shifts_ptr + row)
            marks = load_marks(marks_ptr + token.to(tl.int64) * key_tiles * TILE_BITMASKS, first_key, KEYS)
            scores = dot_accumulate(tl.zeros((STEP, KEYS), tl.float32), query, key.T)
            of_probs = dot_accumulate(tl.zeros((STEP, KEYS), tl.float32), grad, value.T)
            probs = where_compared(marks, "ne", 0, probs_from(scores, scale, offsets[:, None]), 0.0)
            of_scores = probs * fma(of_probs, float32_from_bits(scale), shifts[:, None])
            of_values = dot_accumulate(of_values, convert(probs, key.dtype).T, grad)
            of_keys = dot_accumulate(of_keys, convert(of_scores, key.dtype).T, query)
        position = first_key + tl.arange(0, KEYS)[:, None]
        row_starts = totals_ptr + (sequence.to(tl.int64) * n + position) * (KEY_WIDTH + VALUE_WIDTH)
        _add_to_totals(row_starts, position < n, of_keys)
        _add_to_totals(row_starts + KEY_WIDTH, position < n, of_values)
