"""The interpolation that follows a quantile's selection."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device import portable
from triton_ops.device.conversion import convert
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import at, start_of, tile_positions
from triton_ops.ops.thresholds.kernels.ranks import rank_and_weight


@triton.jit
def _lerp(low: tl.tensor, high: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """Is torch's `lerp`, except where the distance is not finite and torch's gives NaN."""
    distance, is_near_low = high - low, weight < 0.5
    between = portable.fma(tl.where(is_near_low, weight, weight - 1), distance, tl.where(is_near_low, low, high))
    far = tl.where(weight == 0, low, (1 - weight) * low + weight * high)
    return tl.where(tl.abs(distance) < float("inf"), between, far)


@triton.jit
def interpolate_kernel(
    input_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    values_ptr: tl.tensor,
    qs_ptr: tl.tensor,
    numbers_ptr: tl.tensor,
    result_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    q: tl.tensor,
    src: Rows,
    qs: Rows,
    counts: Rows,
    found: Rows,
    dst: Rows,
    PAIR: tl.constexpr,
    METHOD: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """input (rows, n), indices (rows, count * (1 + PAIR)) -> values of that shape, result (rows, count).

    Reading the values here holds up no selection. Without qs (count,), the one `q` is the bits of a float64. Any
    numbers (rows,) are also copied to counts (rows, 1), which has the result's layout.
    """
    pdl_wait()
    DTYPE: tl.constexpr = result_ptr.dtype.element_ty
    WIDE: tl.constexpr = tl.float64 if DTYPE == tl.float64 else tl.float32
    row, number = tile_positions(dst, ROWS, WIDTH)
    exists = (row < dst.total) & (number < dst.length)
    n = src.length if numbers_ptr is None else tl.load(numbers_ptr + row, row < dst.total)
    if numbers_ptr is not None:
        tl.store(start_of(counts_ptr, counts, row) + 0 * number, n, exists & (number == 0))
    weights = rank_and_weight(q, qs_ptr, qs, row, number, n, METHOD)[1] + tl.zeros(exists.shape, tl.float64)
    elements: tl.tuple = ()
    for each in tl.static_range(1 + PAIR):
        column = tl.load(at(start_of(indices_ptr, found, row), found, number * (1 + PAIR) + each), exists)
        elements += (tl.load(at(start_of(input_ptr, src, row), src, column), exists),)
    for each in tl.static_range(1 + PAIR):
        tl.store(at(start_of(values_ptr, found, row), found, number * (1 + PAIR) + each), elements[each], exists)
    low = convert(elements[0], WIDE)
    if PAIR:
        result = _lerp(low, convert(elements[1], WIDE), weights.to(WIDE))
    else:
        result = tl.where(weights == weights, low, float("nan"))
    tl.store(at(start_of(result_ptr, dst, row), dst, number), convert(result, DTYPE), exists)
