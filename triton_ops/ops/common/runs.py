"""The steps that group the slots of a tensor of indices by their index. See `device/runs.py`."""

from typing import Any, NamedTuple

import torch

from triton_ops.core.gpu import WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2
from triton_ops.core.plan import COPY_WARPS, Buffer, Scratch, Step, launch
from triton_ops.core.tensors import Rows, packed_rows
from triton_ops.device.counting_sort import count_digits_kernel, scatter_digits_kernel
from triton_ops.device.histogram import BUCKETS
from triton_ops.device.runs import run_starts_kernel

_SEARCHES_A_PROGRAM = 128
_MOST_PARTS = 128  # each reads the counts of all
_TILES = (1024, 4096)
_PER_THREAD = 4


class Runs(NamedTuple):
    """The sorted slots, under the names of the kernels' parameters."""

    keys_ptr: Buffer  # ascending
    order_ptr: Buffer  # the slot behind each key, counted along the rows
    starts_ptr: Buffer
    slots: int
    n: int


def run_steps(indices: Buffer, chosen: Rows, n: int, scratch: Scratch) -> tuple[list[Step], Runs]:
    """Returns the launches that sort indices into a table of `n` rows, and where they leave the runs."""
    slots = chosen.total * chosen.length
    if slots >= 2**31:
        raise RuntimeError(f"{slots} indices are too many to group by their row of the table: the limit is 2**31 - 1")
    key_dtype = torch.int32 if n < 2**31 else torch.int64
    keys, order = (scratch.take(dtype, slots, vectors=False) for dtype in (key_dtype, torch.int32))
    runs = Runs(keys, order, scratch.take(torch.int32, n + 1), slots, n)
    with scratch.borrowed():
        steps = _sorting(indices, chosen, runs, scratch)
    searches = {**runs._asdict(), "step": floor_pow2(slots), "BLOCK": _SEARCHES_A_PROGRAM}
    programs = ceil_div(n + 1, _SEARCHES_A_PROGRAM)
    return [*steps, launch(run_starts_kernel, programs, COPY_WARPS, searches, pdl=True)], runs


def _sorting(indices: Buffer, chosen: Rows, runs: Runs, scratch: Scratch) -> list[Step]:
    """The passes write to the buffers of `runs` and to a spare pair in turn, such that the last one ends in `runs`."""
    tile = min(clamp(ceil_pow2(ceil_div(runs.slots, _MOST_PARTS)), *_TILES), max(ceil_pow2(runs.slots), WARP))
    share = ceil_div(runs.slots, tile * _MOST_PARTS)
    parts, warps = ceil_div(runs.slots, tile * share), min(ceil_div(tile, _PER_THREAD * WARP), 16)
    shifts, final = range(0, runs.n.bit_length(), 8), (runs.keys_ptr, runs.order_ptr)
    spare = [scratch.take(each.dtype, runs.slots * (len(shifts) > 1), vectors=False) for each in final]
    common: dict[str, Any] = {"counts_ptr": scratch.take(torch.int32, parts * BUCKETS.value), **runs._asdict()}
    common |= {"share": share, "TILE": tile, "PARTS": _MOST_PARTS if parts > 1 else 1}
    common |= {"indices_ptr": indices, "origins_ptr": None, "chosen": chosen}
    steps: list[Step] = []
    for done, shift in enumerate(shifts):
        keys, order = final if (len(shifts) - done) % 2 else spare
        common |= {"keys_ptr": keys, "order_ptr": order, "shift": shift}
        steps += [launch(each, parts, warps, common, pdl=True) for each in (count_digits_kernel, scatter_digits_kernel)]
        common |= {"indices_ptr": keys, "origins_ptr": order, "chosen": packed_rows(1, runs.slots)}
    return steps
