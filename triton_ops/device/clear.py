"""A launch that writes zeros, for what later launches of a plan add to."""

import triton
import triton.language as tl

from triton_ops.device.pdl import pdl_wait


@triton.jit
def clear_kernel(counters_ptr: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Writes zeros to counters (total,)."""
    pdl_wait()
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(counters_ptr + position, 0, position < total)
