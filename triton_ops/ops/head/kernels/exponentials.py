"""The logits' gradient with no pass over the logits, for bfloat16, which has float32's range.

But for its label, a row of that gradient is a multiple of the row's exponentials. The multiple is known only once the
whole row has been seen. So the first GEMM stores the exponentials, and the multiple is applied on the narrow side:

    the input's gradient  = multiple * (exponentials @ weight)     + label_grad * weight[label]
    the weight's gradient = exponentials.T @ (multiple * input)    + label_grad * input, in the label's row

The label's own exponential is cleared. Its term is the largest, and is added in float32 without being rounded.

A row's tiles need one scale, and the label's logit is the *anchor* that sets it. A tile whose peak is too far above the
anchor would overflow, and takes a scale of its own. Such a row, whose loss is above 41, is brought to one scale here.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert
from triton_ops.device.matmul import BLOCK_K
from triton_ops.device.rows import row_length, row_offset
from triton_ops.device.softmax import MOST_PEAK_EXPONENT, exponent_of, of_row, peak_exponent
from triton_ops.ops.head.kernels.backward import logit_gradient


@triton.jit
def exponentials_kernel(
    exponentials_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    count_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    log_prob_grads_ptr: tl.tensor,
    multiples_ptr: tl.tensor,
    label_grads_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    src: Rows,
    packed: Rows,
    rows: tl.tensor,
    parts: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finishes exponentials (positions, classes) and scales the packed input (positions, d), both in place.

    A program takes one position, and stores its row's values in multiples, label_grads (rows,). Each partial is that of
    `COLUMNS` classes.
    """
    position, count = tl.program_id(0), tl.load(count_ptr)
    row, counts = tl.load(sources_ptr + position).to(tl.int64), position < count
    exponentials_ptr += row_offset(src, position)
    anchor, peak = convert(tl.load(scores_ptr + row), tl.float32), tl.load(normalisers_ptr + 2 * row)
    inverse, factor = of_row(inverse_temperature, row, rows), tl.load(factors_ptr + row)
    exponent = peak_exponent(peak, anchor, inverse)
    # The rows that fill the last step of the weight's matmul must be zeros.
    if tl.where(counts, exponent >= MOST_PEAK_EXPONENT, position < tl.cdiv(count, BLOCK_K) * BLOCK_K):
        done = tl.zeros_like(parts)
        while done < parts:
            part = done + tl.arange(0, 4 * BLOCK // COLUMNS)[:, None]
            peaks = tl.load(partials_ptr + 2 * (position.to(tl.int64) * parts + part), part < parts)
            ratio = tl.exp2(exponent_of(peaks, peak, inverse) + exponent - peak_exponent(peaks, anchor, inverse))
            columns = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            exists = columns < row_length(src)
            x = convert(tl.load(exponentials_ptr + columns, exists), tl.float32) * ratio
            x = tl.where(counts & (peaks != float("-inf")), x, 0.0)
            tl.store(exponentials_ptr + columns, convert(x, exponentials_ptr.dtype.element_ty), exists)
            done += 4 * BLOCK // COLUMNS
    tl.debug_barrier()
    label, multiple = tl.load(labels_ptr + row), tl.where(counts, factor * tl.exp2(-exponent), 0.0)
    tl.store(exponentials_ptr + label, 0.0, label >= 0)
    tl.store(multiples_ptr + row, multiple)
    own = tl.load(log_prob_grads_ptr + row)
    tl.store(label_grads_ptr + row, tl.where(counts, logit_gradient(anchor, own, peak, factor, None, inverse, None), 0))
    if packed_ptr is not None:
        packed_ptr += row_offset(packed, position)
        start = tl.zeros_like(packed.length)
        while start < packed.length:
            within = start + tl.arange(0, BLOCK)
            is_within = within < row_length(packed)
            scaled = convert(tl.load(packed_ptr + within, is_within), tl.float32) * multiple
            tl.store(packed_ptr + within, convert(scaled, packed_ptr.dtype.element_ty), is_within)
            start += BLOCK
