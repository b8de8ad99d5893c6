"""The arguments that top-k's kernels share: a selection's pointers and rows, and its shared memory."""

from typing import Any, NamedTuple

import torch

from triton_ops.core import gpu
from triton_ops.core.gpu import WARP
from triton_ops.core.integers import round_up
from triton_ops.core.op import only_if
from triton_ops.core.plan import Buffer, Number, Scratch
from triton_ops.core.tensors import VECTOR_BYTES, as_bits
from triton_ops.ops.topk.problem import Selection
from triton_ops.ops.topk.reference import unfilled_value

MOST_SHARED_BYTES = 40 * 1024  # of the 48 KB that a kernel may declare
_ENOUGH_BUCKETS = 2048


class TopkBuffers(NamedTuple):
    """A selection's pointers, under the names of the kernels' parameters."""

    input_ptr: Buffer
    values_ptr: Buffer
    indices_ptr: Buffer
    lengths_ptr: Buffer | None = None
    # For a softmax, where `takes_partials` allows. See `device/softmax.py`.
    partials_ptr: Buffer | None = None
    inverse_temperature: Number | Buffer | None = None
    softcap: Number | None = None


def common_arguments(problem: Selection, buffers: TopkBuffers, **more: Any) -> dict[str, Any]:
    """Returns the arguments that any top-k kernel may take."""
    rows = {"src": problem.src, "dst": problem.dst, "lengths": problem.lengths, "k": problem.k}
    rows["positions"] = only_if(problem.finishes_windows, problem.k + problem.spare_positions)
    rows["UNFILLED_BITS"] = unfilled_bits(problem) if problem.finishes_windows else None
    return {**buffers._asdict(), **rows, "ORDER": problem.order, "SORTED": problem.sorted, **more}


def smem_arguments(
    problem: Selection, width: int, warps: int, scratch: Scratch, reserved: int = 0, least: int = 0, runs: int = 0
) -> dict[str, Any]:
    """Sizes the shared memory in which to `finish` a list of `width` candidates, or to sort so many `runs` of a row.

    That part of the buffer follows so many `reserved` bytes, and has at `least` so many. See `device/smem.py`.
    """
    by_network = problem.sorts_by_network and not runs
    by_ranks = problem.sorted and not by_network

    def arguments(positions: int, buckets: int) -> dict[str, Any]:
        needed = max(problem.dtype.itemsize, 4) * positions + 4 * (buckets + 1) if by_ranks else 4 * positions
        nbytes = round_up(reserved + max(needed, least), VECTOR_BYTES)
        return {"SMEM_BYTES": nbytes, "WIDTH": positions, "BUCKETS": buckets if by_ranks else None}

    positions = width if by_network else max(width, WARP * warps)  # PTX that adds needs an entry for every thread
    buckets = positions * (4 if problem.is_latency_bound else 2)  # more take fewer rounds, and more registers
    shared = arguments(positions, max(min(buckets, _ENOUGH_BUCKETS), positions))
    if gpu.HAS_INLINE_SMEM and shared["SMEM_BYTES"] <= MOST_SHARED_BYTES:
        return {**shared, "smem_fallback_ptr": None}
    smallest = arguments(width, width)
    fallback = scratch.take(torch.uint8, problem.rows * max(runs, 1) * smallest["SMEM_BYTES"], vectors=False)
    return {**smallest, "smem_fallback_ptr": fallback}


def unfilled_bits(problem: Selection) -> int:
    worst = unfilled_value(problem.dtype, problem.order.largest, "abs" if problem.order.by_abs else "value")
    return int(as_bits(torch.tensor(worst, dtype=problem.dtype, device="cpu"))) % 256**problem.dtype.itemsize
