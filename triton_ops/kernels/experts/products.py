"""Each run's rows times its expert's weight. A tile is a band's rows by a stripe of the result's columns.

The *hidden* rows are the gate's and the up projection's results, side by side. The *gated* rows are
`activation(gate) * up * scale`, where the scale is the router's weight. With it applied on that narrow side, the
backward pass needs none of the experts' outputs. In float16 that product could overflow where the result does not, so
there the gated rows are not `SCALED`, and the scale goes on the other side of the down projection.
"""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.elementwise.conversion import convert
from triton_ops.kernels.experts.activations import through_activation, value_and_slope
from triton_ops.kernels.experts.bands import band_at
from triton_ops.kernels.experts.tiles import halves, load_run, load_stack, sources_of, store_run, zero_sums
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.portable import add_product, pipelined_range
from triton_ops.kernels.rows import row_length
from triton_ops.kernels.sparse_products import load_factors
from triton_ops.kernels.tile_product import band_and_stripe


@triton.jit
def _tile_at(bands_ptr: tl.tensor, tile: tl.tensor, bands: tl.tensor, stripes: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its expert, its first row, the end of its rows, and its stripe."""
    band, stripe = band_and_stripe(tile, bands, stripes)
    expert, first, end = band_at(bands_ptr, band)
    return expert, first, end, stripe


@triton.jit
def _product(
    input: tl.tensor,
    sources_ptr: tl.tensor,
    weight: tl.tensor,
    src: Rows,
    table: Rows,
    height: tl.tensor,
    place: tl.tuple,
    MATRICES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """An expert has so many `MATRICES`, which share the tile's columns. One wide product is faster than two."""
    expert, first, end, stripe = place
    COLUMNS: tl.constexpr = TILE.columns // MATRICES
    sources, total = sources_of(sources_ptr, first, end, TILE.rows), zero_sums(TILE.rows, TILE.columns)
    for step in range(STEPS):
        term, column = step * TILE.step, stripe * COLUMNS
        rows = load_run(input, src, sources, first, end, term, TILE.step)
        if TRANSPOSED:
            factors = load_stack(weight, table, height, expert, term, column, 1, TILE.step, COLUMNS)
        else:
            factors = load_stack(weight, table, height, expert * MATRICES, column, term, MATRICES, COLUMNS, TILE.step).T
        total = add_product(total, rows, factors, TILE.in_tf32)
    return total


@triton.jit
def _scales_of(scales_ptr: tl.tensor, first: tl.tensor, end: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    row = first + tl.arange(0, ROWS)
    return tl.load(scales_ptr + row, row < end, other=0.0)[:, None]


@triton.jit
def grouped_linear_kernel(
    input: tl.tensor,
    weight: tl.tensor,
    bias_ptr: tl.tensor,
    bands_ptr: tl.tensor,
    result: tl.tensor,
    src: Rows,
    table: Rows,
    biases: Rows,
    dst: Rows,
    height: tl.tensor,
    DTYPE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    await_previous_launch(LETS_NEXT_START=False)
    bands, stripes = tl.load(bands_ptr), tl.cdiv(dst.length, TILE.columns)
    for tile in pipelined_range(tl.program_id(0), bands * stripes, tl.num_programs(0), flatten=TILE.is_persistent):
        place = _tile_at(bands_ptr, tile, bands, stripes)
        total = _product(input, None, weight, src, table, height, place, 1, TRANSPOSED, STEPS, TILE)
        expert, first, end, stripe = place
        if bias_ptr is not None:
            columns = stripe * TILE.columns + tl.arange(0, TILE.columns)
            total += load_factors(bias_ptr, biases, expert, columns, columns >= 0, DTYPE)[None, :]
        store_run(result, dst, first, end, stripe * TILE.columns, total)


@triton.jit
def gate_kernel(
    input: tl.tensor,
    sources_ptr: tl.tensor,
    weight: tl.tensor,
    scales_ptr: tl.tensor,
    bands_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    gated_ptr: tl.tensor,
    src: Rows,
    table: Rows,
    half: Rows,
    dst: Rows,
    height: tl.tensor,
    ACTIVATION: tl.constexpr,
    SCALED: tl.constexpr,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The gated rows, and the hidden ones if they are wanted. `half` describes the gate's half of those."""
    await_previous_launch(LETS_NEXT_START=False)
    COLUMNS: tl.constexpr = TILE.columns // 2
    bands, stripes = tl.load(bands_ptr), tl.cdiv(dst.length, COLUMNS)
    if tl.program_id(0) < bands * stripes:
        place = _tile_at(bands_ptr, tl.program_id(0), bands, stripes)
        _, first, end, stripe = place
        scales = _scales_of(scales_ptr, first, end, TILE.rows) if SCALED else 1.0
        total = _product(input, sources_ptr, weight, src, table, height, place, 2, False, STEPS, TILE)
        gate, up = halves(convert(total, gated_ptr.dtype.element_ty))  # as the backward pass will find them
        if hidden_ptr is not None:
            store_run(hidden_ptr, half, first, end, stripe * COLUMNS, gate)
            store_run(hidden_ptr + row_length(half), half, first, end, stripe * COLUMNS, up)
        value, _ = value_and_slope(convert(gate, tl.float32), ACTIVATION)
        store_run(gated_ptr, dst, first, end, stripe * COLUMNS, value * convert(up, tl.float32) * scales)


@triton.jit
def gate_backward_kernel(
    input: tl.tensor,
    sources_ptr: tl.tensor,
    weight: tl.tensor,
    hidden_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bands_ptr: tl.tensor,
    hidden_grad_ptr: tl.tensor,
    gated_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    src: Rows,
    table: Rows,
    half: Rows,
    dst: Rows,
    height: tl.tensor,
    ACTIVATION: tl.constexpr,
    SCALED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The product is the gated rows' gradient. It gives the hidden rows' gradient, and a term of each scale's.

    The gated rows are made again too, for the gradient of the down projection.
    """
    await_previous_launch(LETS_NEXT_START=False)
    QUARTER: tl.constexpr = TILE.columns // 4
    bands, stripes = tl.load(bands_ptr), tl.cdiv(dst.length, TILE.columns)
    if tl.program_id(0) < bands * stripes:
        place = _tile_at(bands_ptr, tl.program_id(0), bands, stripes)
        _, first, end, stripe = place
        left, right = halves(
            _product(input, sources_ptr, weight, src, table, height, place, 1, TRANSPOSED, STEPS, TILE)
        )
        quarters = halves(left) + halves(right)  # the registers have no room for all of the hidden rows beside them
        row, scales = first + tl.arange(0, TILE.rows), _scales_of(scales_ptr, first, end, TILE.rows)
        terms = tl.zeros(row.shape, tl.float32)
        for at in tl.static_range(4):
            grad, column = quarters[at], stripe * TILE.columns + at * QUARTER
            gate = convert(load_run(hidden_ptr, half, row, first, end, column, QUARTER), tl.float32)
            up = convert(load_run(hidden_ptr + row_length(half), half, row, first, end, column, QUARTER), tl.float32)
            value, slope = value_and_slope(gate, ACTIVATION)
            if gated_ptr is not None:
                store_run(gated_ptr, dst, first, end, column, value * up * scales if SCALED else value * up)
            store_run(
                hidden_grad_ptr, half, first, end, column, through_activation(grad * scales * up, slope, ACTIVATION)
            )
            store_run(hidden_grad_ptr + row_length(half), half, first, end, column, grad * scales * value)
            terms += tl.sum(grad * (value * up), 1)
        if terms_ptr is not None:
            tl.store(terms_ptr + row.to(tl.int64) * stripes + stripe, terms, row < end)
