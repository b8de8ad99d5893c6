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
def column_pieces(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Splits a tile into pieces of `WIDTH` columns."""
    if x.shape[1] <= WIDTH:
        return (x,)
    else:
        left, right = halves(x)
        return column_pieces(left, WIDTH) + column_pieces(right, WIDTH)


@triton.jit
def store_as_held(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Stores 32-bit elements from the threads that hold them. `tl.store` may first send them through shared memory."""
    if is_hopper_or_later():
        STORE: tl.constexpr = "{ .reg .pred wanted; setp.ne.u32 wanted, $3, 0; @wanted st.global.b32 [$1], $2; }"
        operands = [pointers.to(tl.int64), x.to(tl.int32, bitcast=True), mask.to(tl.int32)]
        tl.inline_asm_elementwise(STORE, "=r,l,r,r", operands, tl.int32, is_pure=False, pack=1)
    else:
        tl.store(pointers, x, mask)


@triton.jit
def held_order(column: tl.tensor) -> tl.tensor:
    """Reorders each 32 columns of a matmul's result such that the 8 which a thread holds are neighbours.

    column    | register, 2 bits | thread, 2 bits   | register, 1 bit |
    result    | thread, 2 bits   | register, 2 bits | register, 1 bit |
    """
    return (column & -31) | ((column & 0b00110) << 2) | ((column & 0b11000) >> 2)


@triton.jit
def in_held_order(x: tl.tensor) -> tl.tensor:
    """Puts a tile's columns in that order, or back."""
    return tl.reshape(tl.permute(tl.reshape(x, (x.shape[0], x.shape[1] // 32, 4, 4, 2)), (0, 1, 3, 2, 4)), x.shape)


@triton.jit
def _as_words(x: tl.tensor) -> tl.tensor:
    """Packs the pairs of 16-bit floats along the last axis into uint32s."""
    low, high = tl.split(x.to(tl.uint16, bitcast=True))
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], tl.uint32, is_pure=True, pack=1)


@triton.jit
def store_in_held_order(row_starts: tl.tensor, x: tl.tensor) -> None:
    """Stores a matmul's result with its columns in `held_order`. On Hopper that needs no shared memory."""
    ROWS: tl.constexpr = x.shape[0]
    GROUPS: tl.constexpr = x.shape[1] // 32
    if is_hopper_or_later() and x.dtype.primitive_bitwidth == 16:
        words = _as_words(tl.reshape(x, (ROWS, GROUPS, 2, 2, 4, 2)))
        even, odd = tl.split(tl.reshape(tl.permute(words, (0, 1, 4, 2, 3)), (ROWS, 4 * GROUPS, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        addresses = (row_starts[:, None] + 8 * tl.arange(0, 4 * GROUPS)[None, :]).to(tl.int64)
        STORE: tl.constexpr = "st.global.v4.b32 [$1], {$2, $3, $4, $5};"
        operands = [addresses, first, second, third, fourth]
        tl.inline_asm_elementwise(STORE, "=r,l,r,r,r,r", operands, tl.int32, is_pure=False, pack=1)
    else:
        tl.store(row_starts[:, None] + tl.arange(0, x.shape[1])[None, :], in_held_order(x))
