"""Groups the slots of a tensor of indices by their index, and cuts each group into pieces that a program can take.

A stable sort of the slots leaves a *run* for each index, with padding after the last. A run is cut every `LENGTH`
slots from its own start. Its first piece is found by its index. A later piece is found by the window of `LENGTH` sorted
slots in which it starts: its run covers that window's first slot, so no window has two such pieces.

    windows         |0      |1      |2            LENGTH = 4
    sorted indices   0 0 1 1 1 1 1 1 1 1 1 2
    first pieces     ^   ^                 ^
    later pieces                 ^       ^

So the work is even whatever the indices are, and the host need not know how many pieces there are.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import at, start_of


@triton.jit
def load_indices(
    indices_ptr: tl.tensor, chosen: Rows, row: tl.tensor, slot: tl.tensor, mask: tl.tensor, n: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The indices, and which of them name one of a table's `n` rows."""
    index = tl.load(at(start_of(indices_ptr, chosen, row), chosen, slot), mask, other=0).to(tl.int64)
    return index, mask & (index.to(tl.uint64) < n.to(tl.uint64))


@triton.jit
def nan_from(end: tl.tensor, index: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    """NaN where the index has reached the `end`. That is a mistake, for which a kernel cannot raise an error."""
    return tl.where(index < end, otherwise, float("nan"))


@triton.jit
def _index_at(keys_ptr: tl.tensor, position: tl.tensor, slots: tl.tensor, n: tl.tensor) -> tl.tensor:
    return tl.where(position < slots, tl.load(keys_ptr + position, position < slots), n).to(tl.int64)


@triton.jit
def count_below(sorted_ptr: tl.tensor, x: tl.tensor, length: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Counts the ascending numbers that are below each `x`, by bisection. `step` is the highest set bit of `length`."""
    count = tl.zeros(x.shape, tl.int64)
    while step > 0:
        exists = count + step <= length
        count += tl.where(exists & (tl.load(sorted_ptr + count + step - 1, exists) < x), step, 0)
        step //= 2
    return count


@triton.jit
def run_starts_kernel(
    keys_ptr: tl.tensor, starts_ptr: tl.tensor, slots: tl.tensor, n: tl.tensor, step: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Sorted keys (slots,) -> starts (n + 1,)."""
    pdl_wait()
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(starts_ptr + index, count_below(keys_ptr, index, slots, step), index <= n)


@triton.jit
def run_of(starts_ptr: tl.tensor, index: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the start and the length of an index's run. Padding has none."""
    start = tl.load(starts_ptr + index, index < n, other=0)
    return start, tl.load(starts_ptr + index + 1, index < n, other=0) - start


@triton.jit
def later_piece(
    keys_ptr: tl.tensor, starts_ptr: tl.tensor, window: tl.tensor, slots: tl.tensor, n: tl.tensor, LENGTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Describes the later piece that starts in `window`.

    Returns its index, its start, its number in its run, and the run's slots from it on. Those are 0 if none starts
    there.
    """
    edge = window.to(tl.int64) * LENGTH
    index = _index_at(keys_ptr, edge, slots, n)
    start, length = run_of(starts_ptr, index, n)
    first = edge + start % LENGTH
    left = tl.where(first > start, tl.maximum(start + length - first, 0), 0).to(start.dtype)
    return index, first.to(start.dtype), window - start // LENGTH, left
