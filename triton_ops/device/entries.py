"""An element as one integer, its *entry*. A larger entry comes first in top-k's order, and no two of a row are equal.

    | key, 32 bits | column with its bits inverted, 32 bits |

So a list of entries needs no order, and ties need no thought. No element has the entry 0, which serves as padding.
"""

import triton
import triton.language as tl

from triton_ops.device.keys import to_key


@triton.jit
def entry_of(x: tl.tensor, column: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    return (to_key(x, ORDER).to(tl.uint64) << 32) | (column.to(tl.uint32) ^ 0xFFFFFFFF).to(tl.uint64)


@triton.jit
def key_in(entry: tl.tensor) -> tl.tensor:
    return (entry >> 32).to(tl.uint32)


@triton.jit
def column_in(entry: tl.tensor) -> tl.tensor:
    return (entry.to(tl.uint32) ^ 0xFFFFFFFF).to(tl.int32)


@triton.jit
def best_entry() -> tl.tensor:
    """Returns an entry that no other is above."""
    return tl.full((), 2**64 - 1, tl.uint64)
