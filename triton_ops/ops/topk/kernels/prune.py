"""Prune: select among the chunks' maxima first, and read only the k chosen chunks again."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.keys import as_key, key_type, largest
from triton_ops.device.layout import spread
from triton_ops.device.loads import load_between
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.rows import Winners, aligned_start, readable_length, row_offset
from triton_ops.device.smem import program_smem, smem_load
from triton_ops.ops.topk.kernels.candidates import lane_maxima, list_candidates, list_candidates_by_key
from triton_ops.ops.topk.kernels.finish import Source, finish
from triton_ops.ops.topk.kernels.maxima import group_maxima
from triton_ops.ops.topk.kernels.windows import finish_window, take_window


@triton.jit
def _streamed_maxima(
    origin: tl.tensor,
    skew: tl.tensor,
    length: tl.tensor,
    src: Rows,
    HAS_LENGTHS: tl.constexpr,
    ORDER: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns a row's maxima in registers. Stored, they are only 2% more bytes, but writes between reads cost 6%."""
    maxima, group = tl.zeros((BLOCK // GROUP, GROUP), key_type(origin.dtype.element_ty)), tl.zeros((), tl.int32)
    while group * (GROUP * CHUNK) < length + skew:
        best = spread(group_maxima(origin, skew, length, src, group * GROUP, HAS_LENGTHS, ORDER, CHUNK, GROUP))
        maxima = tl.where(tl.arange(0, BLOCK // GROUP)[:, None] == group, best[None, :], maxima)
        group += 1
    return spread(maxima)


@triton.jit
def prune_kernel(
    input_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    smem_fallback_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    src: Rows,
    lengths: Rows,
    dst: Rows,
    chunks: tl.tensor,
    positions: tl.tensor,
    UNFILLED_BITS: tl.constexpr,
    ORDER: tl.constexpr,
    SORTED: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BUCKETS: tl.constexpr,
    SMEM_BYTES: tl.constexpr,
) -> None:
    """input (rows, n), perhaps maxima (rows, chunks) -> values, indices (rows, k), with one program a row.

    With a `GROUP` it streams the row itself; with none, the maxima are already stored. It is exact on any data: if an
    element's chunk is not chosen, then k chunks each hold an element that is better, or equal and earlier, because ties
    between maxima go to the lower chunk.
    """
    pdl_wait()
    row, k = tl.program_id(0), dst.length
    length = readable_length(src, lengths_ptr, lengths, row)
    row_start, winners = input_ptr + row_offset(src, row), Winners(values_ptr, indices_ptr, row)
    if positions is not None and not SORTED:
        if length <= k:
            take_window(row_start, winners, src, dst, length, positions, UNFILLED_BITS)
            return
    origin, skew = aligned_start(row_start, src)
    chosen = program_smem(smem_fallback_ptr, SMEM_BYTES)
    smem = chosen + 2 * CHOSEN

    if GROUP is None:
        chunks = chunks // 16 * 16  # already so, but now the compiler knows
        maxima_ptr += row.to(tl.int64) * chunks
        maxima = as_key(tl.load(maxima_ptr + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < chunks, other=0))
    else:
        maxima = _streamed_maxima(origin, skew, length, src, lengths_ptr is not None, ORDER, CHUNK, GROUP, BLOCK)
    VECTOR: tl.constexpr = 128 // input_ptr.dtype.element_ty.primitive_bitwidth
    _, low, high = lane_maxima(maxima, k, largest(), LANES, VECTOR if GROUP is None else 1)
    count, low = list_candidates_by_key(maxima, (low, high), k, CHOSEN, chosen, VECTOR if GROUP is None else 1)

    # Triton would lay a strided load of two axes out column by column, and 3.6 miscompiles reductions over that.
    LOAD: tl.constexpr = VECTOR if src.contiguous else 1
    item = tl.arange(0, CHOSEN * CHUNK // LOAD) * LOAD
    columns = smem_load(chosen, item // CHUNK, tl.uint16).to(tl.int32) * CHUNK + item % CHUNK
    is_listed = item < count * CHUNK
    if src.contiguous:
        columns = tl.multiple_of(columns, LOAD)[:, None] + tl.arange(0, LOAD)[None, :]
        is_listed = tl.broadcast_to(is_listed[:, None], columns.shape)
    x = load_between(origin, src, columns, is_listed, skew, length + skew, lengths_ptr is not None, ORDER)
    first = tl.where(smem_load(chosen, tl.zeros_like(skew), tl.uint16) == 0, skew, 0)
    count, low = list_candidates(tl.ravel(x), (low, high), k, WIDTH, first, smem, ORDER, LOAD)
    source = Source(row_start, length, None, skew, chosen)
    finish(count, (low, high), source, src, smem, winners, dst, ORDER, SORTED, WIDTH, BUCKETS, CHUNK)
    finish_window(winners, src, dst, length, positions, UNFILLED_BITS)
