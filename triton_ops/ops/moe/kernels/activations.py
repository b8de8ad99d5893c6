"""The experts' activations. Nothing overlaps a GEMM's epilogue, so they use the GPU's quick exponential."""

import math

import triton
import triton.language as tl

from triton_ops.device import portable
from triton_ops.device.conversion import float32_from_bits
from triton_ops.device.unary import GELU_CUBIC, GELU_SCALE, ROOT_OF_HALF, relu

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return portable.flushing_reciprocal(1 + portable.flushing_exp2(x * -_LOG2_E))


@triton.jit
def value_and_slope(x: tl.tensor, limit: tl.tensor, alpha: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """Activates the gate. The compiler drops a slope that goes unused."""
    if limit is not None:
        x = tl.where(x > float32_from_bits(limit), float32_from_bits(limit), x)
    if ACTIVATION == "silu":
        steeper = x if alpha is None else x * float32_from_bits(alpha)
        share = _sigmoid(steeper)
        return x * share, portable.fma(steeper * share, 1 - share, share)
    elif ACTIVATION == "gelu":
        share = 0.5 * (1 + portable.erf(x * ROOT_OF_HALF))
        density = portable.flushing_exp2(x * x * (-0.5 * _LOG2_E)) * (0.5 * GELU_SCALE)
        return x * share, portable.fma(x, density, share)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 * y)
        share = _sigmoid(x * (2 * GELU_SCALE + 2 * GELU_SCALE * GELU_CUBIC * x * x))
        inner_slope = 2 * GELU_SCALE + 6 * GELU_SCALE * GELU_CUBIC * x * x
        return x * share, portable.fma(x * share * (1 - share), inner_slope, share)
    else:
        return relu(x), tl.where(x <= 0, 0.0, 1.0)


@triton.jit
def through_activation(grad: tl.tensor, slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """As in torch, a closed ReLU passes nothing, where a product with its slope would make NaN of an infinity."""
    return tl.where(slope == 0, 0.0, grad) if ACTIVATION == "relu" else grad * slope


@triton.jit
def up_factor(up: tl.tensor, limit: tl.tensor, up_offset: tl.tensor) -> tl.tensor:
    """Returns what the activated gate is multiplied by."""
    if limit is not None:
        most = float32_from_bits(limit)
        up = tl.where(up > most, most, tl.where(up < -most, -most, up))
    return up if up_offset is None else up + float32_from_bits(up_offset)


@triton.jit
def through_limit(grad: tl.tensor, x: tl.tensor, limit: tl.tensor, PASSES_AT_LIMIT: tl.constexpr) -> tl.tensor:
    if limit is not None:
        most = float32_from_bits(limit)
        grad = tl.where(x <= most if PASSES_AT_LIMIT else x < most, grad, 0.0)
    return grad
