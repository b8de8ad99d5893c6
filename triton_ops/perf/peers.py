"""Other libraries' top-k, as baselines where they are installed. They are imported at their first call."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from triton_ops.configs.notation import contiguous
from triton_ops.ops.topk.tuning import TopkCall
from triton_ops.runtime.integers import ceil_div

FLASHINFER = "flashinfer"
FLAG_GEMS = "flag_gems"

# FlagGems sorts the winners of every 1024 elements together in one program, whose compilation outgrows any patience.
_MOST_FLAG_GEMS_CANDIDATES = 4096


class _Peer(NamedTuple):
    takes: Callable[[TopkCall], bool]  # of the calls on contiguous rows of floats
    topk: Callable[[Any, TopkCall, torch.Tensor], Any]  # takes the module, and a matrix


_PEERS = {
    FLASHINFER: _Peer(
        lambda call: call.largest,
        lambda module, call, rows: module.top_k(rows, call.k, sorted=call.sorted),
    ),
    FLAG_GEMS: _Peer(
        lambda call: ceil_div(call.input.shape[-1], 1024) * call.k <= _MOST_FLAG_GEMS_CANDIDATES,
        lambda module, call, rows: module.topk(rows, call.k, -1, call.largest, call.sorted),
    ),
}
PEERS = tuple(_PEERS)


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def imported_versions() -> dict[str, str]:
    return {name: str(sys.modules[name].__version__) for name in PEERS if name in sys.modules}


def peers_of(call: TopkCall) -> dict[str, Callable[..., Any]]:
    """Those that are installed and have this call. Each takes the input."""
    input = call.input
    has_rows = input == contiguous(input.shape, input.dtype) and call.dim in (-1, len(input.shape) - 1)
    is_plain = call.by == "value" and not call.lengths and input.dtype in (torch.float16, torch.bfloat16, torch.float32)
    names = [name for name in PEERS if has_rows and is_plain and _PEERS[name].takes(call) and is_installed(name)]
    return {name: partial(_topk, name, call) for name in names}


def _topk(name: str, call: TopkCall, input: torch.Tensor) -> Any:
    return _PEERS[name].topk(importlib.import_module(name), call, input.view(-1, input.shape[-1]))
