"""Tile: one program holds several short rows, and takes each row's best element k times.

The keys have the shape (BLOCK / SPAN, ROWS, SPAN): threads share a `SPAN` of columns, and the first axis lies in each
thread's registers. The winners are flat, `PLACES` to a row, of which the first k count.
"""

import triton
import triton.language as tl

from triton_ops.kernels.layout import partner, spread
from triton_ops.kernels.rows import at, row_length, row_offset, widened
from triton_ops.kernels.topk.bitonic import log2
from triton_ops.kernels.topk.finish import store_winners
from triton_ops.kernels.topk.order import count_above, load_padded, to_key
from triton_ops.runtime.rows import Rows


@triton.jit
def _row_start(input_ptr: tl.tensor, src: Rows, row: tl.tensor) -> tl.tensor:
    """The last tile's spare rows repeat the last row, which saves masking them."""
    return input_ptr + row_offset(src, tl.minimum(row, src.total - 1))


@triton.jit
def _best_columns(keys: tl.tensor, k: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    """Each row's k best columns, best first; the other places repeat the best. The keys must leave room for a column.

    Each element becomes one distinct integer:  | key | last column - column |
    """
    SPAN: tl.constexpr = keys.shape[2]
    LAST: tl.constexpr = keys.shape[0] * SPAN - 1
    columns = tl.arange(0, keys.shape[0])[:, None, None] * SPAN + tl.arange(0, SPAN)[None, None, :]
    packed = (keys << log2(LAST + 1)) | (columns ^ LAST).to(keys.dtype)
    best = tl.max(tl.max(packed, 0), 1, keep_dims=True)
    winners = tl.broadcast_to(best.to(tl.int32), (keys.shape[1], PLACES))
    place = 1
    while place < k:
        # Subtracting the last winner wraps all that is below it to the top, in order, so nothing has to be removed.
        best += tl.max(tl.max(packed - best[None, :, :], 0), 1, keep_dims=True)
        winners = tl.where(tl.arange(0, PLACES)[None, :] == place, best.to(tl.int32), winners)
        place += 1
    return (spread(winners) & LAST) ^ LAST


@triton.jit
def _missed_any(keys: tl.tensor, chosen: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Whether some row has a key that was not chosen and beats one that was."""
    worst = tl.min(chosen, 1, keep_dims=True)
    in_use = tl.arange(0, chosen.shape[1])[None, :] < k
    return count_above(keys, worst[None, :, :]) > tl.sum(((chosen > worst) & in_use).to(tl.int32))


@triton.jit
def _rank(scores: tl.tensor, k: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    """Where a stable descending sort would put each of a row's first k scores. They meet in Gray code order."""
    place = tl.arange(0, scores.numel) % PLACES
    other, other_place, rank = scores, place, tl.zeros(scores.shape, tl.int32)
    for meeting in tl.static_range(1, PLACES):
        other, other_place = partner(other, meeting & -meeting), other_place ^ (meeting & -meeting)
        rank += (((other > scores) | ((other == scores) & (other_place < place))) & (other_place < k)).to(tl.int32)
    return rank


@triton.jit
def tile_kernel(
    input_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    src: Rows,
    dst: Rows,
    LARGEST: tl.constexpr,
    SORTED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    """Rounds on 32 bits cost a third of those on 64, but a 32-bit key leaves no room there for its column.

    So float32 drops low bits, and its winners are a guess. Equal keys stay equal and are taken in column order; hence
    the guess is the right set unless a better key was left out, and the whole keys then put it in order. A tile that
    guessed wrong repeats the rounds on 64 bits. int32, whose values differ mostly in their low bits, starts there.
    """
    DTYPE: tl.constexpr = input_ptr.dtype.element_ty
    k, first_row = dst.length, widened(tl.program_id(0), src.total) * ROWS

    # Loaded flat, because Triton's choice of threads for three axes differs between its versions.
    flat = tl.arange(0, ROWS * BLOCK)
    column = flat // (ROWS * SPAN) * SPAN + flat % SPAN
    row_start = _row_start(input_ptr, src, first_row + flat // SPAN % ROWS)
    x = load_padded(row_start, src, column, column < row_length(src), LARGEST)
    keys = tl.reshape(to_key(x, LARGEST), (BLOCK // SPAN, ROWS, SPAN))

    if DTYPE == tl.float32:
        winners = _best_columns(keys >> log2(BLOCK), k, PLACES)
    elif DTYPE.primitive_bitwidth == 32:
        winners = _best_columns(keys.to(tl.uint64), k, PLACES)
    else:
        winners = _best_columns(keys, k, PLACES)

    row, place = first_row + tl.arange(0, ROWS * PLACES) // PLACES, tl.arange(0, ROWS * PLACES) % PLACES
    winners_row = _row_start(input_ptr, src, row)
    values = tl.load(at(winners_row, src, winners))
    if DTYPE == tl.float32:
        if _missed_any(keys, tl.reshape(to_key(values, LARGEST), (ROWS, PLACES)), k):
            winners = _best_columns(keys.to(tl.uint64), k, PLACES)
            values = tl.load(at(winners_row, src, winners))

    wanted = (row < src.total) & (place < k)
    if not SORTED:
        place = _rank(-winners, k, PLACES)
    elif DTYPE == tl.float32:
        place = _rank(to_key(values, LARGEST), k, PLACES)
    store_winners(values_ptr, indices_ptr, dst, row, place, values, winners, wanted)
