"""What a quantile adds to a selection: its position before it, and the interpolation after it."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device import portable
from triton_ops.device.conversion import convert
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import at, start_of, tile_positions


@triton.jit
def positions_kernel(
    qs_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    qs: Rows,
    n: tl.tensor,
    INTERPOLATION: tl.constexpr,
    IN_FLOAT32: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """qs (count,) -> ranks, weights (count,). The weight is that of the next rank, or NaN for a q outside [0, 1]."""
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    q = convert(tl.load(at(qs_ptr, qs, number), number < qs.length), tl.float32 if IN_FLOAT32 else tl.float64)
    is_valid = (q >= 0) & (q <= 1)
    position = (tl.where(is_valid, q, 0) * (n - 1).to(q.dtype)).to(tl.float64)
    below = position.to(tl.int64)
    weight = position - below.to(tl.float64)
    if INTERPOLATION == "midpoint":
        weight = tl.where(weight > 0, 0.5, weight)
    elif INTERPOLATION == "higher":
        below += (weight > 0).to(tl.int64)
    elif INTERPOLATION == "nearest":
        below += ((weight > 0.5) | ((weight == 0.5) & (below % 2 == 1))).to(tl.int64)
    tl.store(ranks_ptr + number, below + 1, number < qs.length)
    tl.store(weights_ptr + number, tl.where(is_valid, weight, float("nan")), number < qs.length)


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
    weights_ptr: tl.tensor,
    result_ptr: tl.tensor,
    weight: tl.tensor,
    src: Rows,
    found: Rows,
    dst: Rows,
    PAIR: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """input (rows, n), indices (rows, count * (1 + PAIR)) -> values of that shape, result (rows, count).

    Reading the values here holds up no selection. Without weights (count,), the one `weight` is the bits of a float64.
    """
    pdl_wait()
    DTYPE: tl.constexpr = result_ptr.dtype.element_ty
    WIDE: tl.constexpr = tl.float64 if DTYPE == tl.float64 else tl.float32
    row, number = tile_positions(dst, ROWS, WIDTH)
    exists = (row < dst.total) & (number < dst.length)
    if weights_ptr is None:
        weights = tl.zeros(number.shape, tl.float64) + weight.to(tl.int64).to(tl.float64, bitcast=True)
    else:
        weights = tl.load(weights_ptr + number, number < dst.length)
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
