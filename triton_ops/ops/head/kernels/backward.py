"""The gradient of log-probabilities at a few indices, and of their row's entropy and logsumexp:

    (the gradients at the class's own indices - softmax * the sum of the row's gradients) / temperature

logsumexp's gradient is taken off that sum, and the entropy's adds a multiple of the class's gap. So the second term
is exp(-gap) * (factor + slope * exponent), with one factor and one slope for a row. A softcap scales both terms.
Label smoothing needs the gradient of the *logit sum*, in which each class has a weight. That joins the second term.

The second term is written everywhere. The few classes that have a first term are then written again, whole, so each
element is rounded once and nothing is added atomically.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device import portable
from triton_ops.device.conversion import convert
from triton_ops.device.rows import at, load_rows, start_of, tile_positions, widened
from triton_ops.device.runs import nan_from
from triton_ops.device.softmax import LN_2, capped, exponent_of, finite, of_row, over_temperature, saturation
from triton_ops.ops.head.kernels.counted import index_counts
from triton_ops.ops.head.kernels.forward import load_classes

HAS_SLOPE, HAS_SOFTCAP = tl.constexpr(1), tl.constexpr(2)


@triton.jit
def factors_kernel(
    grad_ptr: tl.tensor,
    grad_entropy_ptr: tl.tensor,
    grad_logsumexp_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    ignore_index: tl.tensor,
    grads: Rows,
    entropy_grads: Rows,
    logsumexp_grads: Rows,
    chosen: Rows,
    normalisers: Rows,
    classes: tl.tensor,
    IS_PART: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """grad, indices (rows, k), normalisers (rows, 2 or 3), the stats' gradients (rows,) -> factors, slopes (rows,).

    If a row `IS_PART` of a longer one, an index of -1 names a class elsewhere, whose gradient counts. A row with
    nothing but padding and ignored indices gets a factor of 0, whatever it holds.
    """
    row = widened(tl.program_id(0), chosen.total) * ROWS + tl.arange(0, ROWS)[:, None]
    sums, done = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((), tl.int64)
    marks = tl.full((ROWS, WIDTH), grad_entropy_ptr is not None or grad_logsumexp_ptr is not None, tl.int32)
    while done < chosen.length:
        position = done + tl.arange(0, WIDTH)[None, :]
        index, _ = load_classes(indices_ptr, chosen, row, position, classes, ignore_index)
        counts = (row < chosen.total) & (position < chosen.length) & index_counts(index, ignore_index, -IS_PART)
        grad, marks = tl.load(at(start_of(grad_ptr, grads, row), grads, position), counts, other=0), marks | counts
        sums += nan_from(classes, index if ignore_index is None else tl.where(index == ignore_index, -1, index), grad)
        done += WIDTH
    normaliser_ptr = start_of(normalisers_ptr, normalisers, row)
    total, summed = tl.load(normaliser_ptr + normalisers.step).to(tl.float32), tl.sum(sums, 1, keep_dims=True)
    inverse_temperature = of_row(inverse_temperature, row, chosen.total)
    if grad_logsumexp_ptr is not None:
        summed -= tl.load(start_of(grad_logsumexp_ptr, logsumexp_grads, row))
    if grad_entropy_ptr is not None:
        of_entropy = tl.div_rn(tl.load(start_of(grad_entropy_ptr, entropy_grads, row)), total)
        summed += of_entropy * tl.load(normaliser_ptr + 2 * normalisers.step).to(tl.float32)
        tl.store(slopes_ptr + row, over_temperature(of_entropy, inverse_temperature) * -LN_2, row < chosen.total)
    factor = tl.div_rn(over_temperature(summed, inverse_temperature) * -1, total)
    tl.store(factors_ptr + row, tl.where(tl.max(marks, 1, keep_dims=True) > 0, factor, 0.0), row < chosen.total)


@triton.jit
def load_class_weights(class_weights_ptr: tl.tensor, class_weights: Rows, index: tl.tensor) -> tl.tensor:
    """Loads float32s, with zeros past the end. With no weights it gives 1."""
    if class_weights_ptr is None:
        return 1.0
    else:
        return convert(
            load_rows(class_weights_ptr, class_weights, tl.zeros((), tl.int32), index, index >= 0), tl.float32
        )


@triton.jit
def logit_gradient(
    x: tl.tensor,
    own: tl.tensor,
    peak: tl.tensor,
    factor: tl.tensor,
    slope: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    MAY_FLUSH: tl.constexpr = False,
) -> tl.tensor:
    """Returns the float32 gradient of the logits `x`. `own` is what does not go through the softmax, or None."""
    exponent = exponent_of(capped(x, True, softcap), peak, inverse_temperature)
    if slope is not None:
        factor += slope * finite(exponent)
    gradient = (portable.flushing_exp2(exponent) if MAY_FLUSH else tl.exp2(exponent)) * factor
    if own is not None:
        gradient = over_temperature(own, inverse_temperature) + gradient
    if softcap is not None:
        tanh = saturation(x, softcap)
        gradient *= portable.fma(tanh * -1, tanh, tl.full(tanh.shape, 1, tanh.dtype)).to(tl.float32)
    return gradient


@triton.jit
def softmax_term(
    x: tl.tensor,
    peak: tl.tensor,
    factor: tl.tensor,
    slope: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    FLAGS: tl.constexpr,
) -> tl.tensor:
    """Is the second term as a step of the elementwise kernels, which have no optional arguments."""
    given_slope, given_softcap = slope if HAS_SLOPE & FLAGS else None, softcap if HAS_SOFTCAP & FLAGS else None
    gradient = logit_gradient(x, None, peak, factor, given_slope, inverse_temperature, given_softcap)
    return convert(gradient if HAS_SLOPE & FLAGS else tl.where(factor == 0, 0.0, gradient), x.dtype)


@triton.jit
def _sum_over_row(index: tl.tensor, grad_row: tl.tensor, grads: Rows, index_row: tl.tensor, chosen: Rows) -> tl.tensor:
    """Compares each index with all the others. Those that repeat get the same sum, so all of them may store it."""
    total, other = tl.zeros(index.shape, tl.float32), tl.zeros((), tl.int32)
    while other < chosen.length:
        total += tl.where(index == tl.load(at(index_row, chosen, other)), tl.load(at(grad_row, grads, other)), 0)
        other += 1
    return total


@triton.jit
def _sum_over_run(
    index: tl.tensor,
    position: tl.tensor,
    running: tl.tensor,
    grad_row: tl.tensor,
    grads: Rows,
    index_row: tl.tensor,
    order_row: tl.tensor,
) -> tl.tensor:
    """Walks from the first of each run of equal sorted indices to its end, and adds up their gradients."""
    total = tl.zeros(index.shape, tl.float32)
    while tl.max(running.to(tl.int32)) > 0:
        total += tl.load(at(grad_row, grads, tl.load(order_row + position, running)), running, other=0)
        position += 1
        running &= position < grads.length
        running &= tl.load(index_row + position, running) == index
    return total


@triton.jit
def chosen_gradients_kernel(
    grad_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    order_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    grad_logit_sum_ptr: tl.tensor,
    class_weights_ptr: tl.tensor,
    result_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    ignore_index: tl.tensor,
    grads: Rows,
    src: Rows,
    chosen: Rows,
    normalisers: Rows,
    logit_sum_grads: Rows,
    class_weights: Rows,
    dst: Rows,
    classes: tl.tensor,
    DISTINCT: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """grad, indices (rows, k), logits (rows, classes) -> both terms, at the indices of result (rows, classes).

    With an `order`, the indices have been sorted, and it says where each came from. With `columns`, the logits and the
    result are (rows, k), and columns (rows, k) gets each gradient's class or -1.
    """
    row, position = tile_positions(chosen, ROWS, WIDTH)
    index, writes = load_classes(indices_ptr, chosen, row, position, classes, ignore_index)
    grad_row, index_row, origin = start_of(grad_ptr, grads, row), start_of(indices_ptr, chosen, row), position
    if DISTINCT:
        own = tl.load(at(grad_row, grads, position), writes)
    elif order_ptr is None:
        own = _sum_over_row(index, grad_row, grads, index_row, chosen)
    else:
        writes &= (position == 0) | (tl.load(index_row + position - 1, writes & (position > 0)) != index)
        order_row = start_of(order_ptr, chosen, row)
        own = _sum_over_run(index, position, writes, grad_row, grads, index_row, order_row)
        origin = tl.load(order_row + position, writes)
    x = tl.load(at(start_of(logits_ptr, src, row), src, index if columns_ptr is None else origin), writes)
    peak, factor = tl.load(start_of(normalisers_ptr, normalisers, row)), tl.load(factors_ptr + row, row < chosen.total)
    slope = None if slopes_ptr is None else tl.load(slopes_ptr + row, row < chosen.total)
    inverse_temperature = of_row(inverse_temperature, row, chosen.total)
    if grad_logit_sum_ptr is not None:
        of_each = tl.load(start_of(grad_logit_sum_ptr, logit_sum_grads, row))
        own += of_each * load_class_weights(class_weights_ptr, class_weights, index)
    gradient = logit_gradient(x, own, peak, factor, slope, inverse_temperature, softcap)
    gradient = convert(gradient, result_ptr.dtype.element_ty)
    if columns_ptr is None:
        tl.store(at(start_of(result_ptr, dst, row), dst, index), gradient, writes)
    else:
        exists = (row < dst.total) & (position < dst.length)
        tl.store(start_of(result_ptr, dst, row) + position, gradient, exists)
        tl.store(start_of(columns_ptr, dst, row) + position, tl.where(writes, index, -1), exists)
