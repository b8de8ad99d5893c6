"""Control over how a tensor is spread over a program's threads."""

import triton
import triton.language as tl

from triton_ops.kernels.target import threads


@triton.jit
def spread(x: tl.tensor) -> tl.tensor:
    """`x` flattened, with consecutive elements in consecutive threads.

    A reduction leaves a copy of its result in every thread that took part, and Triton carries that layout into all
    later steps, each of which then runs up to 8 times over. It carries none through a scan; this one changes no value.
    """
    return tl.reshape(tl.cumsum(tl.reshape(x, (x.numel, 1)), 1), (x.numel,))


@triton.jit
def partner(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """x[i ^ DISTANCE]. The compiler cancels the sum against the difference, which leaves a shuffle or nothing."""
    if DISTANCE >= 32 and threads() > DISTANCE:
        # Between warps, that sum would go through a single bank of the shared memory.
        return tl.gather(x, tl.arange(0, x.numel) ^ DISTANCE, 0)
    else:
        pairs = tl.reshape(x, (x.numel // (2 * DISTANCE), 2, DISTANCE))
        return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, x.shape)
