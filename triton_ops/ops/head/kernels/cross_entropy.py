"""Each row's loss, and the coefficients of its gradient. With z for the logits after the softcap and the temperature,
w for the classes' weights, and s for the smoothing:

    loss = -(1 - s) * w[label] * log_prob + s / classes * sum(w * (logsumexp - z)) + z_loss * logsumexp ** 2

The gradient of z[c] is therefore a multiple of the softmax, a constant times w[c], and one more term at the label.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device import portable, softmax
from triton_ops.device.conversion import convert, float32_from_bits
from triton_ops.device.rows import load_rows, row_offset, start_of
from triton_ops.ops.head.kernels.backward import load_class_weights


@triton.jit
def _largest_weight(class_weights_ptr: tl.tensor, class_weights: Rows, BLOCK: tl.constexpr) -> tl.tensor:
    weights, done = tl.zeros((BLOCK,), tl.float32), tl.zeros((), tl.int64)
    while done < class_weights.length:
        own = tl.abs(load_class_weights(class_weights_ptr, class_weights, done + tl.arange(0, BLOCK)))
        weights, done = portable.maximum(weights, own, False), done + BLOCK
    return tl.max(weights)


@triton.jit
def _largest_inverse(
    inverses_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    rows: tl.tensor,
    chunk_rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the largest inverse temperature of the rows that count."""
    inverses, done = tl.zeros((BLOCK,), tl.float32), tl.zeros((), tl.int64)
    while done < rows:
        position = done + tl.arange(0, BLOCK)
        counts = position % chunk_rows < tl.load(counts_ptr + position // chunk_rows, position < rows, other=0)
        bits = tl.load(inverses_ptr + tl.load(sources_ptr + position, counts, other=0), counts, other=0)
        inverses, done = portable.maximum(inverses, float32_from_bits(bits), False), done + BLOCK
    return tl.max(inverses)


@triton.jit
def unit_kernel(
    class_weights_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    unit_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    label_smoothing: tl.tensor,
    z_loss: tl.tensor,
    class_weights: Rows,
    rows: tl.tensor,
    chunk_rows: tl.tensor,
    IS_FLOAT16: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finds the *unit* in which the logits' gradient is rounded and stored.

    Its mantissa is that of the label's term, which would otherwise have the same rounding error in every row. In
    float16 its exponent is the least that keeps every gradient below 2**15, because the loss scale comes too late.
    """
    if inverse_temperature.dtype.is_ptr():
        inverse = _largest_inverse(inverse_temperature, sources_ptr, counts_ptr, rows, chunk_rows, BLOCK)
    else:
        inverse = float32_from_bits(inverse_temperature)
    of_label = inverse if label_smoothing is None else inverse * (1 - float32_from_bits(label_smoothing))
    biased_exponent = 127
    if IS_FLOAT16:
        weight = 1.0 if class_weights_ptr is None else _largest_weight(class_weights_ptr, class_weights, BLOCK)
        if z_loss is not None:  # no logsumexp is further from 0 than the largest logit and the log of the classes
            largest = 65504.0 if softcap is None else tl.minimum(float32_from_bits(softcap), 65504.0)
            weight += 2 * float32_from_bits(z_loss) * (largest * inverse + 32)
        biased_exponent = tl.minimum(tl.maximum(((weight * inverse).to(tl.int32, bitcast=True) >> 23) - 14, 32), 222)
    tl.store(unit_ptr, float32_from_bits(of_label.to(tl.int32, bitcast=True) & 0x7FFFFF | biased_exponent << 23))


@triton.jit
def _weighted_gaps(
    logits_ptr: tl.tensor,
    src: Rows,
    position: tl.tensor,
    class_weights_ptr: tl.tensor,
    class_weights: Rows,
    classes: tl.tensor,
    peak: tl.tensor,
    softcap: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the sum of a row's distances from its `peak`, each times its class's weight, and that of the weights."""
    gaps, weights, done = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32), tl.zeros_like(classes)
    while done < classes:
        columns = done + tl.arange(0, BLOCK)
        x = softmax.capped(load_rows(logits_ptr, src, position, columns, True), True, softcap)
        own = tl.where(columns < classes, load_class_weights(class_weights_ptr, class_weights, columns), 0.0)
        gaps, weights, done = gaps + tl.where(columns < classes, own * (peak - x), 0.0), weights + own, done + BLOCK
    return tl.sum(gaps), tl.sum(weights)


@triton.jit
def losses_kernel(
    partials_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    class_weights_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    count_ptr: tl.tensor,
    unit_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    logit_sums_ptr: tl.tensor,
    label_weights_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    log_prob_grads_ptr: tl.tensor,
    grad_logit_sum_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    label_smoothing: tl.tensor,
    z_loss: tl.tensor,
    src: Rows,
    chosen: Rows,
    class_weights: Rows,
    classes: tl.tensor,
    parts: tl.tensor,
    HAS_SCORES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """partials (positions, parts, 2), target (rows,) -> losses, normalisers (rows, 2), and the other values of a row.

    A program takes one position. It reads logits (positions, classes) for the smoothing, and for the label's logit
    unless it `HAS_SCORES`. Labels that name no class become -1. The gradients are in multiples of the unit.
    """
    position = tl.program_id(0)
    row = tl.load(sources_ptr + position).to(tl.int64)
    zero = tl.zeros((), tl.float32)
    label, score, peak, total = tl.full((), -1, tl.int64), zero, zero, zero + 1
    loss, logit_sum, label_weight, of_log_prob, of_softmax, of_each = zero, zero, zero, zero, zero, zero
    if position < tl.load(count_ptr):
        inverse = softmax.of_row(inverse_temperature, row, chosen.total)
        whole = softmax.whole_row(partials_ptr, tl.full((1, 1), position, tl.int32), parts, classes, inverse, 0, 256)
        peak, total = tl.sum(whole[0]), tl.sum(whole[1])
        label = tl.load(start_of(target_ptr, chosen, row)).to(tl.int64)
        label = tl.where((label >= 0) & (label < classes), label, -1)
        score_ptr = scores_ptr + row if HAS_SCORES else logits_ptr + row_offset(src, position) + tl.maximum(label, 0)
        score = convert(tl.load(score_ptr), tl.float32)
        label_weight += load_class_weights(class_weights_ptr, class_weights, tl.maximum(label, 0))
        log_total, of_log_prob = portable.log(total), tl.where(label >= 0, -label_weight, float("nan"))
        log_prob = softmax.over_temperature(softmax.capped(score, True, softcap) - peak, inverse) - log_total
        if label_smoothing is not None:
            of_log_prob *= 1 - float32_from_bits(label_smoothing)
        loss, of_softmax = of_log_prob * log_prob, -of_log_prob
        if label_smoothing is not None:
            gaps, weights = _weighted_gaps(
                logits_ptr, src, position, class_weights_ptr, class_weights, classes, peak, softcap, BLOCK
            )
            of_each = -tl.div_rn(float32_from_bits(label_smoothing), classes.to(tl.float32))
            loss -= of_each * (softmax.over_temperature(gaps, inverse) + weights * log_total)
            of_softmax -= of_each * weights
            logit_sum = softmax.over_temperature(weights * peak - gaps, inverse)
        if z_loss is not None:
            logsumexp = softmax.over_temperature(peak, inverse) + log_total
            loss += float32_from_bits(z_loss) * logsumexp * logsumexp
            of_softmax += 2 * float32_from_bits(z_loss) * logsumexp
        of_softmax = tl.div_rn(softmax.over_temperature(of_softmax, inverse), total)
    tl.debug_barrier()  # every thread has read the score
    tl.store(scores_ptr + row, convert(score, scores_ptr.dtype.element_ty))
    tl.store(losses_ptr + row, loss)
    tl.store(normalisers_ptr + 2 * row, peak)
    tl.store(normalisers_ptr + 2 * row + 1, total)
    tl.store(label_weights_ptr + row, label_weight)
    if label_smoothing is not None:
        tl.store(logit_sums_ptr + row, logit_sum)
    if factors_ptr is not None:
        per_unit = tl.div_rn(1.0, tl.load(unit_ptr))
        tl.store(labels_ptr + row, label)
        tl.store(factors_ptr + row, of_softmax * per_unit)
        tl.store(log_prob_grads_ptr + row, of_log_prob * per_unit)
        if label_smoothing is not None:
            tl.store(grad_logit_sum_ptr + row, of_each * per_unit)


@triton.jit
def reduce_losses_kernel(
    losses_ptr: tl.tensor,
    label_weights_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    unit_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    divisor_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    rows: tl.tensor,
    REDUCTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """losses, label_weights (rows,) -> the loss, the divisor of a mean, and the scale of the stored gradients."""
    losses, weights, done = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64), tl.zeros((), tl.int64)
    while done < rows:
        row = done + tl.arange(0, BLOCK)
        losses += tl.load(losses_ptr + row, row < rows, other=0.0)
        weights += tl.load(label_weights_ptr + row, row < rows, other=0.0)
        done += BLOCK
    loss, divisor, scale = tl.sum(losses), tl.sum(weights), 1.0 if unit_ptr is None else tl.load(unit_ptr)
    if REDUCTION == "mean":  # with no row that counts, torch's loss is NaN and its gradients are 0
        loss, scale = loss / divisor, tl.where(tl.load(counts_ptr) > 0, scale / divisor, 0.0)
    if REDUCTION != "none":
        tl.store(loss_ptr, loss)
    tl.store(divisor_ptr, divisor)
    tl.store(scale_ptr, scale)
