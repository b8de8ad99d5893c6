"""Log-probabilities at a few indices: the partials of `device/softmax.py` for each row, then a gather."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device import portable, softmax
from triton_ops.device.conversion import convert
from triton_ops.device.rows import at, row_offset, start_of, tile_positions, widened
from triton_ops.device.runs import load_indices, nan_from
from triton_ops.device.softmax import LEAST_TEMPERATURE, MOST_TEMPERATURE


@triton.jit
def inverse_temperatures_kernel(
    temperatures_ptr: tl.tensor, inverses_ptr: tl.tensor, temperatures: Rows, BLOCK: tl.constexpr
) -> None:
    """temperatures (rows,) -> inverses (rows,), as a float32's bits. One that is out of range gives NaN."""
    row = widened(tl.program_id(0), temperatures.total) * BLOCK + tl.arange(0, BLOCK)
    temperature = convert(tl.load(start_of(temperatures_ptr, temperatures, row)), tl.float32)
    is_valid = (temperature >= LEAST_TEMPERATURE) & (temperature <= MOST_TEMPERATURE)
    inverse = tl.div_rn(tl.where(is_valid, 1.0, float("nan")), temperature)
    tl.store(inverses_ptr + row, inverse.to(tl.int32, bitcast=True), row < temperatures.total)


@triton.jit
def load_classes(
    indices_ptr: tl.tensor,
    chosen: Rows,
    row: tl.tensor,
    position: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The indices, and which of them name a class that is not ignored."""
    exists = (row < chosen.total) & (position < chosen.length)
    index, is_class = load_indices(indices_ptr, chosen, row, position, exists, classes)
    if ignore_index is not None:
        is_class &= index != ignore_index
    return index, is_class


@triton.jit
def log_probs_kernel(
    logits_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    count_ptr: tl.tensor,
    log_probs_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    ignore_index: tl.tensor,
    src: Rows,
    chosen: Rows,
    dst: Rows,
    stats: Rows,
    classes: tl.tensor,
    parts: tl.tensor,
    MOMENTS: tl.constexpr,
    IS_GATHERED: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """logits (rows, classes), indices (rows, k), partials (rows, parts, 2 + MOMENTS) -> log_probs (rows, k).

    It also stores normalisers (rows, 2 + MOMENTS), which spare the backward pass a read of the logits, and with a
    moment entropy, logsumexp (rows,). If `src` `IS_GATHERED`, it holds only the logits at the indices. `dst` has a
    length of at least 1. With `positions`, the partials are in their order, and an ignored row has none.
    """
    row, position = tile_positions(dst, ROWS, WIDTH)
    index, is_class = load_classes(indices_ptr, chosen, row, position, classes, ignore_index)
    x = softmax.capped(
        tl.load(at(start_of(logits_ptr, src, row), src, position if IS_GATHERED else index), is_class), True, softcap
    )
    inverse_temperature = softmax.of_row(inverse_temperature, row, dst.total)
    own_row = tl.minimum(row, dst.total - 1)
    of_partials = own_row if positions_ptr is None else tl.load(positions_ptr + own_row)
    normaliser = softmax.whole_row(partials_ptr, of_partials, parts, classes, inverse_temperature, MOMENTS, WIDTH)
    if positions_ptr is not None:
        counts = of_partials < tl.load(count_ptr)
        normaliser = tl.where(counts, normaliser[0], 0.0), tl.where(counts, normaliser[1], 1.0)
    peak, total = normaliser[0], normaliser[1]
    log_total = portable.log(total)
    log_probs = softmax.over_temperature(x - peak, inverse_temperature) - log_total
    log_probs = tl.where(is_class, log_probs, nan_from(classes, index, float("-inf")))
    if ignore_index is not None:
        log_probs = tl.where(index == ignore_index, 0, log_probs)
    tl.store(
        at(start_of(log_probs_ptr, dst, row), dst, position), log_probs, (row < dst.total) & (position < chosen.length)
    )

    offset, is_first = row_offset(stats, own_row), (row < dst.total) & (tl.min(position, 1, keep_dims=True) == 0)
    softmax.store_partials(normalisers_ptr, offset, 0, 1, normaliser, is_first)
    if MOMENTS >= 1:
        tl.store(entropy_ptr + offset, log_total + tl.div_rn(normaliser[2], total), is_first)
        tl.store(logsumexp_ptr + offset, softmax.over_temperature(peak, inverse_temperature) + log_total, is_first)
