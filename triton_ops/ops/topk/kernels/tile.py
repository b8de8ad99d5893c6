"""Tile: one program holds several short rows, and takes each row's best element k times."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.keys import best_key, order_bits
from triton_ops.device.layout import log2, pinned, spread
from triton_ops.device.loads import load_across, load_padded
from triton_ops.device.pdl import FEW_PROGRAMS, pdl_wait
from triton_ops.device.rounds import best_among, columns_of, missed_any, rank, tile_coordinates
from triton_ops.device.rows import Winners, readable_length, start_of, store_winners, widened
from triton_ops.device.softmax import capped, of_row, partials_of, store_partials
from triton_ops.ops.topk.kernels.finish import Source


@triton.jit
def _keys_of_chunks(x: tl.tensor, ORDER: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    if CHUNK == 1:
        return order_bits(x, ORDER)
    else:
        keys = best_key(tl.reshape(x, (x.numel // CHUNK, CHUNK)), 1, ORDER)
        return keys if x.dtype.primitive_bitwidth == 32 else keys.to(tl.uint16)


@triton.jit
def _load_chunks(chunks: tl.tensor, rows: Source, src: Rows, ORDER: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """Loads the chunks' elements, and returns them with their columns."""
    if CHUNK == 1:
        return load_padded(rows.start, src, chunks, chunks < rows.length, ORDER), chunks
    else:
        columns = chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
        return load_padded(rows.start[:, None], src, columns, columns < rows.length, ORDER), columns


@triton.jit
def _best_chunks(
    keys: tl.tensor,
    chunks: tl.tensor,
    k: tl.tensor,
    rows: Source,
    src: Rows,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """Loads the k best of the `chunks`, which may be single elements.

    Rounds on 32 bits cost a third of those on 64, but a 32-bit key leaves no space there for its column. So float32
    drops low bits, and its winners are a guess. Equal keys stay equal and are taken in column order; hence the guess is
    the right set unless a better key was left out. A tile that guessed wrong repeats the rounds on 64 bits. int32,
    whose values differ mostly in their low bits, starts there.
    """
    DTYPE: tl.constexpr = rows.start.dtype.element_ty
    LAST: tl.constexpr = BLOCK // CHUNK - 1
    if DTYPE == tl.float32:
        chosen = best_among(keys >> log2(LAST + 1), chunks, k, LAST, POSITIONS)
    elif DTYPE.primitive_bitwidth == 32:
        chosen = best_among(keys.to(tl.uint64), chunks, k, LAST, POSITIONS)
    else:
        chosen = best_among(keys, chunks, k, LAST, POSITIONS)
    x, columns = _load_chunks(chosen, rows, src, ORDER, CHUNK)
    if DTYPE == tl.float32:
        if missed_any(keys, tl.reshape(_keys_of_chunks(x, ORDER, CHUNK), (keys.shape[1], POSITIONS)), k):
            x, columns = _load_chunks(
                best_among(keys.to(tl.uint64), chunks, k, LAST, POSITIONS), rows, src, ORDER, CHUNK
            )
    return x, columns


@triton.jit
def tile_kernel(
    input_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    src: Rows,
    lengths: Rows,
    dst: Rows,
    ORDER: tl.constexpr,
    SORTED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    POSITIONS: tl.constexpr,
    SIDE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """input (rows, n) -> values, indices (rows, k), with `ROWS` rows a program.

    With a `CHUNK` above 1 it prunes as `prune_kernel` does: first the k best chunks, and then the k best in them.
    """
    IS_FOLLOWED: tl.constexpr = lengths_ptr is not None or partials_ptr is not None
    pdl_wait(launch_dependents=IS_FOLLOWED or tl.num_programs(0) <= FEW_PROGRAMS)
    k, first_row = dst.length, widened(tl.program_id(0), src.total) * ROWS

    if SIDE > 1:  # strided rows are read in vectors across the rows, and change threads in shared memory
        flat = tl.arange(0, BLOCK * ROWS // SIDE) * SIDE
        x = load_across(input_ptr, src, first_row + flat % ROWS, flat // ROWS, flat // ROWS < src.length, ORDER, SIDE)
        keys = spread(tl.permute(tl.reshape(order_bits(x, ORDER), (BLOCK // SPAN, SPAN, ROWS)), (0, 2, 1)))
        keys = pinned(tl.reshape(keys, (BLOCK // SPAN, ROWS, SPAN)))
    else:
        row, start, lane = tile_coordinates(ROWS, BLOCK, SPAN)
        column, length = start + lane, readable_length(src, lengths_ptr, lengths, first_row + row)
        x = load_padded(start_of(input_ptr, src, first_row + row), src, column, column < length, ORDER)
        if partials_ptr is not None:
            row = first_row + tl.arange(0, ROWS)[:, None]
            logits = tl.reshape(capped(x, column < length, softcap), (BLOCK // SPAN, ROWS, SPAN))
            partials = partials_of(logits, of_row(inverse_temperature, row, src.total))
            store_partials(partials_ptr, row, 0, 1, partials, row < src.total)
        keys = _keys_of_chunks(x, ORDER, CHUNK)
    keys = tl.reshape(keys, (BLOCK // SPAN, ROWS, SPAN // CHUNK))

    row, position = first_row + tl.arange(0, ROWS * POSITIONS) // POSITIONS, tl.arange(0, ROWS * POSITIONS) % POSITIONS
    rows = Source(start_of(input_ptr, src, row), readable_length(src, lengths_ptr, lengths, row), None)
    values, winners = _best_chunks(keys, columns_of(keys), k, rows, src, ORDER, BLOCK, POSITIONS, CHUNK)
    if CHUNK > 1:
        is_chosen = position[:, None] < k
        keys = tl.reshape(tl.where(is_chosen, order_bits(values, ORDER), 0), (1, ROWS, POSITIONS * CHUNK))
        columns = tl.reshape(tl.where(is_chosen, winners, BLOCK - 1), keys.shape)
        values, winners = _best_chunks(keys, columns, k, rows, src, ORDER, BLOCK, POSITIONS, 1)

    wanted = (row < src.total) & (position < k)
    if not SORTED:
        position = rank(-winners, k, POSITIONS)
    elif values.dtype == tl.float32:  # the guess may have the wrong order
        position = rank(order_bits(values, ORDER), k, POSITIONS)
    store_winners(Winners(values_ptr, indices_ptr, row), dst, position, values, winners, wanted)
