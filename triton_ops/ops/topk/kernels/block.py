"""Block: one program holds one whole row in its registers."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.bitonic import best_first
from triton_ops.device.keys import to_key
from triton_ops.device.loads import load_between, load_padded
from triton_ops.device.pdl import FEW_PROGRAMS, pdl_wait
from triton_ops.device.rows import Winners, readable_length, row_offset, store_winners
from triton_ops.device.smem import program_smem
from triton_ops.device.softmax import PART_WIDTH, capped, of_row, partials_of, store_partials
from triton_ops.ops.topk.kernels.candidates import bounds, lane_maxima, list_candidates, list_candidates_by_key
from triton_ops.ops.topk.kernels.finish import Source, copy_listed, finish, sort_all
from triton_ops.ops.topk.kernels.windows import finish_window, take_window


@triton.jit
def block_kernel(
    input_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    smem_fallback_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    src: Rows,
    lengths: Rows,
    dst: Rows,
    positions: tl.tensor,
    UNFILLED_BITS: tl.constexpr,
    ORDER: tl.constexpr,
    SORTED: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    BUCKETS: tl.constexpr,
    SMEM_BYTES: tl.constexpr,
    ONLY_WINNERS: tl.constexpr,
) -> None:
    """input (rows, n) -> values, indices (rows, k). It bounds the k-th key, lists what passes, and sorts only that.

    The bound comes from a few maxima and is only a starting point: `list_candidates` counts every key against it and
    searches on until the list fits. Where too many win for that to pay, the whole row is sorted, by the network if
    there are no `SMEM_BYTES`. Or, in index order, it is searched until the list has `ONLY_WINNERS`.
    """
    IS_FOLLOWED: tl.constexpr = (lengths_ptr is not None and positions is None) or partials_ptr is not None
    pdl_wait(launch_dependents=IS_FOLLOWED or tl.num_programs(0) <= FEW_PROGRAMS)
    row, k = tl.program_id(0), dst.length
    length = readable_length(src, lengths_ptr, lengths, row)
    row_start, winners = input_ptr + row_offset(src, row), Winners(values_ptr, indices_ptr, row)
    if positions is not None and not SORTED:
        if length <= k:
            take_window(row_start, winners, src, dst, length, positions, UNFILLED_BITS)
            return
    columns = tl.arange(0, BLOCK)
    VECTOR: tl.constexpr = src.align
    if VECTOR > 1:
        x = load_between(row_start, src, columns, True, 0, length, lengths_ptr is not None, ORDER)
    else:
        x = load_padded(row_start, src, columns, columns < length, ORDER)
    if partials_ptr is not None:
        by_part = tl.reshape(
            capped(x, columns < length, softcap), (max(BLOCK // PART_WIDTH, 1), min(BLOCK, PART_WIDTH))
        )
        partials = partials_of(by_part, of_row(inverse_temperature, row, src.total))
        part, parts = tl.arange(0, by_part.shape[0])[:, None], tl.cdiv(length, PART_WIDTH)
        store_partials(partials_ptr, row, part, parts, partials, part < parts)
    source = Source(row_start, length, None)
    if SMEM_BYTES is None:
        wins, best = columns < k, best_first(to_key(x, ORDER), columns, x.dtype.primitive_bitwidth)
        values = load_padded(row_start, src, best, wins & (best < length), ORDER)
        store_winners(winners, dst, columns, values, best, wins)
    elif ONLY_WINNERS:
        smem = program_smem(smem_fallback_ptr, SMEM_BYTES)
        _, low, high = lane_maxima(x, k, ORDER, LANES, VECTOR)
        list_candidates_by_key(to_key(x, ORDER), (low, high), k, k, smem, VECTOR)
        copy_listed(smem, None, k, source, src, winners, dst, ORDER, WIDTH)
    elif SORTED and WIDTH >= BLOCK:
        smem = program_smem(smem_fallback_ptr, SMEM_BYTES)
        sort_all(tl.maximum(length, k), k, source, src, smem, winners, dst, ORDER, WIDTH, BUCKETS)
    else:
        smem = program_smem(smem_fallback_ptr, SMEM_BYTES)
        low, high = bounds(x, k, WIDTH, ORDER, LANES, VECTOR)
        count, low = list_candidates(x, (low, high), k, WIDTH, 0, smem, ORDER, VECTOR)
        finish(count, (low, high), source, src, smem, winners, dst, ORDER, SORTED, WIDTH, BUCKETS)
    finish_window(winners, src, dst, length, positions, UNFILLED_BITS)
