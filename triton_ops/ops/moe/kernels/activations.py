"""The experts' activations. Nothing overlaps a GEMM's epilogue, so they use the GPU's quick exponential."""

import math

import triton
import triton.language as tl

from triton_ops.device import portable
from triton_ops.device.unary import GELU_CUBIC, GELU_SCALE, ROOT_OF_HALF, relu

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return portable.flushing_reciprocal(1 + portable.flushing_exp2(x * -_LOG2_E))


@triton.jit
def value_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The compiler drops a slope that goes unused."""
    if ACTIVATION == "silu":
        share = _sigmoid(x)
        return x * share, portable.fma(x * share, 1 - share, share)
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
