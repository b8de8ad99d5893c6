"""A table's gradient with no atomics: each of its rows adds up the run of slots that chose it, in a fixed order.

Real indices are skewed, so a long run is added up as a tree. See `device/runs.py` for the pieces.

    pieces_kernel           sums each later piece of PIECE slots
    branches_kernel         adds up every PIECE of a run's later pieces, in the position of the first of them
    table_gradient_kernel   adds a run's first PIECE slots and its branches

Up to 2**18 slots of one index, no program adds more than 2 * PIECE terms. The tiles are those of `gather.py`.
"""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import load_factors, load_rows, parts_in
from triton_ops.device.runs import later_piece, run_of
from triton_ops.ops.sparse.kernels.gather import columns_in_tile, store_sums, tile_of

PIECE = tl.constexpr(64)


@triton.jit
def terms_kernel(
    values_ptr: tl.tensor,
    order_ptr: tl.tensor,
    slot_rows_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    weights: Rows,
    slots: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """values (rows, k), order (slots,) -> sources, scales (slots,): each sorted slot's row and value.

    That spares every column tile a division and a dependent load. Ragged slots are one row of values, and have
    their own rows in slot_rows (slots,).
    """
    pdl_wait()
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = position < slots
    slot = tl.load(order_ptr + position, mask, other=0)
    row = slot // weights.length
    tl.store(sources_ptr + position, row if slot_rows_ptr is None else tl.load(slot_rows_ptr + slot), mask)
    value = load_factors(values_ptr, weights, row, slot - row * weights.length, mask, DTYPE)
    tl.store(scales_ptr + position, value, mask)


@triton.jit
def _add_slots(
    total: tl.tensor,
    input_ptr: tl.tensor,
    src: Rows,
    sources_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    DTYPE: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tensor:
    """With no input it adds the values alone, which gives a bias's gradient. With no scales, it adds the rows alone.

    The source -1 stands for a row of zeros.
    """
    done, longest = 0, tl.max(count)
    while done < longest:
        slot = done + tl.arange(0, SLOTS)[None, :, None]
        terms = 1.0 if scales_ptr is None else tl.load(scales_ptr + first + slot, slot < count, other=0.0)
        if input_ptr is not None:
            row = tl.load(sources_ptr + first + slot, slot < count, other=-1)
            terms = terms * load_factors(input_ptr, src, row, columns, row >= 0, DTYPE)
        total += tl.sum(terms, 1, keep_dims=True)
        done += SLOTS
    return total


@triton.jit
def _add_sums(
    total: tl.tensor,
    sums_ptr: tl.tensor,
    sums: Rows,
    first: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    STEP: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tensor:
    done, longest = 0, tl.max(count)
    while done < longest:
        number = done + tl.arange(0, SLOTS)[None, :, None]
        total += tl.sum(load_rows(sums_ptr, sums, first + number * STEP, columns, number < count), 1, keep_dims=True)
        done += SLOTS
    return total


@triton.jit
def pieces_kernel(
    input_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    src: Rows,
    sums: Rows,
    slots: tl.tensor,
    n: tl.tensor,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """input (rows, d), sources, scales (slots,) -> sums (windows, d), with the later piece of each window."""
    pdl_wait(launch_dependents=False)
    window, column_tile = tile_of(sums.total, ROWS)
    columns, total = columns_in_tile(sums, column_tile, WIDTH), tl.zeros((ROWS, 1, WIDTH), tl.float32)
    _, first, _, left = later_piece(keys_ptr, starts_ptr, window, slots, n, PIECE)
    count = tl.minimum(left, PIECE)
    total = _add_slots(total, input_ptr, src, sources_ptr, scales_ptr, first, count, columns, DTYPE, SLOTS)
    store_sums(sums_ptr, sums, window, columns, total, count > 0)


@triton.jit
def branches_kernel(
    keys_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    sums: Rows,
    slots: tl.tensor,
    n: tl.tensor,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Adds up every `PIECE` of a run's later pieces in sums (windows, d), in place."""
    pdl_wait(launch_dependents=False)
    window, column_tile = tile_of(sums.total, ROWS)
    columns, total = columns_in_tile(sums, column_tile, WIDTH), tl.zeros((ROWS, 1, WIDTH), tl.float32)
    _, _, number, left = later_piece(keys_ptr, starts_ptr, window, slots, n, PIECE)
    count = tl.where((number % PIECE == 1) & (left > PIECE), tl.minimum(parts_in(left, PIECE), PIECE), 0)
    total = _add_sums(total, sums_ptr, sums, window, count, columns, 1, SLOTS)
    tl.debug_barrier()  # several threads may hold one element
    store_sums(sums_ptr, sums, window, columns, total, count > 0)


@triton.jit
def table_gradient_kernel(
    input_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    result_ptr: tl.tensor,
    src: Rows,
    sums: Rows,
    dst: Rows,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACCUMULATES: tl.constexpr,
    HAS_BRANCHES: tl.constexpr,
) -> None:
    """input (rows, d), starts (n + 1,), sources, scales (slots,), sums (windows, d) -> result (n, d).

    `sums_ptr` is None where there are too few slots for a second piece. If it `ACCUMULATES`, it adds to a float32
    result, and leaves alone the rows that no slot chose. Where no run can have more than `PIECE` pieces, the plan
    leaves the branches out, and it adds the pieces themselves.
    """
    pdl_wait(launch_dependents=False)
    index, column_tile = tile_of(dst.total, ROWS)
    columns, total = columns_in_tile(dst, column_tile, WIDTH), tl.zeros((ROWS, 1, WIDTH), tl.float32)
    start, length = run_of(starts_ptr, index, dst.total)
    count = tl.minimum(length, PIECE)
    if ACCUMULATES:
        total = load_rows(result_ptr, dst, index, columns, length > 0)
    total = _add_slots(total, input_ptr, src, sources_ptr, scales_ptr, start, count, columns, DTYPE, SLOTS)
    if sums_ptr is not None:
        STEP: tl.constexpr = PIECE if HAS_BRANCHES else 1
        branches = tl.cdiv((tl.maximum(length, 1) - 1) // PIECE, STEP)
        total = _add_sums(total, sums_ptr, sums, start // PIECE + 1, branches, columns, STEP, SLOTS)
    if ACCUMULATES:
        tl.debug_barrier()  # several threads may hold one element
    store_sums(result_ptr, dst, index, columns, total, length > 0 if ACCUMULATES else index < dst.total)
