"""What a kernel is being compiled for. This asks the compiler, where `tl.target_info` asks whatever GPU is present."""

from typing import Any

import triton
import triton.language as tl

from triton_ops.runtime.device import INTERPRETED, WARP, targets_hopper_or_later

if INTERPRETED:

    @triton.constexpr_function
    def is_hopper_or_later() -> bool:
        return False

    @triton.constexpr_function
    def threads() -> int:
        return WARP

else:

    @tl.core.builtin
    def is_hopper_or_later(_semantic: Any = None) -> tl.constexpr:
        return tl.constexpr(targets_hopper_or_later(_semantic.builder.options))

    @tl.core.builtin
    def threads(_semantic: Any = None) -> tl.constexpr:
        """In one program."""
        return tl.constexpr(_semantic.builder.options.num_warps * _semantic.builder.options.warp_size)
