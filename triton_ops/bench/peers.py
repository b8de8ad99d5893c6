"""Other libraries' top-k, as baselines where they are installed. They are imported at their first call."""

import importlib
import importlib.util
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from triton_ops.core.integers import ceil_div
from triton_ops.core.tensors import contiguous
from triton_ops.ops.topk.op import Topk

FLASHINFER = "flashinfer"
FLASHINFER_STABLE = "flashinfer-stable"  # breaks ties as we do, and is often its faster way to a sorted result
FLAG_GEMS = "flag_gems"

_MOST_FLASHINFER_STABLE_K = 2048
# FlagGems sorts the winners of every 1024 elements together in one program. Past this many it compiles for minutes.
_MOST_FLAG_GEMS_CANDIDATES = 4096


class _Peer(NamedTuple):
    package: str
    takes: Callable[[Topk], bool]  # of the calls on contiguous rows of floats
    topk: Callable[[Any, Topk, torch.Tensor], Any]  # takes the package, and a matrix


def _shared_memory_bytes() -> float:
    """Of the whole GPU, less a tenth. FlashInfer's blocks wait for each other, and so hang on a row that exceeds it."""
    if not torch.cuda.is_available():
        return math.inf
    gpu = torch.cuda.get_device_properties()
    return float(0.9 * gpu.multi_processor_count * getattr(gpu, "shared_memory_per_block_optin", 0))


_PEERS = {
    FLASHINFER: _Peer(
        "flashinfer",
        lambda call: call.largest and call.input.shape[-1] * call.input.dtype.itemsize <= _shared_memory_bytes(),
        lambda package, call, rows: package.top_k(rows, call.k, call.sorted),
    ),
    FLASHINFER_STABLE: _Peer(
        "flashinfer",
        lambda call: call.largest and call.k <= _MOST_FLASHINFER_STABLE_K,
        lambda package, call, rows: package.top_k(rows, call.k, call.sorted, deterministic=True, tie_break=1),
    ),
    FLAG_GEMS: _Peer(
        "flag_gems",
        lambda call: ceil_div(call.input.shape[-1], 1024) * call.k <= _MOST_FLAG_GEMS_CANDIDATES,
        lambda package, call, rows: package.topk(rows, call.k, -1, call.largest, call.sorted),
    ),
}
PEERS = tuple(_PEERS)


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(_PEERS[name].package) is not None


def imported_versions() -> dict[str, str]:
    packages = (peer.package for peer in _PEERS.values())
    return {package: str(sys.modules[package].__version__) for package in packages if package in sys.modules}


def peers_of(call: object) -> dict[str, Callable[..., Any]]:
    """Those that are installed and have this call. Each takes its inputs."""
    if not isinstance(call, Topk):
        return {}
    input = call.input
    has_rows = input == contiguous(input.shape, input.dtype) and call.dim in (-1, len(input.shape) - 1)
    is_plain = call.by == "value" and not call.lengths and input.dtype in (torch.float16, torch.bfloat16, torch.float32)
    names = [name for name in PEERS if has_rows and is_plain and is_installed(name) and _PEERS[name].takes(call)]
    return {name: partial(_topk, _PEERS[name], call) for name in names}


def _topk(peer: _Peer, call: Topk, input: torch.Tensor, lengths: None = None) -> Any:
    return peer.topk(importlib.import_module(peer.package), call, input.view(-1, input.shape[-1]))
