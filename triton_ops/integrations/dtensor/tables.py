"""The matmuls with a table whose rows are shared out. Ranks exchange k or d numbers a row, and never the scores.

Each rank runs the op on its own part of the table. Another rank's index becomes padding there,
which leaves each rank with a term of the result. A softmax has an exchange of its own, after which all have it whole.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Replicate, Shard

from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Options, Role
from triton_ops.integrations.dtensor import log_softmax
from triton_ops.integrations.dtensor.rows import (
    Parts,
    as_dtensor,
    assemble,
    check_values,
    cutting_dims,
    local_part,
    sharded_axis,
)
from triton_ops.ops.common.matmul import IndexedMatmul, Matmul
from triton_ops.ops.sparse.linear_topk import LinearTopk

_SOFTMAXES: dict[str, Any] = {
    "linear_gather_log_softmax": log_softmax.linear_gather_log_softmax,
    "linear_topk_log_softmax": log_softmax.linear_topk_log_softmax,
}


def parts_of_table(whole: Matmul, operands: Operands, mesh: DeviceMesh) -> Parts:
    table = operands[whole.position(whole.table_name)]
    return Parts(mesh, cutting_dims(as_dtensor(table, mesh).placements, 0), table.shape[0])


class Layout:
    """The placements of a matmul's rows, where the dimensions of the mesh in `cutting` share out its table."""

    def __init__(self, first: Any, parts: Parts) -> None:
        self.mesh, self.leading, self.cutting = parts.mesh, first.shape[:-1], [cut.mesh_dim for cut in parts.cuts]
        self.of_rows = [Replicate() if sharded_axis(x) in (None, first.ndim - 1) else x for x in first.placements]
        self.summed = [each if each.is_replicate() else Partial() for each in self.of_rows]

    def placed(self, where_cut: Any, elsewhere: Sequence[Any] | None = None) -> list[Any]:
        return [where_cut if at in self.cutting else each for at, each in enumerate(elsewhere or self.of_rows)]

    def local_operands(self, whole: Matmul, operands: Operands) -> list[Any]:
        return [self._part_of(x, each.role) for x, each in zip(operands, whole.operand_parameters, strict=True)]

    def _part_of(self, x: Any, role: Role | None) -> Any:
        if x is None or role is Role.RUNTIME:
            return x
        if role is Role.TABLE:
            placements = self.placed(Shard(0), [Replicate()] * self.mesh.ndim)
            return local_part(x, self.mesh, placements, self.placed(Shard(0), self.summed))
        x = x.expand(self.leading) if role is Role.PER_ROW else x
        return local_part(x, self.mesh, self.placed(Replicate()), self.placed(Partial()))

    def result(self, local: Tensor, where_cut: Any, shape: Sequence[int]) -> Tensor:
        return assemble(local, self.mesh, self.placed(where_cut), shape).redistribute(self.mesh, self.of_rows)


def run(whole: Matmul, operands: Operands, options: Options, parts: Parts) -> Sequence[Any]:
    outputs: Sequence[Any] = whole.outputs()
    local = (layout := Layout(operands[0], parts)).local_operands(whole, operands)
    check_values(whole, local)
    if isinstance(whole, IndexedMatmul):
        at = whole.position(whole.index_name)
        local[at] = parts.own_indices(local[at], whole.padding_past_end)
    kinds: list[Any]
    if exchange := _SOFTMAXES.get(whole.name):
        results, kinds = exchange(whole, local, parts), [Replicate()] * len(outputs)
    else:
        results = _winners(whole, local, parts) if isinstance(whole, LinearTopk) else call(type(whole), local, options)
        kinds = [Partial(), Replicate()] if isinstance(whole, LinearTopk) else [Partial()]
    return tuple(
        x if x is None else layout.result(x, kind, spec.shape)
        for x, kind, spec in zip(results, kinds, outputs, strict=False)
    )


def _winners(whole: LinearTopk, local: Operands, parts: Parts) -> tuple[Tensor, Tensor]:
    """The scores of those that this rank holds, with zeros for the others, and the indices of all."""
    k = min(whole.k, parts.length)
    scores, columns = call(LinearTopk, local, (k, whole.largest, False, whole.autocast, whole.by))
    _, indices = parts.merge(scores.detach(), columns, whole.k, whole.largest, whole.sorted, whole.by)
    places = torch.searchsorted(columns, (indices - parts.start).contiguous()).where(parts.holds(indices), k)
    return torch.nn.functional.pad(scores, (0, 1)).gather(-1, places), indices.contiguous()
