"""The gradient of log-probabilities at a few indices:

    (the gradients at the class's own indices - softmax * the sum of the row's gradients) / temperature

The second term is written everywhere, by the elementwise engine. The few classes that have a first term are then
written again, whole, so each element is rounded once and nothing is added atomically.
"""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.elementwise.conversion import convert
from triton_ops.kernels.exponentials import exponential, over_temperature
from triton_ops.kernels.log_softmax.forward import load_indices
from triton_ops.kernels.rows import at, places_of, start_of, widened


@triton.jit
def factors_kernel(
    grad_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    grads: Rows,
    chosen: Rows,
    normalisers: Rows,
    classes: tl.tensor,
    IS_PART: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """For each row, the factor that turns its exponentials into the second term.

    If it `IS_PART` of a longer row, an index out of its range names a class elsewhere, whose gradient counts too.
    """
    row = widened(tl.program_id(0), chosen.total) * ROWS + tl.arange(0, ROWS)[:, None]
    sums, done = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((), tl.int64)
    while done < chosen.length:
        place = done + tl.arange(0, WIDTH)[None, :]
        if IS_PART:
            is_class = (row < chosen.total) & (place < chosen.length)
        else:
            _, is_class = load_indices(indices_ptr, chosen, row, place, classes)
        sums += tl.load(at(start_of(grad_ptr, grads, row), grads, place), is_class, other=0)
        done += WIDTH
    total = tl.load(start_of(normalisers_ptr, normalisers, row) + normalisers.step)
    factor = tl.div_rn(over_temperature(tl.sum(sums, 1, keep_dims=True), inverse_temperature) * -1, total)
    tl.store(factors_ptr + row, factor, row < chosen.total)


@triton.jit
def softmax_term(x: tl.tensor, peak: tl.tensor, factor: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    return convert(exponential(x, peak, inverse_temperature) * factor, x.dtype)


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
    place: tl.tensor,
    running: tl.tensor,
    grad_row: tl.tensor,
    grads: Rows,
    index_row: tl.tensor,
    order_row: tl.tensor,
) -> tl.tensor:
    """For sorted indices: from the first of each run of equal ones, walks to its end."""
    total = tl.zeros(index.shape, tl.float32)
    while tl.max(running.to(tl.int32)) > 0:
        total += tl.load(at(grad_row, grads, tl.load(order_row + place, running)), running, other=0)
        place += 1
        running &= place < grads.length
        running &= tl.load(index_row + place, running) == index
    return total


@triton.jit
def chosen_gradients_kernel(
    grad_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    order_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    result_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    grads: Rows,
    src: Rows,
    chosen: Rows,
    normalisers: Rows,
    dst: Rows,
    DISTINCT: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes both terms at the indices. With an `order`, those have been sorted, and it says where each came from."""
    row, place = places_of(chosen, ROWS, WIDTH)
    index, writes = load_indices(indices_ptr, chosen, row, place, src.length)
    x = tl.load(at(start_of(logits_ptr, src, row), src, index), writes)
    grad_row, index_row = start_of(grad_ptr, grads, row), start_of(indices_ptr, chosen, row)
    if DISTINCT:
        own = tl.load(at(grad_row, grads, place), writes)
    elif order_ptr is None:
        own = _sum_over_row(index, grad_row, grads, index_row, chosen)
    else:
        writes &= (place == 0) | (tl.load(index_row + place - 1, writes & (place > 0)) != index)
        own = _sum_over_run(index, place, writes, grad_row, grads, index_row, start_of(order_ptr, chosen, row))
    peak, factor = tl.load(start_of(normalisers_ptr, normalisers, row)), tl.load(factors_ptr + row, row < chosen.total)
    gradient = over_temperature(own, inverse_temperature) + exponential(x, peak, inverse_temperature) * factor
    tl.store(at(start_of(result_ptr, dst, row), dst, index), convert(gradient, x.dtype), writes)
