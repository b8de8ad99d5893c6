"""Top-k attention on DTensors. Queries that are sharded by batch or by sequence stay where they are."""

import math
from collections.abc import Sequence
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.nn.functional import pad

from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Options, Role
from triton_ops.integrations.dtensor.rows import Parts, assemble, cutting_dims, local_part, sharded_axis
from triton_ops.ops.attention.attention_probs import SparseAttentionProbs
from triton_ops.ops.attention.base import OverChosenKeys
from triton_ops.ops.common.queries import OverKeys
from triton_ops.ops.indexer.indexer_topk import IndexerTopk


def _of_queries(whole: OverKeys, query: Any, head_dims: Sequence[int] = ()) -> list[Placement]:
    """Keeps the query's shards of batches and of sequences, and those of heads on these dimensions of the mesh."""
    kept = range(len(whole.leading) + 1)
    return [x if sharded_axis(x) in kept or at in head_dims else Replicate() for at, x in enumerate(query.placements)]


def _local(x: Any, mesh: DeviceMesh, own: Sequence[Placement], of_queries: Sequence[Placement]) -> Any:
    """Where ranks with different queries share a tensor, each has a term of its gradient."""
    of_gradient = [
        Partial() if a.is_replicate() and not b.is_replicate() else a for a, b in zip(own, of_queries, strict=True)
    ]
    return local_part(x, mesh, own, of_gradient)


def _local_operands(
    whole: OverKeys, operands: Operands, mesh: DeviceMesh, of_queries: Sequence[Placement], by_head: Sequence[str] = ()
) -> dict[str, Any]:
    """A rank gets all keys of its batches. The operands that go `by_head` are sharded as the query's heads are."""
    query, leading, local = operands[0], len(whole.leading), {}
    for x, each in zip(operands, whole.operand_parameters, strict=True):
        if x is None or each.role is Role.RUNTIME:
            local[each.name] = x
        elif each.name == "sinks":
            own: list[Placement] = [
                Shard(0) if sharded_axis(given) == leading + 1 else Replicate() for given in of_queries
            ]
            local[each.name] = _local(x, mesh, own, of_queries)
        else:
            x = x[(None,) * missing] if (missing := leading + whole.own_dims[each.name] - x.ndim) else x
            axes = [at for at in range(leading + (each.role is not Role.TABLE)) if x.shape[at] == query.shape[at]]
            axes += [leading + 1] * (each.name in by_head)
            own = [given if sharded_axis(given) in axes else Replicate() for given in of_queries]
            local[each.name] = _local(x, mesh, own, of_queries)
    return local


def indexer_topk(whole: IndexerTopk, operands: Operands, options: Options, mesh: DeviceMesh) -> Sequence[Any]:
    """A score is a sum over the heads, so sharded heads are gathered first."""
    of_queries = _of_queries(whole, operands[0])
    results = call(IndexerTopk, [*_local_operands(whole, operands, mesh, of_queries).values()], options)
    return tuple([assemble(x, mesh, of_queries, whole.result.shape) for x in results])


def sparse_attention(whole: OverChosenKeys, operands: Operands, options: Options, mesh: DeviceMesh) -> Sequence[Any]:
    """Sharded heads stay where each rank has whole groups, or a part of one group. Otherwise they are gathered."""
    query, heads, kv_heads = operands[0], whole.query.shape[-2], whole.key.shape[-2]
    cutting = cutting_dims(query.placements, query.ndim - 2)
    ranks = math.prod(map(mesh.size, cutting))
    has_groups = kv_heads % ranks == 0
    if not (has_groups or kv_heads == 1 or ranks % kv_heads == heads % ranks == 0):
        cutting, has_groups = [], True
    of_queries, own = _of_queries(whole, query, cutting), Parts(mesh, cutting, heads)
    by_kv_head = ["key", "value", *["indices"] * (whole.choices > 1)]
    local = _local_operands(whole, operands, mesh, of_queries, ["query", "logsumexp", *by_kv_head * has_groups])
    kv_head = min(own.start * kv_heads // max(heads, 1), kv_heads - 1)
    if not has_groups:
        local |= {name: x.narrow(-2, kv_head, 1) for name in by_kv_head if (x := local.get(name)) is not None}
    results = call(type(whole), [*local.values()], options)
    if not isinstance(whole, SparseAttentionProbs) or (has_groups and whole.choices > 1):
        return tuple([assemble(x, mesh, of_queries, y.shape) for x, y in zip(results, whole.outputs(), strict=True)])  # type: ignore[union-attr]
    # Each rank has the mean over its own heads.
    probs = results[0] * (own.length * whole.choices / max(heads, 1))
    probs = pad(probs, (0, 0, kv_head, kv_heads - 1 - kv_head)) if whole.choices > 1 else probs
    terms = [Partial() if at in cutting else each for at, each in enumerate(of_queries)]
    return (assemble(probs, mesh, terms, whole.result.shape).redistribute(mesh, _of_queries(whole, query)),)
