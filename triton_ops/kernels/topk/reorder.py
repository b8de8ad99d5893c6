"""The kernels around `torch.sort`, which orders the winners of the longest rows."""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.rows import parts_in, row_and_part
from triton_ops.kernels.topk.collect import Winners, store_winners
from triton_ops.kernels.topk.order import to_key


@triton.jit
def sort_keys_kernel(
    winners_ptr: tl.tensor, keys_ptr: tl.tensor, total: tl.tensor, ORDER: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Signed keys that ascend from best to worst. torch cannot sort the values themselves: it misplaces some NaNs."""
    await_previous_launch()
    FLIP: tl.constexpr = (1 << (winners_ptr.dtype.element_ty.primitive_bitwidth - 1)) - 1
    start = tl.program_id(0).to(tl.int64) * BLOCK
    place = start + tl.arange(0, BLOCK)
    if start + BLOCK <= total:  # a mask would make the loads one element wide
        tl.store(keys_ptr + place, to_key(tl.load(winners_ptr + place), ORDER) ^ FLIP)
    else:
        tl.store(keys_ptr + place, to_key(tl.load(winners_ptr + place, place < total), ORDER) ^ FLIP, place < total)


@triton.jit
def permute_kernel(
    winners_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    order_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    dst: Rows,
    BLOCK: tl.constexpr,
) -> None:
    await_previous_launch()
    k = dst.length
    row, part = row_and_part(parts_in(k, BLOCK))
    place = part.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row_start = row.to(tl.int64) * k
    source = tl.load(order_ptr + row_start + place, place < k, other=0)
    values, columns = tl.load(winners_ptr + row_start + source), tl.load(columns_ptr + row_start + source)
    store_winners(Winners(values_ptr, indices_ptr, row), dst, place, values, columns, place < k)
