"""Programmatic dependent launch (PDL), by which a launch starts before the previous one ends."""

import triton
import triton.language as tl

from triton_ops.device.target import is_hopper_or_later

FEW_PROGRAMS = tl.constexpr(512)


@triton.jit
def pdl_wait(launch_dependents: tl.tensor = True) -> None:
    """A kernel that is launched with `pdl` must call this before it touches what an earlier one writes.

    It then lets the next launch start early, which hides about 0.6 µs between the two. Waiting comes first, so that
    all launches before this one have ended when the next starts. Nothing spins: the hardware starts it only when all
    programs of this launch have started. A launch of more than `FEW_PROGRAMS` short programs should not let it, because
    that takes an H100 1 to 2 ns for each program, one after another.
    """
    if is_hopper_or_later():
        tl.extra.cuda.gdc_wait()
        if launch_dependents:
            tl.extra.cuda.gdc_launch_dependents()
