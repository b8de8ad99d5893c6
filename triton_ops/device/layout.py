"""Control over how a tensor is spread over a program's threads."""

import triton
import triton.language as tl

from triton_ops.device.target import is_hopper_or_later, threads


@triton.constexpr_function
def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


@triton.jit
def spread(x: tl.tensor) -> tl.tensor:
    """`x` flattened, with consecutive elements in consecutive threads.

    A reduction leaves a copy of its result in every thread that took part, and Triton carries that layout into all
    later steps, each of which then runs up to 8 times over. It carries none through a scan; this one changes no value.
    """
    return tl.reshape(tl.cumsum(tl.reshape(x, (x.numel, 1)), 1), (x.numel,))


@triton.jit
def pinned(x: tl.tensor) -> tl.tensor:
    """Returns the same integers, in a layout that Triton carries into the later steps as it does that of a load.

    It does so after a reshape that may reorder. This one is of zeros, which only LLVM sees.
    """
    return x | tl.reshape(tl.arange(0, x.numel) >> 30, x.shape, can_reorder=True).to(x.dtype)


@triton.jit
def as_held(x: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Reorders `x` so that `spread` moves nothing between threads, if it was loaded `VECTOR` elements at a time."""
    THREADS: tl.constexpr = min(threads(), x.numel)
    OWN: tl.constexpr = min(VECTOR, x.numel // THREADS)
    if len(x.shape) == 3:  # it has the threads along its last axis already
        return tl.ravel(x)
    else:
        return tl.ravel(tl.permute(tl.reshape(x, (x.numel // (THREADS * OWN), THREADS, OWN)), (0, 2, 1)))


@triton.jit
def partner(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """x[i ^ DISTANCE]. The compiler cancels the sum against the difference, which leaves a shuffle or nothing."""
    if DISTANCE >= 32 and threads() > DISTANCE:
        # Between warps, that sum would go through a single bank of the shared memory.
        return tl.gather(x, tl.arange(0, x.numel) ^ DISTANCE, 0)
    else:
        pairs = tl.reshape(x, (x.numel // (2 * DISTANCE), 2, DISTANCE))
        return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, x.shape)


@triton.jit
def halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Splits a tile into its left and right halves. Each thread keeps its own elements."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def store_as_held(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Stores 32-bit elements from the threads that hold them. `tl.store` may first send them through shared memory."""
    if is_hopper_or_later():
        STORE: tl.constexpr = "{ .reg .pred wanted; setp.ne.u32 wanted, $3, 0; @wanted st.global.b32 [$1], $2; }"
        operands = [pointers.to(tl.int64), x.to(tl.int32, bitcast=True), mask.to(tl.int32)]
        tl.inline_asm_elementwise(STORE, "=r,l,r,r", operands, tl.int32, is_pure=False, pack=1)
    else:
        tl.store(pointers, x, mask)
