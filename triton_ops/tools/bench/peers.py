"""Other libraries, as baselines where they are installed. They are imported at their first call."""

import importlib
import importlib.metadata
import importlib.util
import math
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from triton_ops.core.integers import ceil_div, ceil_pow2
from triton_ops.core.tensors import contiguous
from triton_ops.ops.attention.sparse_attention import SparseAttention
from triton_ops.ops.head.cross_entropy import LinearCrossEntropy
from triton_ops.ops.moe.moe_experts import MoeExperts
from triton_ops.ops.topk.reference import outside
from triton_ops.ops.topk.topk import Topk
from triton_ops.tuning.case import compiled_apart

FLASHINFER = "flashinfer"
FLASHINFER_STABLE = "flashinfer-stable"  # breaks ties as we do, and is often its faster way to a sorted result
FLAG_GEMS = "flag_gems"
TRANSFORMERS, TRANSFORMERS_COMPILED = "transformers", "transformers-compiled"  # its `grouped_mm` experts
TRL = "trl"  # its `sparse_attention`
TRL_CHUNKED, LIGER = "trl-chunked", "liger"  # their losses from hidden states
WAITING_PEERS = (TRL_CHUNKED, LIGER)  # they wait for the count of the labels, so no CUDA graph can hold them

BUILD_SECONDS = dict.fromkeys([FLASHINFER, FLASHINFER_STABLE], 3600)  # a first call can build for half an hour
_TRL_SLICE = 32768  # classes, as in its trainers
_LIGER_CHUNK_MEMORY = 16  # its default of 1 is several times slower
_MOST_FLASHINFER_STABLE_K = 2048
# FlagGems sorts the winners of every 1024 elements together in one program. Past this many it compiles for minutes.
_MOST_FLAG_GEMS_CANDIDATES = 4096


class _Peer(NamedTuple):
    package: str
    takes: Callable[[Any, bool], bool]  # a call, and whether with its backward pass
    prepare: Callable[[Any, Any], Callable[..., Any]]  # from the package and the call, a function of its inputs


def _topk_peer(package: str, takes: Callable[[Topk], bool], topk: Callable[[Any, Topk, torch.Tensor], Any]) -> _Peer:
    """`takes` is asked about contiguous rows of floats, and `topk` gets them as a matrix."""
    return _Peer(
        package,
        lambda call, backward: not backward and _is_plain_topk(call) and takes(call),
        lambda module, call: lambda input, *_: topk(module, call, input.view(-1, input.shape[-1])),
    )


def _is_plain_topk(call: object) -> bool:
    if not isinstance(call, Topk):
        return False
    input, floats = call.input, (torch.float16, torch.bfloat16, torch.float32)
    has_rows = input == contiguous(input.shape, input.dtype) and call.dim in (-1, len(input.shape) - 1)
    return has_rows and call.by == "value" and not call.has_windows and input.dtype in floats


def _is_plain_block(call: object, backward: bool) -> bool:
    return isinstance(call, MoeExperts) and not call.autocast and len(call.input.shape) == 2


def _qwen_experts(package: Any, call: MoeExperts) -> Callable[..., Any]:
    """Its router would give the weights in the input's dtype."""
    sizes = {"num_experts": call.down.shape[0], "hidden_size": call.down.shape[1], "moe_intermediate_size": call.inner}
    activation = call.activation.replace("_tanh", "_pytorch_tanh")
    config = package.Qwen3MoeConfig(**sizes, hidden_act=activation, experts_implementation="grouped_mm")
    with torch.device("meta"):
        module = importlib.import_module("transformers.models.qwen3_moe.modeling_qwen3_moe").Qwen3MoeExperts(config)

    def run(input: Any, experts: Any, weights: Any, gate_up: Any, down: Any, *_: Any) -> Any:
        parameters = {"gate_up_proj": gate_up, "down_proj": down}
        return (torch.func.functional_call(module, parameters, (input, experts, weights.to(input.dtype))),)

    return run


def _suits_trl(call: object, backward: bool) -> bool:
    """It takes one sequence with one choice for all heads, and values as wide as the keys."""
    if not isinstance(call, SparseAttention) or call.leading or call.key_mask or call.sinks or not call.value:
        return False
    d = call.query.shape[-1]
    return call.choices == 1 and call.dv == d == ceil_pow2(d) and call.n == call.query.shape[0]


def _trl_attention(package: Any, call: SparseAttention) -> Callable[..., Any]:
    """It takes single keys and no windows, so it first gets each block's visible keys."""
    attend = importlib.import_module("trl.kernels.sparse_attention").sparse_attention

    def run(query: Any, key: Any, value: Any, indices: Any, starts: Any, lengths: Any, *_: Any) -> Any:
        keys = (
            indices[..., None] * call.block + torch.arange(call.block, device=key.device, dtype=indices.dtype)
        ).flatten(1)
        keys = keys.masked_fill((keys < 0) | (keys >= call.n) | outside(keys, -1, lengths, starts), -1)
        return (
            attend(*(x.transpose(0, 1)[None] for x in (query, key, value)), keys[None], query.shape[-1] ** -0.5)[0],
        )

    return run


def _is_plain_loss(call: object, backward: bool) -> bool:
    return isinstance(call, LinearCrossEntropy) and call.round_logits and not call.autocast and len(call.leading) == 1


def _trl_loss(package: Any, call: LinearCrossEntropy) -> Callable[..., Any]:
    """As in its trainers, the tokens that count are picked out first."""
    log_probs_of = importlib.import_module("trl.kernels").ChunkedLogProbFunction.apply

    def run(*inputs: Any) -> Any:
        x = call.by_name(inputs)
        counts = x.target != x.ignore_index
        log_probs, *_ = log_probs_of(
            x.input[counts], x.weight, x.bias, x.target[counts], 1.0, _TRL_SLICE, None, 1.0, ()
        )
        return (-log_probs.mean(),)

    return run


def _liger_loss(package: Any, call: LinearCrossEntropy) -> Callable[..., Any]:
    loss = importlib.import_module("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy
    return lambda input, weight, bias, target, *_: (
        loss(input, weight, target, bias, chunk_mem_const=_LIGER_CHUNK_MEMORY),
    )


def _shared_memory_bytes() -> float:
    """Gives nine tenths of the GPU's. FlashInfer's blocks wait for each other, and so hang on a row that exceeds it."""
    if not torch.cuda.is_available():
        return math.inf
    gpu = torch.cuda.get_device_properties()
    return float(0.9 * gpu.multi_processor_count * getattr(gpu, "shared_memory_per_block_optin", 0))


_PEERS = {
    FLASHINFER: _topk_peer(
        "flashinfer",
        lambda call: call.largest and call.input.shape[-1] * call.input.dtype.itemsize <= _shared_memory_bytes(),
        lambda package, call, rows: package.top_k(rows, call.k, call.sorted),
    ),
    FLASHINFER_STABLE: _topk_peer(
        "flashinfer",
        lambda call: call.largest and call.k <= _MOST_FLASHINFER_STABLE_K,
        lambda package, call, rows: package.top_k(rows, call.k, call.sorted, deterministic=True, tie_break=1),
    ),
    FLAG_GEMS: _topk_peer(
        "flag_gems",
        lambda call: ceil_div(call.input.shape[-1], 1024) * call.k <= _MOST_FLAG_GEMS_CANDIDATES,
        lambda package, call, rows: package.topk(rows, call.k, -1, call.largest, call.sorted),
    ),
    TRANSFORMERS: _Peer("transformers", _is_plain_block, _qwen_experts),
    TRANSFORMERS_COMPILED: _Peer("transformers", _is_plain_block, lambda *each: compiled_apart(_qwen_experts(*each))),
    TRL: _Peer("trl", _suits_trl, _trl_attention),
    TRL_CHUNKED: _Peer("trl", _is_plain_loss, _trl_loss),
    LIGER: _Peer("liger_kernel", _is_plain_loss, _liger_loss),
}
PEERS = tuple(_PEERS)


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(_PEERS[name].package) is not None


def imported_versions() -> dict[str, str]:
    packages = (peer.package for peer in _PEERS.values())
    return {package: _version_of(package) for package in packages if package in sys.modules}


def _version_of(package: str) -> str:
    return str(getattr(sys.modules[package], "__version__", None) or importlib.metadata.version(package))


def peers_of(call: object, backward: bool = False) -> dict[str, Callable[..., Any]]:
    """Returns the peers that are installed and have this call. Each takes its inputs."""

    @cache
    def prepared(peer: _Peer) -> Callable[..., Any]:
        return peer.prepare(importlib.import_module(peer.package), call)

    names = [name for name in PEERS if _PEERS[name].takes(call, backward) and is_installed(name)]
    return {name: partial(lambda peer, *inputs: prepared(peer)(*inputs), _PEERS[name]) for name in names}
