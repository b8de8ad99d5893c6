"""The steps that group the slots of a tensor of indices by their index. See `kernels/runs.py`."""

from typing import NamedTuple

import torch
from torch import Tensor

from triton_ops.core.integers import ceil_div, floor_pow2
from triton_ops.core.plan import Buffer, Scratch, Step, TorchCall, launch
from triton_ops.core.rows import Rows, places_grid
from triton_ops.kernels.runs import run_keys_kernel, run_starts_kernel
from triton_ops.ops.topk.operands import COPY_WARPS

_SEARCHES_A_PROGRAM = 128


class Runs(NamedTuple):
    """Under the names of the kernels' parameters."""

    keys_ptr: Buffer  # ascending
    order_ptr: Buffer  # the slot behind each key, counted along the rows
    starts_ptr: Buffer
    slots: int
    n: int


def run_steps(indices: Buffer, chosen: Rows, n: int, scratch: Scratch) -> tuple[list[Step], Runs]:
    """For indices into `n` rows."""
    slots = chosen.total * chosen.length
    if slots >= 2**31:
        raise RuntimeError(f"{slots} indices are too many to group by their row of the table: the limit is 2**31 - 1")
    key_dtype = torch.int8 if n < 2**8 else torch.int16 if n < 2**16 else torch.int32 if n < 2**31 else torch.int64
    keys, ascending, order = (scratch.take(dtype, slots) for dtype in (key_dtype, key_dtype, torch.int64))
    runs, (programs, sizes) = Runs(ascending, order, scratch.take(torch.int32, n + 1), slots, n), places_grid(chosen)
    searches = {**runs._asdict(), "step": floor_pow2(slots), "BLOCK": _SEARCHES_A_PROGRAM}
    return [
        launch(run_keys_kernel, programs, COPY_WARPS, sizes, indices_ptr=indices, keys_ptr=keys, chosen=chosen, n=n),
        TorchCall(_sort_keys, (keys, ascending, order)),
        launch(run_starts_kernel, ceil_div(n + 1, _SEARCHES_A_PROGRAM), COPY_WARPS, searches),
    ], runs


def _sort_keys(keys: Tensor, ascending: Tensor, order: Tensor) -> None:
    torch.sort(keys, stable=True, out=(ascending, order))
