"""The ops on DTensors. Each takes the local tensors out, runs on those, and puts the results together again.

That happens above autograd, so torch's own `to_local` and `from_local` carry the gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from triton_ops.core.autograd import describe
from triton_ops.core.compat import mark_cacheable
from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Options, Role
from triton_ops.core.registration import REGISTRY
from triton_ops.core.tensors import TensorSpec, without
from triton_ops.integrations.dtensor import (
    attention,
    cross_entropy,
    elementwise,
    log_softmax,
    selection,
    tables,
    thresholds,
)
from triton_ops.integrations.dtensor.rows import ShardedRows, assemble, check_values, local_part, mesh_of
from triton_ops.ops.attention.base import OverChosenKeys
from triton_ops.ops.common.matmul import Matmul
from triton_ops.ops.elementwise.chain import Chain
from triton_ops.ops.head.cross_entropy import LinearCrossEntropy
from triton_ops.ops.indexer.indexer_topk import IndexerTopk

# For the ops that can work on parts of rows, and exchange little. Any other first gathers its rows whole.
_ON_CUT_ROWS: dict[str, Callable[..., Sequence[Any]]] = {
    "topk": selection.topk,
    "in_top_k": selection.in_top_k,
    "kthvalue": thresholds.kthvalue,
    "median": thresholds.median,
    "nanmedian": thresholds.median,
    "quantile": thresholds.quantile,
    "nanquantile": thresholds.quantile,
    "topk_mask_per_row": thresholds.topk_mask_per_row,
    "top_p_mask": thresholds.top_p_mask,
    "topk_log_softmax": log_softmax.topk_log_softmax,
    "gather_log_softmax": log_softmax.gather_log_softmax,
    "gather_log_softmax_stats": log_softmax.gather_log_softmax,
}


def run(name: str, operands: Operands, options: Options) -> Sequence[Any]:
    rank = _rank_in_graph() if torch.compiler.is_dynamo_compiling() else None
    return _run_on_rank(name, rank, options, *operands)


@torch.compiler.assume_constant_result
def _rank_in_graph() -> tuple[int, int]:
    """Ranks share AOTAutograd's cache, and each has its own offsets and groups built into its graph."""
    mark_cacheable(_run_on_rank)
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


@torch.compiler.allow_in_graph  # the compiler runs it on fake tensors, and records the local ops and the collectives
def _run_on_rank(name: str, rank: tuple[int, int] | None, options: Options, *operands: Any) -> Sequence[Any]:
    described = describe(REGISTRY[name], operands, options)
    return (elementwise.run if isinstance(described, Chain) else _by_roles)(described, operands, options)


def _refuse_plain_rows(described: Any, operands: Operands) -> NoReturn:
    """Nothing says whether the ranks hold the same rows. Under FSDP2 they do not, and an exchange would mix them."""
    names = [each.argument for each in described.operand_parameters]
    plain, other = names[0], next(name for name, x in zip(names, operands, strict=True) if isinstance(x, DTensor))
    raise RuntimeError(
        f"{described.function}: {plain} is a plain tensor, but {other} is a DTensor. Under FSDP2, make this call in "
        f"the forward of the module that owns {other}, where it is gathered. Otherwise say how {plain} is placed, "
        f"as in DTensor.from_local({plain}, mesh, [Replicate()]) if it is the same on every rank"
    )


def _by_roles(described: Any, operands: Operands, options: Options) -> Sequence[Any]:
    outputs, first, mesh = described.outputs(), operands[0], mesh_of(described.name, *operands)
    if not isinstance(first, DTensor):
        _refuse_plain_rows(described, operands)
    if isinstance(described, IndexerTopk):
        return attention.indexer_topk(described, operands, options, mesh)
    if isinstance(described, OverChosenKeys):
        return attention.sparse_attention(described, operands, options, mesh)
    if isinstance(described, LinearCrossEntropy):
        return cross_entropy.run(described, operands, mesh)
    if described.mixes_rows:
        first = first.redistribute(mesh, [Replicate()] * mesh.ndim)
    elif isinstance(described, Matmul) and (parts := tables.parts_of_table(described, operands, mesh)).cuts:
        return tables.run(described, operands, options, parts)
    rows = ShardedRows(first, mesh, getattr(described, "dim", -1), may_be_cut=described.name in _ON_CUT_ROWS)
    # Ranks with different rows each have a term of a sum, which costs no communication.
    summed = [each if each.is_replicate() else Partial() for each in rows.placements]

    def part_of(x: Any, role: Role) -> Any:
        if x is None or role is Role.RUNTIME:
            return x
        if role is Role.TABLE:
            return local_part(x, mesh, [Replicate()] * mesh.ndim, summed)
        if role is Role.PER_ROW and first.ndim:
            return rows.part_of(x.expand(without(first.shape, rows.dim)).unsqueeze(rows.dim)).squeeze(rows.dim)
        return rows.part_of(x)

    def whole(name: str, spec: Any, part: Any) -> Any:
        if part is None or not isinstance(spec, TensorSpec) or name in described.inner_results:
            return None
        own = rows.local_placements if name in described.results_like_first else rows.placements
        result = assemble(part, mesh, summed if name in described.summed_results() else own, spec.shape)
        given = [Replicate() if each.is_partial() else each for each in first.placements]
        return result.redistribute(mesh, given) if name in described.results_like_first else result

    others = [part_of(x, each.role) for x, each in zip(operands[1:], described.operand_parameters[1:], strict=True)]
    if rows.cuts:
        check_values(described, (rows.local, *others))
        results = _ON_CUT_ROWS[described.name](described, rows, *others)
    else:
        results = call(type(described), (rows.local, *others), options)
    return tuple(map(whole, described.result_names, outputs, results))
