"""Gluon, the dialect of Triton in which a kernel states its own layouts, shared memory and synchronisation.

It is experimental, and its names move between versions. So its kernels take them from here, and are imported only on
the versions of `compat.IS_KNOWN_TRITON`. The interpreter does not run them, so each has a twin in plain Triton.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

__all__ = ["async_copy", "fence_async_shared", "gl", "gluon", "mbarrier", "warpgroup_mma", "warpgroup_mma_wait"]

async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.constexpr_function
def row_layout(warps: int) -> gl.BlockedLayout:
    """Gives each thread 16 bytes of a row of 16-bit floats, and 8 threads a cache line."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def mma_layout(warp_groups: int, columns: int) -> gl.NVMMADistributedLayout:
    """That of a matmul's result of 64 rows, whose `columns` the warp groups share out."""
    return gl.NVMMADistributedLayout([3, 0], [4, warp_groups], [16, columns // warp_groups, 16])


SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))  # for a matmul's factors of 16-bit floats
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
