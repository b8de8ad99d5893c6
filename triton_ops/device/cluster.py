"""Thread block clusters: programs that run at the same time, and read each other's shared memory.

A kernel with a constant `CLUSTER` gets so many programs, its *members*, for each point of its grid. Above 1 that needs
Hopper or later. With 1 every function here is the plain one, so the interpreter and other GPUs run the same kernel.

A member must not end, or write over what the others may still read, before a `cluster_barrier` that follows those
reads.
"""

import triton
import triton.language as tl

from triton_ops.device.keys import as_key, from_bits
from triton_ops.device.smem import smem_load, smem_store, static_smem

# The barrier's own fence would wait for all of the thread's stores to reach the L2 cache.
_BARRIER = tl.constexpr(
    "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed.aligned;"
    "barrier.cluster.wait.aligned;"
)
_LOAD = tl.constexpr("mapa.shared::cluster.u32 $0, $1, $2; ld.shared::cluster.u32 $0, [$0];")


@triton.jit
def cluster_barrier(CLUSTER: tl.constexpr) -> None:
    """Is `tl.debug_barrier` for the shared memory of all members."""
    if CLUSTER > 1:
        tl.inline_asm_elementwise(_BARRIER, "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)
    else:
        tl.debug_barrier()


@triton.jit
def cluster_load(smem: tl.tensor, index: tl.tensor, member: tl.tensor, CLUSTER: tl.constexpr) -> tl.tensor:
    """Loads `smem[index]`, a uint32, from the shared memory of that `member`."""
    if CLUSTER > 1:
        operands = [smem + 4 * index, tl.cast(member, tl.int32)]
        return tl.inline_asm_elementwise(_LOAD, "=r,r,r", operands, tl.uint32, is_pure=False, pack=1)
    else:
        return smem_load(smem, index, tl.uint32)


@triton.jit
def all_gather(scalars: tl.tuple, CLUSTER: tl.constexpr) -> tl.tuple:
    """Returns each scalar of all the members, along an axis. A barrier must come before it runs again."""
    member = tl.arange(0, CLUSTER)
    if CLUSTER == 1:
        return [tl.broadcast_to(each, member.shape) for each in scalars]
    else:
        slots = static_smem(8 * len(scalars))
        gathered: tl.tuple = ()
        for at in tl.static_range(len(scalars)):
            smem_store(slots, tl.full((), at, tl.int32), as_key(scalars[at]).to(tl.uint64))
        cluster_barrier(CLUSTER)
        for at in tl.static_range(len(scalars)):
            bits = cluster_load(slots, 2 * at, member, CLUSTER)
            if scalars[at].dtype.primitive_bitwidth == 64:
                bits = (cluster_load(slots, 2 * at + 1, member, CLUSTER).to(tl.uint64) << 32) | bits
            gathered += (from_bits(bits, scalars[at].dtype),)
        return gathered


@triton.jit
def sum_of_earlier(count: tl.tensor, CLUSTER: tl.constexpr) -> tl.tensor:
    """Adds up a scalar over the members before this one."""
    is_earlier = tl.arange(0, CLUSTER) < tl.program_id(0) % CLUSTER
    return tl.sum(tl.where(is_earlier, all_gather((count,), CLUSTER)[0], 0))
