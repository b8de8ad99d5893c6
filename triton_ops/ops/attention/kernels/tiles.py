"""What flash attention under a bitmask needs beforehand: the tiles in which anything is chosen, and clean keys.

The heads of one kv head, query by query, are the *rows* of its sequence. A *row tile* has `ROWS` of them, so it spans
only a few queries, and a *key tile* has `KEY_TILE` keys. A *mask* has the marks of one batch and one choice. It serves
`SHARING` sequences, which is one or those of all kv heads.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.rows import load_rows, row_offset
from triton_ops.ops.attention.kernels.choices import KEY_TILE

TILE_BITMASKS = tl.constexpr(KEY_TILE // 32)


@triton.jit
def list_tiles_kernel(
    marks_ptr: tl.tensor,
    used_ptr: tl.tensor,
    tile_lists_ptr: tl.tensor,
    tile_counts_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    q_len: tl.tensor,
    row_tiles: tl.tensor,
    key_tiles: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """marks (masks, q_len, key_tiles * 4) -> tile_lists, flags (masks, row_tiles, key_tiles), tile_counts (masks,
    row_tiles): the key tiles in which a row tile has a mark, as a list and as bools. With none, the list has tile 0.

    It also sets the bits of its marks in used (masks, key_tiles * 4), which starts as zeros.
    """
    own, row_tile = tl.program_id(0).to(tl.int64), tl.program_id(0) % row_tiles
    mask, bitmasks = own // row_tiles, key_tiles * TILE_BITMASKS
    end = tl.minimum(tl.cdiv((row_tile + 1) * ROWS, GROUP), q_len)
    done, listed = 0, 0
    while done < key_tiles:
        position = done * TILE_BITMASKS + tl.arange(0, TILES * TILE_BITMASKS)
        marks, first = tl.zeros((QUERIES, TILES * TILE_BITMASKS), tl.uint32), row_tile * ROWS // GROUP
        while first < end:
            query = first + tl.arange(0, QUERIES)[:, None]
            pointers = marks_ptr + (mask * q_len + query) * bitmasks + position[None, :]
            marks |= tl.load(pointers, (query < end) & (position[None, :] < bitmasks), other=0)
            first += QUERIES
        union = tl.reduce_or(marks, 0)
        tl.atomic_or(used_ptr + mask * bitmasks + position, union, union != 0, sem="relaxed")
        flags = tl.max(tl.reshape((union != 0).to(tl.int32), (TILES, TILE_BITMASKS)), 1)
        tile = done + tl.arange(0, TILES)
        tl.store(tile_lists_ptr + own * key_tiles + listed + tl.cumsum(flags) - 1, tile, flags != 0)
        if flags_ptr is not None:
            tl.store(flags_ptr + own * key_tiles + tile, flags, tile < key_tiles)
        done, listed = done + TILES, listed + tl.sum(flags)
    tl.store(tile_lists_ptr + own * key_tiles, 0, listed == 0)
    tl.store(tile_counts_ptr + own, tl.maximum(listed, 1))


@triton.jit
def pack_keys_kernel(
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    used_ptr: tl.tensor,
    packed_keys_ptr: tl.tensor,
    keys: Rows,
    key_sequences: Rows,
    values: Rows,
    value_sequences: Rows,
    first_mask: tl.tensor,
    key_tiles: tl.tensor,
    SHARING: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
) -> None:
    """key, value (batch, n, kv heads, d), used -> packed_keys (sequences, key_tiles * KEY_TILE, both widths).

    A key that no query uses becomes zeros, because a matmul would spread its NaN. A program copies 32 keys.
    """
    own, bitmasks, lane = tl.program_id(0).to(tl.int64), key_tiles * TILE_BITMASKS, tl.arange(0, 32)[:, None]
    sequence, position = own // bitmasks, own % bitmasks
    used = tl.load(used_ptr + sequence // SHARING * bitmasks + position)
    key, is_used = 32 * position + lane, (used >> lane.to(tl.uint32)) & 1 != 0
    packed_keys_ptr += (32 * own + lane) * (KEY_WIDTH + VALUE_WIDTH)
    sequence += first_mask.to(tl.int64) * SHARING
    columns = tl.arange(0, KEY_WIDTH)[None, :]
    tl.store(
        packed_keys_ptr + columns, load_rows(key_ptr + row_offset(key_sequences, sequence), keys, key, columns, is_used)
    )
    columns, value_ptr = tl.arange(0, VALUE_WIDTH)[None, :], value_ptr + row_offset(value_sequences, sequence)
    tl.store(packed_keys_ptr + KEY_WIDTH + columns, load_rows(value_ptr, values, key, columns, is_used))
