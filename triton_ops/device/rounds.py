"""Selection by rounds: several short rows lie in one program's registers, and each round takes their next best.

The keys have the shape (BLOCK / SPAN, ROWS, SPAN): threads share a `SPAN` of columns, and the first axis lies in each
thread's registers. The winners are flat, `POSITIONS` to a row, of which the first k count.
"""

import triton
import triton.language as tl

from triton_ops.device.keys import count_above, largest
from triton_ops.device.layout import log2, partner, spread


@triton.jit
def tile_coordinates(ROWS: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    """Each key's row, the column at which its span starts, and its position in the span.

    They are flat, because Triton's choice of threads for three axes differs between its versions.
    """
    flat = tl.arange(0, ROWS * BLOCK)
    return flat // SPAN % ROWS, flat // (ROWS * SPAN) * SPAN, flat % SPAN


@triton.jit
def columns_of(keys: tl.tensor) -> tl.tensor:
    SPAN: tl.constexpr = keys.shape[2]
    return tl.arange(0, keys.shape[0])[:, None, None] * SPAN + tl.arange(0, SPAN)[None, None, :]


@triton.jit
def best_columns(keys: tl.tensor, k: tl.tensor, POSITIONS: tl.constexpr) -> tl.tensor:
    """Returns each row's k best columns in order, then repeats of the best. Keys must leave bits for a column."""
    return best_among(keys, columns_of(keys), k, keys.shape[0] * keys.shape[2] - 1, POSITIONS)


@triton.jit
def best_among(
    keys: tl.tensor, columns: tl.tensor, k: tl.tensor, LAST: tl.constexpr, POSITIONS: tl.constexpr
) -> tl.tensor:
    """Is `best_columns` for keys from any `columns` up to the `LAST`, whose bits are all ones.

    Each element becomes one distinct integer:  | key | last column - column |
    """
    shifted = keys.to(tl.uint32) << 16 if keys.dtype == tl.uint16 else keys << log2(LAST + 1)
    packed = shifted | (columns ^ LAST).to(shifted.dtype)
    best = tl.max(tl.max(packed, 0), 1, keep_dims=True)
    winners = tl.broadcast_to(best.to(tl.int32), (keys.shape[1], POSITIONS))
    position = 1
    while position < k:
        # Subtracting the last winner wraps all that is below it to the top, in order, so nothing has to be removed.
        best += tl.max(tl.max(packed - best[None, :, :], 0), 1, keep_dims=True)
        winners = tl.where(tl.arange(0, POSITIONS)[None, :] == position, best.to(tl.int32), winners)
        position += 1
    return (spread(winners) & LAST) ^ LAST


@triton.jit
def missed_any(keys: tl.tensor, chosen: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Whether some row has a key that was not chosen and beats one that was."""
    worst = tl.min(chosen, 1, keep_dims=True)
    in_use = tl.arange(0, chosen.shape[1])[None, :] < k
    return count_above(keys, worst[None, :, :], largest()) > tl.sum(((chosen > worst) & in_use).to(tl.int32))


@triton.jit
def rank(scores: tl.tensor, k: tl.tensor, POSITIONS: tl.constexpr) -> tl.tensor:
    """Where a stable descending sort would put each of a row's first k scores. They meet in Gray code order."""
    position = tl.arange(0, scores.numel) % POSITIONS
    other, other_position, rank = scores, position, tl.zeros(scores.shape, tl.int32)
    for meeting in tl.static_range(1, POSITIONS):
        other, other_position = partner(other, meeting & -meeting), other_position ^ (meeting & -meeting)
        rank += (((other > scores) | ((other == scores) & (other_position < position))) & (other_position < k)).to(
            tl.int32
        )
    return rank
