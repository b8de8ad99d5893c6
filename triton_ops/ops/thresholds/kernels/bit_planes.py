"""Selection among keys in registers, a bit at a time. It takes the same steps on any data, and guesses nothing.

A thread's 32 keys are transposed into *bit planes*: bitmasks that hold the same bit of each. Another bitmask marks the
keys that are still `alive`. One instruction then counts which of those have the next bit set, and so a bit costs a few
instructions for 32 keys.

Keys have the shape (ROWS, BITMASKS, 32), and planes (ROWS, BITMASKS). A thread loads `VECTOR` neighbours at once, so
bit j of bitmask w stands for the item

    | j // VECTOR | w | j % VECTOR |
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.bitmasks import count_bits
from triton_ops.device.keys import as_key, smallest, to_key
from triton_ops.device.layout import log2
from triton_ops.device.loads import load_padded
from triton_ops.device.pdl import pdl_wait
from triton_ops.device.portable import interleaved, prefetch
from triton_ops.device.reductions import sums_and_maxima
from triton_ops.device.rows import Winners, row_length, start_of, widened
from triton_ops.ops.thresholds.kernels.ranks import ranks_among, store_found

MOST_KEYS = 2**15  # in a row, because two searches share the 32 bits of one sum


class Search(NamedTuple):
    """The wanted key has this `rank`, from 1, among the `size` keys that are `alive`. Both are columns."""

    alive: tl.tensor
    rank: tl.tensor
    size: tl.tensor


@triton.jit
def items_of(ROWS: tl.constexpr, BITMASKS: tl.constexpr, VECTOR: tl.constexpr, ACROSS: tl.constexpr) -> tl.tuple:
    """Each key's row and item, flat. `ACROSS`, neighbouring threads take neighbouring rows."""
    flat = tl.arange(0, ROWS * BITMASKS * 32)
    if ACROSS:
        return flat % ROWS, flat // ROWS
    else:
        PERIOD: tl.constexpr = BITMASKS * VECTOR
        return flat // PERIOD % ROWS, flat // (ROWS * PERIOD) * PERIOD + flat % PERIOD


@triton.jit
def by_bitmask(keys: tl.tensor, ROWS: tl.constexpr, VECTOR: tl.constexpr, ACROSS: tl.constexpr) -> tl.tensor:
    """Arranges keys that were loaded by `items_of` as (ROWS, BITMASKS, 32). None of them leaves its thread."""
    BITMASKS: tl.constexpr = keys.numel // (ROWS * 32)
    if ACROSS:
        return tl.permute(tl.reshape(keys, (32, BITMASKS, ROWS)), (2, 1, 0))
    else:
        by_vector = tl.permute(tl.reshape(keys, (32 // VECTOR, ROWS, BITMASKS, VECTOR)), (1, 2, 0, 3))
        return tl.reshape(by_vector, (ROWS, BITMASKS, 32))


@triton.jit
def first_items(bitmasks: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Returns the item of each bitmask's lowest set bit. For m = 0b1100, (m - 1) & ~m = 0b0011 counts up to it."""
    position, bitmask = count_bits((bitmasks - 1) & (bitmasks ^ 0xFFFFFFFF)), tl.arange(0, bitmasks.shape[1])[None, :]
    return (position // VECTOR * bitmasks.shape[1] + bitmask) * VECTOR + position % VECTOR


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Splits the last of three axes."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], x.shape[1], 2, x.shape[2] // 2)), (0, 1, 3, 2)))


@triton.jit
def bit_planes_of(keys: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """Returns the bit planes, highest first. Each step halves the fields, as `interleaved` draws it."""
    HALF: tl.constexpr = keys.shape[2] // 2
    if BITS == 64:
        planes = bit_planes_of((keys >> 32).to(tl.uint32), 32) + bit_planes_of(keys.to(tl.uint32), 32)
    elif HALF == 0:
        planes = (tl.reshape(keys, (keys.shape[0], keys.shape[1])),)
    else:
        first, second = _halves(keys)
        if BITS <= HALF:
            planes = bit_planes_of(first | (second << HALF), BITS)
        else:
            upper, lower = interleaved(first, second, HALF)
            planes = bit_planes_of(upper, HALF) + bit_planes_of(lower, HALF)
    return planes


@triton.jit
def _sum_of_rows(x: tl.tensor) -> tl.tensor:
    if x.shape[0] == 1:
        return sums_and_maxima((x.to(tl.uint32),), 1, AMONG_OTHERS=True)[0].to(tl.int32)
    else:
        return tl.sum(x, 1, keep_dims=True)


@triton.jit
def count_in_rows(bitmasks: tl.tensor) -> tl.tensor:
    return _sum_of_rows(count_bits(bitmasks))


@triton.jit
def among_all(planes: tl.tuple, rank: tl.tensor) -> Search:
    """Padding takes part as the key 0 in the last items, where it loses every tie."""
    column = tl.zeros((planes[0].shape[0], 1), tl.int32)
    return Search(tl.zeros_like(planes[0]) | 0xFFFFFFFF, column + rank.to(tl.int32), column + planes[0].shape[1] * 32)


@triton.jit
def _decided(search: Search, plane: tl.tensor, ones: tl.tensor) -> Search:
    """The `ones` alive keys that have this bit are better than the others."""
    is_clear = (ones - search.rank) >> 31  # -1 or 0, which takes half the instructions that selections would
    alive = search.alive & (plane ^ is_clear.to(tl.uint32))
    return Search(alive, search.rank - (ones & is_clear), (ones ^ is_clear) + ((search.size + 1) & is_clear))


@triton.jit
def _narrowed(searches: tl.tuple, plane: tl.tensor) -> tl.tuple:
    if len(searches) == 1:
        return (_decided(searches[0], plane, count_in_rows(searches[0].alive & plane)),)
    else:
        both = count_bits(searches[0].alive & plane) + (count_bits(searches[1].alive & plane) << 16)
        ones = _sum_of_rows(both)
        return _decided(searches[0], plane, ones & 0xFFFF), _decided(searches[1], plane, (ones >> 16) & 0xFFFF)


@triton.jit
def _is_undecided(searches: tl.tuple) -> tl.tensor:
    return tl.max(searches[0].size | searches[len(searches) - 1].size) > 1


@triton.constexpr_function
def _positions_before(distance: int) -> int:
    """Marks the bits that come first in their pairs at this distance: 0b...0101 for 1, and 0b...0011 for 2."""
    return 0xFFFFFFFF // (2**distance + 1)


@triton.jit
def _among_ties(search: Search, VECTOR: tl.constexpr) -> Search:
    """Once the ties that are alive lie in one vector of each bitmask, they are in the order of the bitmasks."""
    counts = count_bits(search.alive)
    rank = search.rank - (tl.cumsum(counts, 1) - counts)
    own = Search(tl.where((rank > 0) & (rank <= counts), search.alive, 0), rank, counts)
    for bit in tl.static_range(log2(VECTOR) - 1, -1, -1):
        earlier = tl.full((), _positions_before(1 << bit), tl.uint32)
        own = _decided(own, earlier, count_bits(own.alive & earlier))
    return Search(own.alive, search.rank, search.size)


@triton.jit
def narrow(planes: tl.tuple, searches: tl.tuple, differing: tl.tensor = None) -> tl.tuple:
    """Narrows one or two searches until only ties are alive. The keys agree above the highest bit of `differing`."""
    STEP: tl.constexpr = 2 if differing is None else 4  # bits between two checks
    # Among several rows, a check pays only where they are very short, and lie in one warp.
    MAY_END: tl.constexpr = planes[0].shape[0] == 1 or (planes[0].shape[0] == 32 and planes[0].shape[1] == 1)
    for first in tl.static_range(0, len(planes), STEP):
        if differing is not None:
            is_needed = _is_undecided(searches) & (differing >> (len(planes) - first - STEP) != 0)
        else:
            is_needed = _is_undecided(searches) if MAY_END and first >= 8 + len(planes) // 4 else True
        if is_needed:
            for bit in tl.static_range(first, first + STEP):
                searches = _narrowed(searches, planes[bit])
    return searches


@triton.jit
def items_by_order(searches: tl.tuple, VECTOR: tl.constexpr) -> tl.tuple:
    """Returns the items at which the first and the last search end, if ties go to the lowest item.

    One sum carries both:  | last search's item, 16 bits | first search's item, 16 bits |
    """
    if searches[0].alive.shape[0] > 1 or _is_undecided(searches):
        for bit in tl.static_range(4, log2(VECTOR) - 1, -1):
            searches = _narrowed(searches, tl.full((), _positions_before(1 << bit), tl.uint32))
        searches = [_among_ties(each, VECTOR) for each in searches]
    own = [tl.where(each.alive != 0, first_items(each.alive, VECTOR), 0) for each in searches]
    items = _sum_of_rows(own[0] + (own[len(own) - 1] << 16)) + tl.zeros_like(searches[0].rank)
    return items & 0xFFFF, items >> 16


@triton.jit
def _smallest_floats(planes: tl.tuple, DTYPE: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    """Turns the planes of floats' own bits into those of `to_key`'s keys, and marks which are no NaN.

        planes:  | sign | exponent ... | fraction ... |     a NaN has all of the exponent and some of the fraction

    A bitmask serves 32 elements, so this takes a third of the instructions.
    """
    FIRST_OF_FRACTION: tl.constexpr = len(planes) - DTYPE.fp_mantissa_width
    has_top_exponent, has_exponent, has_fraction = planes[1], planes[1], planes[FIRST_OF_FRACTION]
    for bit in tl.static_range(2, FIRST_OF_FRACTION):
        has_top_exponent, has_exponent = has_top_exponent & planes[bit], has_exponent | planes[bit]
    for bit in tl.static_range(FIRST_OF_FRACTION, len(planes)):
        has_fraction |= planes[bit]
    is_number, is_negative = (has_top_exponent & has_fraction) ^ 0xFFFFFFFF, planes[0] & (has_exponent | has_fraction)
    keys: tl.tuple = (is_negative & is_number,)
    for bit in tl.static_range(1, len(planes)):
        keys += ((planes[bit] ^ is_negative ^ 0xFFFFFFFF) & is_number,)
    return keys, is_number


@triton.jit
def bit_planes_kernel(
    input_ptr: tl.tensor,
    ks_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    numbers_ptr: tl.tensor,
    k: tl.tensor,
    src: Rows,
    ks: Rows,
    dst: Rows,
    ORDER: tl.constexpr,
    PAIR: tl.constexpr,
    NANS: tl.constexpr,
    METHOD: tl.constexpr,
    ROWS: tl.constexpr,
    BITMASKS: tl.constexpr,
    ACROSS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """input (rows, n), perhaps ks (rows, groups) -> values, indices (rows, groups * (1 + PAIR)).

    One program holds whole rows. Where rows are few, the programs along the grid's second axis share out a row's groups
    of ranks. A row that fills a multiprocessor leaves it nothing to load meanwhile, so it prefetches the one so many
    `AHEAD`.
    """
    pdl_wait()
    first_row, n = widened(tl.program_id(0), src.total) * ROWS, src.length
    row, column = items_of(ROWS, BITMASKS, src.align, ACROSS)
    x = load_padded(start_of(input_ptr, src, first_row + row), src, column, column < row_length(src), ORDER)
    if AHEAD:
        prefetch(start_of(input_ptr, src, first_row + AHEAD), n * (x.dtype.primitive_bitwidth // 8))
    if x.dtype.is_floating() and ORDER == smallest():
        planes = bit_planes_of(by_bitmask(as_key(x), ROWS, src.align, ACROSS), x.dtype.primitive_bitwidth)
        planes, is_number = _smallest_floats(planes, x.dtype)
        numbers = n if NANS == "last" else count_in_rows(is_number)  # padding is a NaN
    else:
        numbers = n
        planes = bit_planes_of(by_bitmask(to_key(x, ORDER), ROWS, src.align, ACROSS), x.dtype.primitive_bitwidth)

    row = first_row + tl.arange(0, ROWS)[:, None]
    row_start, winners = start_of(input_ptr, src, row), Winners(values_ptr, indices_ptr, row)
    if numbers_ptr is not None:
        tl.store(numbers_ptr + row, numbers, (row < src.total) & (tl.program_id(1) == 0))
    position = tl.program_id(1) * (1 + PAIR)
    while position < dst.length:
        rank, following = ranks_among(numbers, k, ks_ptr, ks, row, position // (1 + PAIR), n, NANS, METHOD)
        searches = (among_all(planes, rank), among_all(planes, following)) if PAIR else (among_all(planes, rank),)
        columns = items_by_order(narrow(planes, searches), src.align)
        store_found(row_start, src, columns, winners, dst, position, PAIR)
        position += tl.num_programs(1) * (1 + PAIR)
