"""Hints to NVIDIA GPUs that change when work happens, never its result. Elsewhere they compile to nothing."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from triton_ops.runtime.device import INTERPRETED


@tl.core.builtin
def _compiles_for_hopper(_semantic: Any = None) -> tl.constexpr:
    """Asks the compiler, where `tl.target_info` asks the GPU that happens to be present."""
    options = _semantic.builder.options
    return tl.constexpr(options.backend_name == "cuda" and int(options.arch.removeprefix("sm")) >= 90)


@triton.constexpr_function
def _never() -> bool:
    return False


is_hopper_or_later = _never if INTERPRETED else _compiles_for_hopper


@triton.jit
def await_previous_launch() -> None:
    """A launch that `overlaps` may start before the previous one ends, and must call this before it touches memory.

    It also lets the next launch start in that way, which hides about 0.6 µs between the two.
    """
    if is_hopper_or_later():
        gdc_launch_dependents()
        gdc_wait()
