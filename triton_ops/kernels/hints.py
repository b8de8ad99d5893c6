"""Hints to NVIDIA GPUs that change when work happens, never its result. Elsewhere they compile to nothing."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from triton_ops.runtime.device import INTERPRETED

_COMPILED = tl.constexpr(not INTERPRETED)


@tl.core.builtin
def _is_hopper_or_later(_semantic: Any = None) -> tl.constexpr:
    """Asks the compiler, where `tl.target_info` asks the GPU that happens to be present."""
    options = _semantic.builder.options
    return tl.constexpr(options.backend_name == "cuda" and int(options.arch.removeprefix("sm")) >= 90)


@triton.jit
def await_previous_launch(ORDER: tl.constexpr = None) -> None:
    """Lets the next launch get ready while this one runs. A launch that `overlaps` must call this before it reads."""
    if _COMPILED and _is_hopper_or_later():
        if ORDER is not None and ORDER.lab & 1:
            gdc_launch_dependents()
            gdc_wait()
        elif ORDER is not None and ORDER.lab & 2:
            gdc_wait()
        else:
            gdc_wait()
            gdc_launch_dependents()


@triton.jit
def prefetch(origin: tl.tensor, start: tl.tensor, end: tl.tensor, SIZE: tl.constexpr) -> None:
    """Starts to bring `SIZE` elements from `start` into the L2 cache, but none from `end` on. It holds no registers."""
    if _COMPILED and _is_hopper_or_later():
        LINE: tl.constexpr = 1024 // origin.dtype.element_ty.primitive_bitwidth
        if start < end:
            lines = origin + tl.minimum(start + tl.arange(0, max(SIZE // LINE, 1)) * LINE, end - 1)
            tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1)
