"""The kernels that only the linear log-softmax ops have. `tile_product.py` gives them their partials."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.elementwise.conversion import convert
from triton_ops.kernels.log_softmax.backward import logit_gradient
from triton_ops.kernels.portable import add_product, pipelined_range, rounded_to_half
from triton_ops.kernels.rows import load_rows, places_of, start_of
from triton_ops.kernels.runs import load_indices
from triton_ops.kernels.sparse_products import load_factors
from triton_ops.kernels.tile_product import STEP, band_and_stripe, inverse_temperatures_of, scores_from, tile_product


@triton.jit
def chosen_scores_kernel(
    input_ptr: tl.tensor,
    table_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    src: Rows,
    table: Rows,
    biases: Rows,
    chosen: Rows,
    STEPS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """The scores at the indices, or 0, as the diagonal of a small product.

    A plain sum could round to another 16-bit float than the one in the softmax's total, and give a probability above 1.
    """
    DTYPE: tl.constexpr = scores_ptr.dtype.element_ty
    lane = tl.arange(0, SLOTS)
    slot = tl.program_id(0).to(tl.int64) * SLOTS + lane
    row = slot // chosen.length
    index, is_class = load_indices(indices_ptr, chosen, row, slot % chosen.length, row < chosen.total, table.total)
    total = tl.zeros((SLOTS, SLOTS), tl.float32)
    for step in range(STEPS):
        columns = step * STEP + tl.arange(0, STEP)[None, :]
        weight = load_rows(table_ptr, table, index[:, None], columns, is_class[:, None])
        total = add_product(total, load_rows(input_ptr, src, row[:, None], columns, is_class[:, None]), weight.T)
    scores = tl.sum(tl.where(lane[:, None] == lane[None, :], total, 0), 1)
    if bias_ptr is not None:
        scores += load_factors(bias_ptr, biases, tl.zeros_like(row), index, is_class, DTYPE)
    tl.store(scores_ptr + slot, convert(scores, DTYPE), row < chosen.total)


@triton.jit
def at_indices_kernel(
    slice_ptr: tl.tensor,
    list_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    part: Rows,
    chosen: Rows,
    first: tl.tensor,
    SCATTERS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Copies from a slice of the classes from `first` on to a list with a place for each index, or `SCATTERS` back.

    The first slice also clears the places that are not its own, so that padding gets 0.
    """
    row, place = places_of(chosen, ROWS, WIDTH)
    exists = (row < chosen.total) & (place < chosen.length)
    index, is_before_end = load_indices(indices_ptr, chosen, row, place, exists, first.to(tl.int64) + part.length)
    is_inside, place_ptr = is_before_end & (index >= first), list_ptr + row.to(tl.int64) * chosen.length + place
    class_ptr = start_of(slice_ptr, part, row) + (index - first)
    if SCATTERS:
        tl.store(class_ptr, tl.load(place_ptr, is_inside), is_inside)
    else:
        is_cleared = exists & (tl.zeros_like(place) + first == 0)
        tl.store(place_ptr, tl.load(class_ptr, is_inside, other=0.0), is_inside | is_cleared)


@triton.jit
def softmax_tiles_kernel(
    input_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    result_tiles: tl.tensor_descriptor,
    bias_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    biases: Rows,
    normalisers: Rows,
    rows: tl.tensor,
    stripes: tl.tensor,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The second term of `backward.py` for a slice of the classes, from logits that are computed again."""
    DTYPE: tl.constexpr = input_tiles.dtype
    bands = tl.cdiv(rows, ROWS)
    for tile in pipelined_range(tl.program_id(0), bands * stripes, tl.num_programs(0), flatten=True):
        band, stripe = band_and_stripe(tile, bands, stripes)
        row = tl.minimum(band * ROWS + tl.arange(0, ROWS), rows - 1)
        peak, factor = (
            tl.load(start_of(normalisers_ptr, normalisers, row))[:, None],
            tl.load(factors_ptr + row)[:, None],
        )
        slope = None if slopes_ptr is None else tl.load(slopes_ptr + row)[:, None]
        inverse = inverse_temperatures_of(inverse_temperature, row, rows)
        total = tile_product(input_tiles, weight_tiles, band, stripe, STEPS)  # which hides the wait for those loads
        x = rounded_to_half(scores_from(total, bias_ptr, biases, stripe * COLUMNS, DTYPE, None, False), DTYPE)
        gradient = logit_gradient(x, None, peak, factor, slope, inverse, softcap, MAY_FLUSH=True)
        result_tiles.store([band * ROWS, stripe * COLUMNS], convert(gradient, DTYPE))
