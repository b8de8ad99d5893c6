"""The ops on DTensors. Each takes the local tensors out, runs on those, and puts the results together again.

That happens above autograd, so torch's own `to_local` and `from_local` carry the gradients.
"""

from collections.abc import Callable
from typing import Any

import torch

from triton_ops.integrations.dtensor import elementwise, log_softmax, selection
from triton_ops.ops.dispatch import mark_cacheable

# By the name of the registered op, whose arguments each takes.
_BY_OP: dict[str, Callable[..., Any]] = {
    "topk": selection.topk,
    "in_top_k": selection.in_top_k,
    "topk_mask": selection.topk_mask,
    "moe_route": selection.moe_route,
    "topk_log_softmax": log_softmax.topk_log_softmax,
    "gather_log_softmax": log_softmax.gather_log_softmax,
    "pointwise": elementwise.pointwise,
    "fuse": elementwise.fuse,
}


def run(op: str, *arguments: Any) -> Any:
    return _run_on_rank(op, _rank_in_graph() if torch.compiler.is_dynamo_compiling() else None, *arguments)


@torch.compiler.assume_constant_result
def _rank_in_graph() -> tuple[int, int]:
    """Ranks share AOTAutograd's cache, and each has its own offsets and groups built into its graph."""
    mark_cacheable(_run_on_rank)
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


@torch.compiler.allow_in_graph  # the compiler runs it on fake tensors, and records the local ops and the collectives
def _run_on_rank(op: str, rank: tuple[int, int] | None, *arguments: Any) -> Any:
    return _BY_OP[op](*arguments)
