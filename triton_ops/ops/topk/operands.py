"""What the launches of every top-k algorithm share."""

from typing import Any, NamedTuple

import torch

from triton_ops.core import device
from triton_ops.core.device import WARP
from triton_ops.core.integers import round_up
from triton_ops.core.plan import Buffer, Number, Scratch
from triton_ops.core.rows import VECTOR_BYTES
from triton_ops.ops.topk.configs import Selection

# For the kernels that only stream or move data.
COPY_BLOCK = 512
COPY_WARPS = 4

_MOST_SHARED_BYTES = 40 * 1024  # of the 48 KB that a kernel may declare
_ENOUGH_BUCKETS = 2048


class TopkBuffers(NamedTuple):
    """Under the names of the kernels' parameters."""

    input_ptr: Buffer
    values_ptr: Buffer
    indices_ptr: Buffer
    lengths_ptr: Buffer | None = None
    # For a softmax, where `takes_partials` allows. See `kernels/exponentials.py`.
    partials_ptr: Buffer | None = None
    inverse_temperature: Number | Buffer | None = None
    softcap: Number | None = None


def common_arguments(problem: Selection, buffers: TopkBuffers, **more: Any) -> dict[str, Any]:
    """Those that any top-k kernel may take."""
    rows = {"src": problem.src, "dst": problem.dst, "lengths": problem.lengths and problem.lengths.rows, "k": problem.k}
    return {**buffers._asdict(), **rows, "ORDER": problem.order, "SORTED": problem.sorted, **more}


def room_arguments(
    problem: Selection, width: int, warps: int, scratch: Scratch, reserved: int = 0, least: int = 0, runs: int = 0
) -> dict[str, Any]:
    """For the `finish` of a shortlist of `width`, or to sort so many `runs` of a row. See `kernels/room.py`.

    Its part of the room follows so many `reserved` bytes, and has at `least` so many.
    """
    by_network = problem.sorts_by_network and not runs
    by_ranks = problem.sorted and not by_network

    def arguments(places: int, buckets: int) -> dict[str, Any]:
        needed = max(problem.dtype.itemsize, 4) * places + 4 * (buckets + 1) if by_ranks else 4 * places
        nbytes = round_up(reserved + max(needed, least), VECTOR_BYTES)
        return {"ROOM": nbytes, "WIDTH": places, "BUCKETS": buckets if by_ranks else None}

    places = width if by_network else max(width, WARP * warps)  # PTX that adds needs an entry for every thread
    buckets = places * (4 if problem.is_latency_bound else 2)  # more take fewer rounds, and more registers
    shared = arguments(places, max(min(buckets, _ENOUGH_BUCKETS), places))
    if device.HAS_SHARED_ROOMS and shared["ROOM"] <= _MOST_SHARED_BYTES:
        return {**shared, "rooms_ptr": None}
    smallest = arguments(width, width)
    rooms = scratch.take(torch.uint8, problem.rows * max(runs, 1) * smallest["ROOM"], vectors=False)
    return {**smallest, "rooms_ptr": rooms}
