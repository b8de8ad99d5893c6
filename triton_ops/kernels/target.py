"""What a kernel is being compiled for. This asks the compiler, where `tl.target_info` asks whatever GPU is present."""

from typing import Any

import triton
import triton.language as tl

from triton_ops.core.compat import kernel_builtin, options_in_builtin, targets_hopper_or_later
from triton_ops.core.device import INTERPRETED, WARP

if INTERPRETED:

    @triton.constexpr_function
    def is_hopper_or_later() -> bool:
        return False

    @triton.constexpr_function
    def threads() -> int:
        return WARP

else:

    @kernel_builtin
    def is_hopper_or_later(_semantic: Any = None) -> tl.constexpr:
        return tl.constexpr(targets_hopper_or_later(options_in_builtin(_semantic)))

    @kernel_builtin
    def threads(_semantic: Any = None) -> tl.constexpr:
        """In one program."""
        return tl.constexpr(options_in_builtin(_semantic).num_warps * options_in_builtin(_semantic).warp_size)
