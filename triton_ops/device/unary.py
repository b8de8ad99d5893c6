"""Functions of one value, and division, by the formulas of torch's own kernels."""

import math

import triton
import triton.language as tl

from triton_ops.device import portable

ROOT_OF_HALF = tl.constexpr(math.sqrt(0.5))
GELU_SCALE, GELU_CUBIC = tl.constexpr(math.sqrt(2 / math.pi)), tl.constexpr(0.044715)


@triton.jit
def negative(x: tl.tensor) -> tl.tensor:
    """Triton's `-x` is `0 - x`, which leaves 0.0 positive."""
    return x * -1 if x.dtype.is_floating() else 0 - x


@triton.jit
def absolute(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return portable.maximum(tl.zeros_like(x), x, NAN=True)


@triton.jit
def square_root(x: tl.tensor) -> tl.tensor:
    """`tl.sqrt` is approximate on float32."""
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1 + portable.exp(negative(x)))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return div(x, 1 + portable.exp(negative(x)))


@triton.jit
def softplus(x: tl.tensor, beta: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return tl.where(x * beta > threshold, x, div(portable.log1p(portable.exp(x * beta)), beta))


@triton.jit
def log_sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, x, 0) - portable.log1p(portable.exp(negative(tl.abs(x))))


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return x * 0.5 * (1 + portable.erf(x * tl.full((), ROOT_OF_HALF, x.dtype)))


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    inner = tl.full((), GELU_SCALE, x.dtype) * portable.fma(tl.full(x.shape, GELU_CUBIC, x.dtype), x * x * x, x)
    return 0.5 * x * (1 + portable.tanh(inner))


@triton.jit
def div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's `/` is approximate on float32."""
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return div(tl.full((), 1, x.dtype), x)
