"""The second term of `backward.py` for the rows that count, as a matrix for the GEMMs of `matmuls.py`.

Its rows are in the order of their positions, and those that are ignored are zeros. See `counted.py`.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.matmul import BLOCK_K, as_logits, matmul_tile, scores_from, store_tile, swizzled_tile
from triton_ops.device.portable import pipelined_range
from triton_ops.device.rows import load_rows, row_length, row_offset, tile_positions
from triton_ops.ops.head.kernels.backward import load_class_weights, logit_gradient


@triton.jit
def _of_rows(values_ptr: tl.tensor, offsets: tl.tensor, counts: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Loads a column of values. Loaded with two axes, it would impose its layout on the whole tile."""
    return tl.load(values_ptr + offsets, counts, other)[:, None]


@triton.jit
def _inverses_of(inverse_temperature: tl.tensor, row: tl.tensor, counts: tl.tensor) -> tl.tensor:
    if inverse_temperature.dtype.is_ptr():
        return _of_rows(inverse_temperature, row, counts, 0x3F800000)
    else:
        return inverse_temperature


@triton.jit
def softmax_tiles_kernel(
    input_desc: tl.tensor_descriptor,
    weight_desc: tl.tensor_descriptor,
    result_desc: tl.tensor_descriptor,
    bias_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    count_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    grad_logit_sum_ptr: tl.tensor,
    class_weights_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    biases: Rows,
    normalisers: Rows,
    logit_sum_grads: Rows,
    class_weights: Rows,
    rows: tl.tensor,
    first_class: tl.tensor,
    column_tiles: tl.tensor,
    SKIPS: tl.constexpr,
    ROUNDS: tl.constexpr,
    K_STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """input (positions, d), weight (width, d), the rows' values -> result (positions, width), all matrices by TMA.

    It takes a slice of the classes, whose logits a GEMM computes again. It `SKIPS` the tiles in which no row counts.
    """
    DTYPE: tl.constexpr = input_desc.dtype
    count = tl.load(count_ptr)
    row_tiles = tl.cdiv(count if SKIPS else rows, ROWS)
    for tile in pipelined_range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        row_tile, column_tile = swizzled_tile(tile, row_tiles, column_tiles)
        position, first = row_tile * ROWS + tl.arange(0, ROWS), column_tile * COLUMNS
        counts = position < count
        row = tl.load(sources_ptr + position, counts, other=0)
        peak = _of_rows(normalisers_ptr, row_offset(normalisers, row), counts, float("inf"))
        factor, inverse = _of_rows(factors_ptr, row, counts, 0.0), _inverses_of(inverse_temperature, row, counts)
        slope = None if slopes_ptr is None else _of_rows(slopes_ptr, row, counts, 0.0)
        total = matmul_tile(input_desc, weight_desc, row_tile, column_tile, K_STEPS)  # which hides those loads
        x = as_logits(scores_from(total, bias_ptr, biases, first, DTYPE, None, False), DTYPE, ROUNDS)
        own = None
        if grad_logit_sum_ptr is not None:
            own = _of_rows(grad_logit_sum_ptr, row_offset(logit_sum_grads, row), counts, 0.0)
            if class_weights_ptr is not None:
                index = first_class + first + tl.arange(0, COLUMNS)
                own *= load_class_weights(class_weights_ptr, class_weights, index)[None, :]
        gradient = logit_gradient(x, own, peak, factor, slope, inverse, softcap, MAY_FLUSH=True)
        store_tile(result_desc, row_tile * ROWS, first, gradient)


@triton.jit
def softmax_rows_kernel(
    logits_ptr: tl.tensor,
    result_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    count_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    grad_logit_sum_ptr: tl.tensor,
    class_weights_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    log_prob_grads_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    src: Rows,
    dst: Rows,
    normalisers: Rows,
    logit_sum_grads: Rows,
    class_weights: Rows,
    first_class: tl.tensor,
    SKIPS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """logits (positions, width), the rows' values -> result (positions, width), which may be the same matrix.

    With labels (rows,) it adds the first term too. It `SKIPS` the ignored rows that no step of a GEMM reads.
    """
    position, columns = tile_positions(dst, ROWS, WIDTH)
    count = tl.load(count_ptr)
    if not SKIPS or tl.min(position) < tl.cdiv(count, BLOCK_K) * BLOCK_K:
        flat = tl.reshape(position, (ROWS,))
        counts = flat < count
        row = tl.load(sources_ptr + flat, counts, other=0)
        x = load_rows(logits_ptr, src, position, columns, position < count)
        peak = _of_rows(normalisers_ptr, row_offset(normalisers, row), counts, 0.0)
        factor, inverse = _of_rows(factors_ptr, row, counts, 0.0), _inverses_of(inverse_temperature, row, counts)
        slope = None if slopes_ptr is None else _of_rows(slopes_ptr, row, counts, 0.0)
        own = tl.zeros((ROWS, WIDTH), tl.float32)
        if labels_ptr is not None:
            own = tl.where(
                columns == _of_rows(labels_ptr, row, counts, 0), _of_rows(log_prob_grads_ptr, row, counts, 0.0), 0.0
            )
        if grad_logit_sum_ptr is not None:
            of_each = _of_rows(grad_logit_sum_ptr, row_offset(logit_sum_grads, row), counts, 0.0)
            own += of_each * load_class_weights(class_weights_ptr, class_weights, first_class + columns)
        gradient = tl.where(position < count, logit_gradient(x, own, peak, factor, slope, inverse, softcap), 0.0)
        pointers, exists = result_ptr + row_offset(dst, position) + columns, position < dst.total
        tl.store(pointers, convert(gradient, result_ptr.dtype.element_ty), exists & (columns < row_length(dst)))
