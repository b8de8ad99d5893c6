"""One round of a radix selection, which top-k and the thresholds share. See `ops/topk/kernels/radix.py`."""

import triton
import triton.language as tl

from triton_ops.core.tensors import Rows
from triton_ops.device.histogram import BUCKETS, histogram
from triton_ops.device.keys import to_key
from triton_ops.device.loads import load_padded

TALLY_SIZE = tl.constexpr(BUCKETS + 1)  # a segment's own tally goes on past the last bucket
OWN_KEYS = tl.constexpr(3)
GRAIN = tl.constexpr(2048)  # segments are multiples of this


@triton.jit
def bucket_of(row_tally_ptr: tl.tensor, rank: tl.tensor) -> tl.tensor:
    return tl.sum((tl.load(row_tally_ptr + tl.arange(0, BUCKETS)) < rank).to(tl.int32)) - 1


@triton.jit
def segment_share(length: tl.tensor, segments: tl.tensor) -> tl.tensor:
    return (((length - 1) // segments // GRAIN).to(tl.int64) + 1) * GRAIN


@triton.jit
def count_buckets(
    origin: tl.tensor,
    src: Rows,
    length: tl.tensor,
    readable: tl.tensor,
    top: tl.tensor,
    shift: tl.tensor,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
    nan_ptr: tl.tensor = None,
    remaining: tl.tensor = 0,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The segment's keys in each bucket, and two keys that enclose them.

    At `nan_ptr` it notes the elements from the first key 0 to the row's end, of which so many are `remaining` here.
    """
    ENCLOSES: tl.constexpr = top.dtype == tl.uint64  # narrower keys have few bytes to skip
    counts, nearest, farthest, done = tl.zeros((BUCKETS,), tl.int32), top, tl.zeros_like(top), 0
    first_nan = length
    while done < length:
        columns = done + tl.arange(0, BLOCK)
        keys = to_key(load_padded(origin, src, columns, columns < readable, ORDER), ORDER)
        if nan_ptr is not None:
            if tl.min(keys) == 0:
                first_nan = tl.minimum(first_nan, tl.min(tl.where(keys == 0, columns, length)))
        distance = top - keys  # keys above `top` wrap around to a distance beyond the buckets
        buckets = tl.where(columns < length, tl.minimum(distance >> shift, BUCKETS).to(tl.int32), BUCKETS)
        counts += histogram(buckets)
        if ENCLOSES:
            nearest = tl.minimum(nearest, tl.min(distance))
            farthest = tl.maximum(farthest, tl.max(tl.where(buckets < BUCKETS, distance, 0)))
        done += BLOCK
    if nan_ptr is not None:
        tl.atomic_max(nan_ptr, (remaining - first_nan).to(nan_ptr.dtype.element_ty), first_nan < length, sem="relaxed")
    if ENCLOSES:
        return counts, top - farthest, top - nearest
    else:
        return counts, top ^ 0xFFFFFFFF, top
