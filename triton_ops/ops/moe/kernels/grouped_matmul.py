"""The grouped GEMM, which multiplies each run's rows with its expert's weight, and its fused epilogues.

The *hidden* rows are the gate's and the up projection's results, side by side. Their gradient has the order of the
weight's rows, which may be `INTERLEAVED`. The *gated* rows are
`activation(gate) * up * scale`, where the scale is the router's weight. With it applied on that narrow side, the
backward pass needs none of the experts' outputs. In float16 that matmul could overflow where the result does not, so
there the gated rows are not `SCALED`, and the scale goes on the other side of the down projection.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.layout import halves
from triton_ops.device.matmul import swizzled_tile
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.portable import dot_accumulate, pipelined_range
from triton_ops.device.rows import load_factors, row_length
from triton_ops.ops.moe.kernels.activations import through_activation, through_limit, up_factor, value_and_slope
from triton_ops.ops.moe.kernels.row_tiles import row_tile_at
from triton_ops.ops.moe.kernels.tile_access import load_run, load_stack, sources_of, store_run, zero_sums


@triton.jit
def _tile_at(
    row_tiles_ptr: tl.tensor, tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Returns a tile's expert, its first row, the end of its rows, and its column tile."""
    row_tile, column_tile = swizzled_tile(tile, row_tiles, column_tiles)
    expert, first, end = row_tile_at(row_tiles_ptr, row_tile)
    return expert, first, end, column_tile


@triton.jit
def _matmul_tile(
    input: tl.tensor,
    sources_ptr: tl.tensor,
    weight: tl.tensor,
    src: Rows,
    table: Rows,
    height: tl.tensor,
    tile_at: tl.tuple,
    MATRICES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    K_STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Runs the GEMM's main loop. An expert's `MATRICES` share the tile, as one wide matmul beats two."""
    expert, first, end, column_tile = tile_at
    COLUMNS: tl.constexpr = TILE.columns // MATRICES
    sources, total = sources_of(sources_ptr, first, end, TILE.rows), zero_sums(TILE.rows, TILE.columns)
    for step in range(K_STEPS):
        term, column = step * TILE.block_k, column_tile * COLUMNS
        rows = load_run(input, src, sources, first, end, term, TILE.block_k)
        if TRANSPOSED:
            factors = load_stack(weight, table, height, expert, term, column, 1, TILE.block_k, COLUMNS)
        else:
            factors = load_stack(
                weight, table, height, expert * MATRICES, column, term, MATRICES, COLUMNS, TILE.block_k
            ).T
        total = dot_accumulate(total, rows, factors, TILE.in_tf32)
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
    scales_ptr: tl.tensor,
    row_tiles_ptr: tl.tensor,
    result: tl.tensor,
    src: Rows,
    table: Rows,
    biases: Rows,
    dst: Rows,
    height: tl.tensor,
    DTYPE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    K_STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """input (slots, K), weight (experts, N, K), bias (experts, N) -> result (slots, N).

    With scales (slots,), which the input has already been multiplied by, it multiplies the bias by them too.
    """
    pdl_wait(launch_dependents=False)
    row_tiles, column_tiles = tl.load(row_tiles_ptr), tl.cdiv(dst.length, TILE.columns)
    for tile in pipelined_range(
        tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=TILE.is_persistent
    ):
        tile_at = _tile_at(row_tiles_ptr, tile, row_tiles, column_tiles)
        total = _matmul_tile(input, None, weight, src, table, height, tile_at, 1, TRANSPOSED, K_STEPS, TILE)
        expert, first, end, column_tile = tile_at
        if bias_ptr is not None:
            columns = column_tile * TILE.columns + tl.arange(0, TILE.columns)
            bias = load_factors(bias_ptr, biases, expert, columns, columns >= 0, DTYPE)[None, :]
            total += bias if scales_ptr is None else bias * _scales_of(scales_ptr, first, end, TILE.rows)
        store_run(result, dst, first, end, column_tile * TILE.columns, total)


@triton.jit
def gate_kernel(
    input: tl.tensor,
    sources_ptr: tl.tensor,
    weight: tl.tensor,
    bias_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_tiles_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    gated_ptr: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    up_offset: tl.tensor,
    src: Rows,
    table: Rows,
    biases: Rows,
    half: Rows,
    dst: Rows,
    height: tl.tensor,
    ACTIVATION: tl.constexpr,
    SCALED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    K_STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """input (tokens or slots, d), weight (experts, 2 * inner, d) -> gated (slots, inner), hidden (slots, 2 * inner).

    The hidden rows are stored only if they are wanted. `half` describes the gate's half of them.
    """
    pdl_wait(launch_dependents=False)
    DTYPE: tl.constexpr = gated_ptr.dtype.element_ty
    COLUMNS: tl.constexpr = TILE.columns // 2
    MATRICES: tl.constexpr = 1 if INTERLEAVED else 2
    row_tiles, column_tiles = tl.load(row_tiles_ptr), tl.cdiv(dst.length, COLUMNS)
    if tl.program_id(0) < row_tiles * column_tiles:
        tile_at = _tile_at(row_tiles_ptr, tl.program_id(0), row_tiles, column_tiles)
        expert, first, end, column_tile = tile_at
        scales = _scales_of(scales_ptr, first, end, TILE.rows) if SCALED else 1.0
        total = _matmul_tile(
            input, sources_ptr, weight, src, table, height, tile_at, MATRICES, TRANSPOSED, K_STEPS, TILE
        )
        if bias_ptr is not None:
            lane, start = tl.arange(0, 2 * COLUMNS), column_tile * COLUMNS
            columns = 2 * start + lane if INTERLEAVED else start + lane % COLUMNS + lane // COLUMNS * dst.length
            total += load_factors(bias_ptr, biases, expert, columns, columns >= 0, DTYPE)[None, :]
        rounded = convert(total, DTYPE)  # as the backward pass will find them
        if INTERLEAVED:
            gate, up = tl.split(tl.reshape(rounded, (rounded.shape[0], COLUMNS, 2)))
        else:
            gate, up = halves(rounded)
        if hidden_ptr is not None:
            store_run(hidden_ptr, half, first, end, column_tile * COLUMNS, gate)
            store_run(hidden_ptr + row_length(half), half, first, end, column_tile * COLUMNS, up)
        value, _ = value_and_slope(convert(gate, tl.float32), limit, alpha, ACTIVATION)
        gated = value * up_factor(convert(up, tl.float32), limit, up_offset) * scales
        store_run(gated_ptr, dst, first, end, column_tile * COLUMNS, gated)


@triton.jit
def gate_backward_kernel(
    input: tl.tensor,
    sources_ptr: tl.tensor,
    weight: tl.tensor,
    hidden_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_tiles_ptr: tl.tensor,
    hidden_grad_ptr: tl.tensor,
    gated_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    up_offset: tl.tensor,
    src: Rows,
    table: Rows,
    half: Rows,
    hidden_grads: Rows,
    dst: Rows,
    height: tl.tensor,
    ACTIVATION: tl.constexpr,
    SCALED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PASSES_AT_LIMIT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    K_STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The gradient (tokens or slots, d), weight (experts, d, inner), hidden (slots, 2 * inner) -> hidden_grad.

    The matmul is the gated rows' gradient. It also gives terms (slots, column_tiles) of each scale's gradient, and
    makes gated (slots, inner) again for the gradient of the down projection.
    """
    pdl_wait(launch_dependents=False)
    QUARTER: tl.constexpr = TILE.columns // 4
    row_tiles, column_tiles = tl.load(row_tiles_ptr), tl.cdiv(dst.length, TILE.columns)
    if tl.program_id(0) < row_tiles * column_tiles:
        tile_at = _tile_at(row_tiles_ptr, tl.program_id(0), row_tiles, column_tiles)
        _, first, end, column_tile = tile_at
        left, right = halves(
            _matmul_tile(input, sources_ptr, weight, src, table, height, tile_at, 1, TRANSPOSED, K_STEPS, TILE)
        )
        quarters = halves(left) + halves(right)  # the registers have no space for all of the hidden rows beside them
        row, scales = first + tl.arange(0, TILE.rows), _scales_of(scales_ptr, first, end, TILE.rows)
        terms = tl.zeros(row.shape, tl.float32)
        for at in tl.static_range(4):
            grad, column = quarters[at], column_tile * TILE.columns + at * QUARTER
            gate = convert(load_run(hidden_ptr, half, row, first, end, column, QUARTER), tl.float32)
            up = convert(load_run(hidden_ptr + row_length(half), half, row, first, end, column, QUARTER), tl.float32)
            value, slope = value_and_slope(gate, limit, alpha, ACTIVATION)
            factor = up_factor(up, limit, up_offset)
            if gated_ptr is not None:
                store_run(gated_ptr, dst, first, end, column, value * factor * scales if SCALED else value * factor)
            of_gate = through_activation(grad * scales * factor, slope, ACTIVATION)
            of_gate = through_limit(of_gate, gate, limit, PASSES_AT_LIMIT)
            of_up = through_limit(grad * scales * value, tl.abs(up), limit, PASSES_AT_LIMIT)
            if INTERLEAVED:
                store_run(hidden_grad_ptr, hidden_grads, first, end, 2 * column, tl.interleave(of_gate, of_up))
            else:
                store_run(hidden_grad_ptr, half, first, end, column, of_gate)
                store_run(hidden_grad_ptr + row_length(half), half, first, end, column, of_up)
            terms += tl.sum(grad * (value * factor), 1)
        if terms_ptr is not None:
            tl.store(terms_ptr + row.to(tl.int64) * column_tiles + column_tile, terms, row < end)
