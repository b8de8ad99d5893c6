"""A GEMM of 16-bit floats, loaded by TMA, whose epilogue reduces the scores in registers and need not store them.

Other kernels compute a few of those scores again, and get the same bits. That is because all start from zero and add
the same steps of `BLOCK_K` columns in the same order with the same instruction, whose result for one score does not
depend on the rest of the tile.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.keys import best_float, by_value, worst_value
from triton_ops.device.layout import column_pieces
from triton_ops.device.portable import dot_accumulate, flushing_exp2, opaque, pipelined_range, rounded_to_half
from triton_ops.device.rows import load_factors
from triton_ops.device.softmax import capped, exponent_of, of_row, partials_below, peak_exponent, store_partials
from triton_ops.device.target import has_tensor_memory

BLOCK_K = tl.constexpr(64)
_GROUP_M = tl.constexpr(16)  # they share each tile of the weight while it is in the L2 cache
_FOLDED = tl.constexpr(8)  # each four threads of the instruction share this many neighbouring columns


@triton.jit
def swizzled_tile(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's row tile and column tile, in an order that suits the L2 cache."""
    return tl.swizzle2d(tile // column_tiles, tile % column_tiles, row_tiles, column_tiles, _GROUP_M)


@triton.jit
def matmul_tile(
    input_desc: tl.tensor_descriptor,
    weight_desc: tl.tensor_descriptor,
    row_tile: tl.tensor,
    column_tile: tl.tensor,
    K_STEPS: tl.constexpr,
) -> tl.tensor:
    """Computes one tile of `input @ weight.T`. TMA pads with zeros."""
    ROWS: tl.constexpr = input_desc.block_shape[0]
    COLUMNS: tl.constexpr = weight_desc.block_shape[0]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(K_STEPS):
        weight = weight_desc.load([column_tile * COLUMNS, step * BLOCK_K])
        total = dot_accumulate(total, input_desc.load([row_tile * ROWS, step * BLOCK_K]), weight.T)
    return total


@triton.jit
def scores_from(
    total: tl.tensor,
    bias_ptr: tl.tensor,
    biases: Rows,
    first: tl.tensor,
    DTYPE: tl.constexpr,
    ORDER: tl.constexpr,
    IS_RAGGED: tl.constexpr,
) -> tl.tensor:
    """Adds the bias to a tile whose columns start at `first`. Past the table's end, scores are the worst value."""
    index = first + tl.arange(0, total.shape[1])
    if bias_ptr is not None:
        # Loaded with two axes, the bias would impose its layout on the whole tile, through shared memory.
        total += load_factors(bias_ptr, biases, tl.zeros_like(first), index, index >= 0, DTYPE)[None, :]
    return tl.where(index[None, :] < biases.length, total, worst_value(tl.float32, ORDER)) if IS_RAGGED else total


@triton.jit
def as_logits(scores: tl.tensor, DTYPE: tl.constexpr, ROUNDS: tl.constexpr) -> tl.tensor:
    return rounded_to_half(scores, DTYPE) if ROUNDS else scores


@triton.jit
def store_tile(result_desc: tl.tensor_descriptor, top: tl.tensor, left: tl.tensor, x: tl.tensor) -> None:
    """Rounds a tile and stores it by TMA. It may go in pieces, which leaves more shared memory for the main loop."""
    WIDTH: tl.constexpr = result_desc.block_shape[1]
    pieces = column_pieces(x, WIDTH)
    for at in tl.static_range(len(pieces)):
        result_desc.store([top, left + at * WIDTH], convert(pieces[at], result_desc.dtype))


@triton.jit
def inverse_temperatures_of(inverse_temperature: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Loads those of a tile's rows. They are loaded with one axis, as the bias is."""
    if inverse_temperature.dtype.is_ptr():
        return of_row(inverse_temperature, row, rows)[:, None]
    else:
        return inverse_temperature


@triton.jit
def reduce_scores_kernel(
    input_desc: tl.tensor_descriptor,
    weight_desc: tl.tensor_descriptor,
    bias_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    count_ptr: tl.tensor,
    anchors_ptr: tl.tensor,
    stored_desc: tl.tensor_descriptor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    biases: Rows,
    rows: tl.tensor,
    column_tiles: tl.tensor,
    parts: tl.tensor,
    ORDER: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    MOMENTS: tl.constexpr,
    ROUNDS: tl.constexpr,
    K_STEPS: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """input (rows, d), weight (n, d), bias (n,) -> maxima (rows, n / CHUNK), partials (rows, parts, 2 + MOMENTS).

    It stores the best score of each chunk, a softmax's partial of each column tile's scores, or both. The
    kernel is persistent: each program takes many tiles, and loads the next while it reduces the last. A row of the
    results has space for `parts` column tiles. It `ROUNDS` the scores to the factors' dtype, or keeps them in float32.

    With a count, it stops after so many rows. Beside the partials it may write stored (rows, n): the scores, or with
    anchors (rows,) their exponentials, as `ops/head/kernels/exponentials.py` describes.
    """
    DTYPE: tl.constexpr = input_desc.dtype
    if count_ptr is not None:
        rows = tl.load(count_ptr)
    row_tiles = tl.cdiv(rows, ROWS)
    for tile in pipelined_range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        row_tile, column_tile = swizzled_tile(tile, row_tiles, column_tiles)
        own = row_tile * ROWS + tl.arange(0, ROWS)
        anchors = None if anchors_ptr is None else convert(tl.load(anchors_ptr + own, own < rows), tl.float32)
        total = matmul_tile(input_desc, weight_desc, row_tile, column_tile, K_STEPS)
        scores = scores_from(total, bias_ptr, biases, column_tile * COLUMNS, DTYPE, ORDER, IS_RAGGED)
        if maxima_ptr is not None:
            ranked = tl.abs(scores) if ORDER.by_abs else scores
            best = best_float(tl.reshape(ranked, (ROWS, COLUMNS // CHUNK, CHUNK)), 2, by_value(ORDER))
            row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
            position = (row.to(tl.int64) * parts + column_tile) * best.shape[1] + tl.arange(0, best.shape[1])[None, :]
            tl.store(maxima_ptr + position, convert(best, maxima_ptr.dtype.element_ty), row < rows)
        if partials_ptr is not None:
            exists = (column_tile * COLUMNS + tl.arange(0, COLUMNS) < biases.length)[None, :] if IS_RAGGED else True
            if stored_desc is not None and anchors_ptr is None:
                store_tile(stored_desc, row_tile * ROWS, column_tile * COLUMNS, scores)
            logits = capped(as_logits(scores, DTYPE, ROUNDS), exists, softcap)
            if softcap is not None:
                if IS_RAGGED and has_tensor_memory():  # or Triton 3.9 would take minutes to optimise this for a B200
                    logits = opaque(logits)
                peak = best_float(logits, 1, ORDER)
            else:
                # Rounding keeps the order, so it can wait for the exponentials, which leave time for it. After a bias
                # or a mask, or in tensor memory, a peak from `best` would send the whole tile through shared memory.
                IS_PLAIN: tl.constexpr = bias_ptr is None and not IS_RAGGED and not has_tensor_memory()
                holds_peak = best if maxima_ptr is not None and IS_PLAIN else scores
                peak = as_logits(best_float(holds_peak, 1, ORDER), DTYPE, ROUNDS)
            inverse = inverse_temperatures_of(inverse_temperature, own, rows)
            partials = partials_below(peak[:, None], logits, inverse, MOMENTS, _FOLDED)
            store_partials(partials_ptr, own[:, None], column_tile, parts, partials, own[:, None] < rows)
            if anchors is not None:  # the compiler finds these exponentials among those of the partials
                terms = flushing_exp2(exponent_of(logits, peak[:, None], inverse))
                terms *= flushing_exp2(peak_exponent(peak[:, None], anchors[:, None], inverse))
                store_tile(stored_desc, row_tile * ROWS, column_tile * COLUMNS, terms)


@triton.constexpr_function
def is_tma_descriptor(matrix: tl.tensor) -> bool:
    return hasattr(matrix, "block_shape")
