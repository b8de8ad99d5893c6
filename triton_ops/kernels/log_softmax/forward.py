"""Log-probabilities at a few indices: the partials of `exponentials.py` for each row, then a gather."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels import portable
from triton_ops.kernels.elementwise.conversion import convert
from triton_ops.kernels.exponentials import exponential, merged, over_temperature, partial_of, store_partial
from triton_ops.kernels.rows import at, places_of, start_of
from triton_ops.kernels.segment import edges_of, segment_of
from triton_ops.kernels.topk.loading import load_padded
from triton_ops.kernels.topk.order import largest


@triton.jit
def partials_kernel(
    logits_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    src: Rows,
    segments: tl.tensor,
    blocks: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A partial for each segment. Top-k's kernels take them on the way, and so need none of this."""
    segment = segment_of(logits_ptr, src, segments, blocks, ROWS, BLOCK, VECTOR)
    peak, total = tl.full((ROWS, 1), float("-inf"), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    if VECTOR > 1:
        columns, mask = edges_of(segment, src, segments, VECTOR)
        peak, total = partial_of(load_padded(segment.row_start, src, columns, mask, largest()), inverse_temperature, 0)
    done = 0
    while done < segment.longest:
        places = done + tl.arange(0, BLOCK)[None, :]
        x = load_padded(segment.origin, src, places, places < segment.length, largest())
        peak, total = merged((peak, total), partial_of(x, inverse_temperature, 0), inverse_temperature)
        done += BLOCK
    part = segment.row.to(tl.int64) * segments + segment.number
    store_partial(partials_ptr, part, (peak, total), segment.row < src.total)


@triton.jit
def _whole_row(
    partials_ptr: tl.tensor, row: tl.tensor, parts: tl.tensor, inverse_temperature: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The partial of all of each row, or two NaNs if it holds NaN or +inf."""
    peaks, totals = tl.full((row.numel, WIDTH), float("-inf"), tl.float32), tl.zeros((row.numel, WIDTH), tl.float32)
    done = 0
    while done < parts:
        part = done + tl.arange(0, WIDTH)[None, :]
        peak_ptr = partials_ptr + 2 * (row.to(tl.int64) * parts + part)
        partial = tl.load(peak_ptr, part < parts, other=float("-inf")), tl.load(peak_ptr + 1, part < parts, other=0)
        peaks, totals = merged((peaks, totals), partial, inverse_temperature)
        done += WIDTH
    peak = tl.max(peaks, 1, keep_dims=True)
    total = tl.sum(totals * exponential(peaks, peak, inverse_temperature), 1, keep_dims=True)
    return tl.where(total >= 0, peak, float("nan")), tl.where(total >= 0, total, float("nan"))


@triton.jit
def load_indices(
    indices_ptr: tl.tensor, chosen: Rows, row: tl.tensor, place: tl.tensor, classes: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The indices, and which of them name a class."""
    exists = (row < chosen.total) & (place < chosen.length)
    index = tl.load(at(start_of(indices_ptr, chosen, row), chosen, place), exists).to(tl.int64)
    return index, exists & (index >= 0) & (index < classes)


@triton.jit
def log_probs_kernel(
    logits_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    log_probs_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    src: Rows,
    chosen: Rows,
    dst: Rows,
    normalisers: Rows,
    parts: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Also stores each whole row's partial, its *normaliser*, which spares the backward pass a read of the logits."""
    row, place = places_of(dst, ROWS, WIDTH)
    index, is_class = load_indices(indices_ptr, chosen, row, place, src.length)
    x = convert(tl.load(at(start_of(logits_ptr, src, row), src, index), is_class), tl.float32)
    peak, total = _whole_row(partials_ptr, tl.minimum(row, src.total - 1), parts, inverse_temperature, WIDTH)
    log_probs = tl.where(is_class, over_temperature(x - peak, inverse_temperature) - portable.log(total), float("-inf"))
    tl.store(at(start_of(log_probs_ptr, dst, row), dst, place), log_probs, (row < dst.total) & (place < dst.length))
    is_first = (row < dst.total) & (tl.min(place, 1, keep_dims=True) == 0)
    store_partial(start_of(normalisers_ptr, normalisers, row), tl.zeros_like(row), (peak, total), is_first)
