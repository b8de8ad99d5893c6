"""What a row that is shorter than k leaves in its last places.

Every algorithm reads such a row as if it went on in padding, which loses every tie and so comes last in the result.
"""

import triton
import triton.language as tl

from triton_ops.core.rows import Rows
from triton_ops.kernels.overlap import await_previous_launch
from triton_ops.kernels.rows import places_of, readable_length
from triton_ops.kernels.topk.collect import Winners, store_winners
from triton_ops.kernels.topk.order import unsigned_type


@triton.jit
def padding_kernel(
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    dst: Rows,
    lengths: Rows,
    VALUE_BITS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    await_previous_launch()
    DTYPE: tl.constexpr = values_ptr.dtype.element_ty
    row, place = places_of(dst, ROWS, WIDTH)
    filled = readable_length(dst, lengths_ptr, lengths, row)
    unfilled = (row < dst.total) & (place >= filled) & (place < dst.length)
    value = tl.full((), VALUE_BITS, unsigned_type(DTYPE.primitive_bitwidth)).to(DTYPE, bitcast=True)
    store_winners(Winners(values_ptr, indices_ptr, row), dst, place, value, tl.full((), -1, tl.int64), unfilled)
