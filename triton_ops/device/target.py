"""What a kernel is being compiled for. This asks the compiler, where `tl.target_info` asks whatever GPU is present."""

from typing import Any

import triton
import triton.language as tl

from triton_ops.core.compat import kernel_builtin, options_in_builtin, ptx_of, targets_hopper_or_later
from triton_ops.core.gpu import INTERPRETED, WARP

if INTERPRETED:

    @triton.constexpr_function
    def is_hopper_or_later() -> bool:
        return False

    is_nvidia = has_tensor_memory = is_hopper_or_later

    @triton.constexpr_function
    def threads() -> int:
        return WARP

    @triton.constexpr_function
    def may_have_in_ptx(probe: Any, instruction: str) -> bool:
        return False

else:

    @kernel_builtin
    def is_hopper_or_later(_semantic: Any = None) -> tl.constexpr:
        return tl.constexpr(targets_hopper_or_later(options_in_builtin(_semantic)))

    @kernel_builtin
    def is_nvidia(_semantic: Any = None) -> tl.constexpr:
        return tl.constexpr(options_in_builtin(_semantic).backend_name == "cuda")

    @kernel_builtin
    def has_tensor_memory(_semantic: Any = None) -> tl.constexpr:
        """Whether a matmul's sums lie outside the registers, as on the B200."""
        return tl.constexpr(options_in_builtin(_semantic).arch.startswith(("sm10", "sm11")))

    @kernel_builtin
    def threads(_semantic: Any = None) -> tl.constexpr:
        """In one program."""
        return tl.constexpr(options_in_builtin(_semantic).num_warps * options_in_builtin(_semantic).warp_size)

    @kernel_builtin
    def may_have_in_ptx(probe: Any, instruction: tl.constexpr, _semantic: Any = None) -> tl.constexpr:
        """Whether this Triton uses that instruction for a tiny kernel of one int32 pointer, or keeps no PTX to tell."""
        options = options_in_builtin(_semantic)
        ptx = ptx_of(probe, options.arch) if options.backend_name == "cuda" else ""
        return tl.constexpr(ptx is None or instruction.value in ptx)
