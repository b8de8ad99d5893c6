"""Attention's softmax. Logits are multiplied by log2(e), because the GPU's exponential has base 2.

The forward pass keeps each head's *peak*, which is its largest logit so far, and its *mass*, which is the sum of the
exponentials below that peak (the online softmax).
"""

import math

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import convert, float32_from_bits
from triton_ops.device.portable import flushing_exp2, fma
from triton_ops.device.rows import at, row_offset

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def logit_scale(scale_bits: tl.tensor) -> tl.tensor:
    return float32_from_bits(scale_bits) * LOG2_E


@triton.jit
def advance_peak(peak: tl.tensor, highest: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the new peak, what to subtract from the logits, and the factor for what has been added up so far."""
    higher = tl.maximum(peak, highest)
    offset = tl.where(higher == -float("inf"), 0.0, higher)
    return higher, offset, flushing_exp2(peak - offset)


@triton.jit
def finish_softmax(
    peak: tl.tensor, mass: tl.tensor, count: tl.tensor, sinks_ptr: tl.tensor, sinks: Rows, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the factor that normalises each `head`'s sum of values, and its logsumexp.

    A negative `count` of keys stands for an index past the end, which gives NaN.
    """
    shrink = 1.0
    if sinks_ptr is not None:
        sink = convert(tl.load(at(sinks_ptr, sinks, head), head < sinks.length, other=0.0), tl.float32) * LOG2_E
        peak, offset, shrink = advance_peak(peak, sink)
        mass = mass * shrink + tl.exp2(sink - offset)
    mass = tl.where(count < 0, float("nan"), mass)
    return tl.where(mass == 0, 0.0, shrink / mass), (peak + tl.log2(mass)) * (1 / LOG2_E)


@triton.jit
def offsets_from(logsumexp: tl.tensor) -> tl.tensor:
    """Returns what `probs_from` adds to each logit. It is -inf for a head that has no keys."""
    return tl.where(logsumexp == -float("inf"), logsumexp, logsumexp * -LOG2_E)


@triton.jit
def load_offsets(logsumexp_ptr: tl.tensor, logsumexps: Rows, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return offsets_from(tl.load(logsumexp_ptr + row_offset(logsumexps, row), mask, other=-float("inf")))


@triton.jit
def probs_from(scores: tl.tensor, scale_bits: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    return flushing_exp2(fma(scores, logit_scale(scale_bits), offsets))
