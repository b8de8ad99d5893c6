"""Log-probabilities at a few indices: the partials of `exponentials.py` for each row, then a gather."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels import portable
from triton_ops.kernels.elementwise.conversion import convert
from triton_ops.kernels.exponentials import capped, of_row, over_temperature, partials_of, store_partials, whole_row
from triton_ops.kernels.rows import (
    aligned_start,
    at,
    places_of,
    row_and_part,
    row_length,
    row_offset,
    start_of,
    widened,
)
from triton_ops.kernels.runs import load_indices, nan_from
from triton_ops.kernels.topk.loading import load_between, load_padded, rotated_spans
from triton_ops.kernels.topk.order import largest

LEAST_TEMPERATURE, MOST_TEMPERATURE = tl.constexpr(1e-30), tl.constexpr(1e30)  # so that the inverse is a float32


@triton.jit
def inverse_temperatures_kernel(
    temperatures_ptr: tl.tensor, inverses_ptr: tl.tensor, temperatures: Rows, BLOCK: tl.constexpr
) -> None:
    """The bits of each row's, or of NaN for one that is out of range."""
    row = widened(tl.program_id(0), temperatures.total) * BLOCK + tl.arange(0, BLOCK)
    temperature = convert(tl.load(start_of(temperatures_ptr, temperatures, row)), tl.float32)
    is_valid = (temperature >= LEAST_TEMPERATURE) & (temperature <= MOST_TEMPERATURE)
    inverse = tl.div_rn(tl.where(is_valid, 1.0, float("nan")), temperature)
    tl.store(inverses_ptr + row, inverse.to(tl.int32, bitcast=True), row < temperatures.total)


@triton.jit
def _load_unaligned(
    row_start: tl.tensor, src: Rows, start: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One span, rotated, and which of its places hold a logit."""
    origin, skew = aligned_start(row_start + start, src)
    places, end = tl.arange(0, BLOCK)[None, :], tl.minimum(src.length - start, BLOCK).to(tl.int32) + skew
    if (start > 0) & (end >= BLOCK):
        x = tl.load(origin + places)
    else:
        x = load_between(origin, src, places, True, skew, tl.minimum(end, BLOCK), False, largest())
    return rotated_spans(x, origin, src, skew, end)


@triton.jit
def partials_kernel(
    logits_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    src: Rows,
    parts: tl.tensor,
    segments: tl.tensor,
    blocks: tl.tensor,
    MOMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A program takes `blocks` spans of `ROWS` rows in turn. Top-k's kernels take the same partials on the way."""
    band, segment = row_and_part(segments)
    row = widened(band, src.total) * ROWS + tl.arange(0, ROWS)[:, None]
    inverse_temperature = of_row(inverse_temperature, row, src.total)
    span = widened(segment, src.length) * blocks
    last = tl.minimum(span + blocks - 1, (src.length - 1) // BLOCK)
    while span <= last:
        if VECTOR > 1 and ROWS == 1:
            x, exists = _load_unaligned(logits_ptr + row_offset(src, band), src, span * BLOCK, BLOCK)
        else:
            places = tl.arange(0, BLOCK)[None, :]
            exists = places < row_length(src) - span * BLOCK
            x = load_padded(at(start_of(logits_ptr, src, row), src, span * BLOCK), src, places, exists, largest())
        partials = partials_of(capped(x, exists, softcap), inverse_temperature, MOMENTS)
        store_partials(partials_ptr, row, span, parts, partials, row < src.total)
        span += 1


@triton.jit
def load_classes(
    indices_ptr: tl.tensor, chosen: Rows, row: tl.tensor, place: tl.tensor, classes: tl.tensor, ignore_index: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The indices, and which of them name a class that is not ignored."""
    exists = (row < chosen.total) & (place < chosen.length)
    index, is_class = load_indices(indices_ptr, chosen, row, place, exists, classes)
    if ignore_index is not None:
        is_class &= index != ignore_index
    return index, is_class


@triton.jit
def log_probs_kernel(
    logits_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    partials_ptr: tl.tensor,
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
    """Also stores each whole row's partial, its *normaliser*, which spares the backward pass a read of the logits.

    If `src` `IS_GATHERED`, it holds only the logits at the indices. `dst` has a length of at least 1.
    """
    row, place = places_of(dst, ROWS, WIDTH)
    index, is_class = load_classes(indices_ptr, chosen, row, place, classes, ignore_index)
    x = capped(
        tl.load(at(start_of(logits_ptr, src, row), src, place if IS_GATHERED else index), is_class), True, softcap
    )
    inverse_temperature = of_row(inverse_temperature, row, dst.total)
    own_row = tl.minimum(row, dst.total - 1)
    normaliser = whole_row(partials_ptr, own_row, parts, classes, inverse_temperature, MOMENTS, WIDTH)
    peak, total = normaliser[0], normaliser[1]
    log_total = portable.log(total)
    log_probs = over_temperature(x - peak, inverse_temperature) - log_total
    log_probs = tl.where(is_class, log_probs, nan_from(classes, index, float("-inf")))
    if ignore_index is not None:
        log_probs = tl.where(index == ignore_index, 0, log_probs)
    tl.store(at(start_of(log_probs_ptr, dst, row), dst, place), log_probs, (row < dst.total) & (place < chosen.length))

    offset, is_first = row_offset(stats, own_row), (row < dst.total) & (tl.min(place, 1, keep_dims=True) == 0)
    store_partials(normalisers_ptr, offset, 0, 1, normaliser, is_first)
    if MOMENTS >= 1:
        tl.store(entropy_ptr + offset, log_total + tl.div_rn(normaliser[2], total), is_first)
        tl.store(logsumexp_ptr + offset, over_temperature(peak, inverse_temperature) + log_total, is_first)
