"""A product of 16-bit floats whose scores are used while they are in registers, and never stored.

Other kernels compute a few of those scores again, and get the same bits. That is because all start from zero and add
the same steps of `STEP` columns in the same order with the same instruction, whose result for one score does not depend
on the rest of the tile.
"""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.elementwise.conversion import convert
from triton_ops.kernels.exponentials import capped, of_row, partials_below, store_partials
from triton_ops.kernels.portable import add_product, pipelined_range, rounded_to_half
from triton_ops.kernels.sparse_products import load_factors
from triton_ops.kernels.target import has_tensor_memory
from triton_ops.kernels.topk.order import best_float, worst_value

STEP = tl.constexpr(64)
_BANDS_TOGETHER = tl.constexpr(16)  # they share each tile of the weight while it is in the L2 cache
_FOLDED = tl.constexpr(8)  # each four threads of the instruction share this many neighbouring columns


@triton.jit
def band_and_stripe(tile: tl.tensor, bands: tl.tensor, stripes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile's band of rows and its stripe of columns."""
    return tl.swizzle2d(tile // stripes, tile % stripes, bands, stripes, _BANDS_TOGETHER)


@triton.jit
def tile_product(
    input_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    band: tl.tensor,
    stripe: tl.tensor,
    STEPS: tl.constexpr,
) -> tl.tensor:
    """The products in one tile. A descriptor pads with zeros."""
    ROWS: tl.constexpr = input_tiles.block_shape[0]
    COLUMNS: tl.constexpr = weight_tiles.block_shape[0]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        weight = weight_tiles.load([stripe * COLUMNS, step * STEP])
        total = add_product(total, input_tiles.load([band * ROWS, step * STEP]), weight.T)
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
    """From the products with the table's rows from `first` on. Past its end they are the worst, and lose every tie."""
    index = first + tl.arange(0, total.shape[1])
    if bias_ptr is not None:
        # Loaded with two axes, the bias would impose its layout on the whole tile, through shared memory.
        total += load_factors(bias_ptr, biases, tl.zeros_like(first), index, index >= 0, DTYPE)[None, :]
    return tl.where(index[None, :] < biases.length, total, worst_value(tl.float32, ORDER)) if IS_RAGGED else total


@triton.jit
def inverse_temperatures_of(inverse_temperature: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """For a tile. They are loaded with one axis, as the bias is."""
    if inverse_temperature.dtype.is_ptr():
        return of_row(inverse_temperature, row, rows)[:, None]
    else:
        return inverse_temperature


@triton.jit
def reduce_scores_kernel(
    input_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    bias_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    biases: Rows,
    rows: tl.tensor,
    stripes: tl.tensor,
    parts: tl.tensor,
    ORDER: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    MOMENTS: tl.constexpr,
    STEPS: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Stores the best score of each chunk, a softmax's partial of each stripe's rounded scores, or both.

    Each program takes many tiles, and loads the next while it reduces the last. A row of results has room for `parts`
    stripes.
    """
    DTYPE: tl.constexpr = input_tiles.dtype
    bands = tl.cdiv(rows, ROWS)
    for tile in pipelined_range(tl.program_id(0), bands * stripes, tl.num_programs(0), flatten=True):
        band, stripe = band_and_stripe(tile, bands, stripes)
        total = tile_product(input_tiles, weight_tiles, band, stripe, STEPS)
        scores = scores_from(total, bias_ptr, biases, stripe * COLUMNS, DTYPE, ORDER, IS_RAGGED)
        if maxima_ptr is not None:
            best = best_float(tl.reshape(scores, (ROWS, COLUMNS // CHUNK, CHUNK)), 2, ORDER)
            row = band * ROWS + tl.arange(0, ROWS)[:, None]
            place = (row.to(tl.int64) * parts + stripe) * best.shape[1] + tl.arange(0, best.shape[1])[None, :]
            tl.store(maxima_ptr + place, convert(best, DTYPE), row < rows)
        if partials_ptr is not None:
            own = band * ROWS + tl.arange(0, ROWS)
            exists = (stripe * COLUMNS + tl.arange(0, COLUMNS) < biases.length)[None, :] if IS_RAGGED else True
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
            store_partials(partials_ptr, own[:, None], stripe, parts, partials, own[:, None] < rows)
