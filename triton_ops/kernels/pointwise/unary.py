"""Functions of one value, by the formulas of torch's own kernels."""

import triton
import triton.language as tl

from triton_ops.kernels import portable
from triton_ops.kernels.pointwise.division import div, reciprocal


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
