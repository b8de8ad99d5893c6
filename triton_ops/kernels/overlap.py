"""Launches that start before the previous one ends, which NVIDIA calls programmatic dependent launch."""

import triton
import triton.language as tl

from triton_ops.kernels.target import is_hopper_or_later

_LAST_WAVE = tl.constexpr(1024)


@triton.jit
def await_previous_launch() -> None:
    """A launch that `overlaps` must call this before it touches what an earlier one writes.

    It also lets the next launch start early, which hides about 0.6 µs between the two. Nothing spins: the hardware
    starts that launch only when each program of this one has said so, or has ended. Only the last programs say so,
    because an H100 takes about 2 ns for each, one after another.
    """
    if is_hopper_or_later():
        if tl.num_programs(0) - tl.program_id(0) <= _LAST_WAVE:
            tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
