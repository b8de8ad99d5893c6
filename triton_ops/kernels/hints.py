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
def await_previous_launch(ORDER: tl.constexpr = None) -> None:
    """A launch that `overlaps` may start before the last one ends, and must call this before it touches memory."""
    if is_hopper_or_later():
        if ORDER is not None and ORDER.lab & 1:
            gdc_launch_dependents()
        gdc_wait()


@triton.jit
def ready_next_launch() -> None:
    """Lets the next launch start now, and not when this one's programs end. It saves 0.6 µs if that one is small."""
    if is_hopper_or_later():
        gdc_launch_dependents()


@triton.jit
def prefetch(origin: tl.tensor, start: tl.tensor, end: tl.tensor, SIZE: tl.constexpr) -> None:
    """Starts to bring `SIZE` elements from `start` into the L2 cache, but none from `end` on. It holds no registers."""
    if is_hopper_or_later():
        LINE: tl.constexpr = 1024 // origin.dtype.element_ty.primitive_bitwidth
        if start < end:
            lines = origin + tl.minimum(start + tl.arange(0, max(SIZE // LINE, 1)) * LINE, end - 1)
            tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1)
