"""Programmatic dependent launch (PDL), by which a launch starts before the previous one ends."""

import triton
import triton.language as tl

from triton_ops.device.target import is_hopper_or_later


@triton.jit
def pdl_wait(LAUNCH_DEPENDENTS: tl.constexpr = True) -> None:
    """A kernel that is launched with `pdl` must call this before it touches what an earlier one writes.

    It also lets the next launch start early, which hides about 0.6 µs between the two. Nothing spins: the hardware
    starts that launch only when all programs of this one have started. A launch of very many short programs should
    not let it, because that takes an H100 1 to 2 ns for each program, one after another.
    """
    if is_hopper_or_later():
        if LAUNCH_DEPENDENTS:
            tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
