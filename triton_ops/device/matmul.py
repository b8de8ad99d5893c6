"""A GEMM of 16-bit floats, loaded by TMA, whose epilogue reduces the scores in registers and never stores them.

Other kernels compute a few of those scores again, and get the same bits. That is because all start from zero and add
the same steps of `BLOCK_K` columns in the same order with the same instruction, whose result for one score does not
depend on the rest of the tile.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.keys import best_float, worst_value
from triton_ops.device.portable import dot_accumulate, pipelined_range, rounded_to_half
from triton_ops.device.rows import load_factors
from triton_ops.device.softmax import capped, of_row, partials_below, store_partials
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
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    biases: Rows,
    rows: tl.tensor,
    column_tiles: tl.tensor,
    parts: tl.tensor,
    ORDER: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    MOMENTS: tl.constexpr,
    K_STEPS: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """input (rows, d), weight (n, d), bias (n,) -> maxima (rows, n / CHUNK), partials (rows, parts, 2 + MOMENTS).

    It stores the best score of each chunk, a softmax's partial of each column tile's rounded scores, or both. The
    kernel is persistent: each program takes many tiles, and loads the next while it reduces the last. A row of the
    results has space for `parts` column tiles.
    """
    DTYPE: tl.constexpr = input_desc.dtype
    row_tiles = tl.cdiv(rows, ROWS)
    for tile in pipelined_range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        row_tile, column_tile = swizzled_tile(tile, row_tiles, column_tiles)
        total = matmul_tile(input_desc, weight_desc, row_tile, column_tile, K_STEPS)
        scores = scores_from(total, bias_ptr, biases, column_tile * COLUMNS, DTYPE, ORDER, IS_RAGGED)
        if maxima_ptr is not None:
            best = best_float(tl.reshape(scores, (ROWS, COLUMNS // CHUNK, CHUNK)), 2, ORDER)
            row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
            position = (row.to(tl.int64) * parts + column_tile) * best.shape[1] + tl.arange(0, best.shape[1])[None, :]
            tl.store(maxima_ptr + position, convert(best, DTYPE), row < rows)
        if partials_ptr is not None:
            own = row_tile * ROWS + tl.arange(0, ROWS)
            exists = (column_tile * COLUMNS + tl.arange(0, COLUMNS) < biases.length)[None, :] if IS_RAGGED else True
            logits = capped(rounded_to_half(scores, DTYPE), exists, softcap)
            if softcap is not None:
                peak = best_float(logits, 1, ORDER)
            else:
                # Rounding keeps the order, so it can wait for the exponentials, which leave time for it. After a bias
                # or a mask, or in tensor memory, a peak from `best` would send the whole tile through shared memory.
                IS_PLAIN: tl.constexpr = bias_ptr is None and not IS_RAGGED and not has_tensor_memory()
                holds_peak = best if maxima_ptr is not None and IS_PLAIN else scores
                peak = rounded_to_half(best_float(holds_peak, 1, ORDER), DTYPE)
            inverse = inverse_temperatures_of(inverse_temperature, own, rows)
            partials = partials_below(peak[:, None], logits, inverse, MOMENTS, _FOLDED)
            store_partials(partials_ptr, own[:, None], column_tile, parts, partials, own[:, None] < rows)


@triton.constexpr_function
def is_tma_descriptor(matrix: tl.tensor) -> bool:
    return hasattr(matrix, "block_shape")
