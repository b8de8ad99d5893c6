"""A row's *window*: the `lengths` elements from `starts` on, as far as they lie in the tensor."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.rows import start_of


@triton.jit
def load_window(
    starts_ptr: tl.tensor, starts: Rows, lengths_ptr: tl.tensor, lengths: Rows, row: tl.tensor, n: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each `row`'s first element and its length, clamped to `n` elements, as int64s. A pointer may be None."""
    start = tl.zeros(row.shape, tl.int64)
    if starts_ptr is not None:
        start = tl.load(start_of(starts_ptr, starts, row)).to(tl.int64)
    first = tl.minimum(tl.maximum(start, 0), n)
    length = n - first
    if lengths_ptr is not None:
        given = tl.maximum(tl.load(start_of(lengths_ptr, lengths, row)).to(tl.int64), 0)
        length = tl.maximum(tl.minimum(given + tl.minimum(start, 0), length), 0)
    return first, length
