"""The indexer on DTensors. Queries that are sharded by batch or by sequence stay where they are."""

from collections.abc import Sequence
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Replicate

from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Options, Role
from triton_ops.integrations.dtensor.rows import assemble, local_part, sharded_axis
from triton_ops.ops.attention.base import OWN_DIMS
from triton_ops.ops.attention.indexer_topk import IndexerTopk


def indexer_topk(whole: IndexerTopk, operands: Operands, options: Options, mesh: DeviceMesh) -> Sequence[Any]:
    """A rank gets all keys of its batches, and gives a term of their gradient. Sharded heads are gathered first."""
    query, leading = operands[0], len(whole.leading)
    of_queries = [each if sharded_axis(each) in range(leading + 1) else Replicate() for each in query.placements]

    def part_of(x: Any, name: str, role: Role | None) -> Any:
        if x is None:
            return None
        x = x[(None,) * missing] if (missing := leading + OWN_DIMS[name] - x.ndim) else x
        axes = [axis for axis in range(leading + (role is not Role.TABLE)) if x.shape[axis] == query.shape[axis]]
        own = [each if sharded_axis(each) in axes else Replicate() for each in of_queries]
        return local_part(x, mesh, own, [a if a == b else Partial() for a, b in zip(own, of_queries, strict=True)])

    local = [part_of(x, each.name, each.role) for x, each in zip(operands, whole.operand_parameters, strict=True)]
    return tuple([assemble(x, mesh, of_queries, whole.result.shape) for x in call(IndexerTopk, local, options)])
