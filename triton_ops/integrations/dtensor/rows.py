"""Between a DTensor and this rank's part of it, and the exchanges between ranks that hold parts of the same rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from triton_ops.core.compat import all_gather, is_watched
from triton_ops.core.gpu import runs_kernels
from triton_ops.core.integers import ceil_div, clamp
from triton_ops.core.op import Op, Operands
from triton_ops.core.tensors import as_bits, dense_strides
from triton_ops.ops.topk.topk import topk


def mesh_of(function: str, *operands: Any) -> DeviceMesh:
    first, *others = (each.device_mesh for each in operands if isinstance(each, DTensor))
    for other in others:
        if other != first:
            raise RuntimeError(f"{function}: the DTensors must share one mesh, but they are on {first} and {other}")
    return first


def as_dtensor(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    """A plain tensor counts as the same on every rank. That is safe only beside rows whose placement is known."""
    return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)


def sharded_axis(placement: Placement) -> int | None:
    """Gives the axis of a `Shard`, or of the strided kind that a view or FSDP makes of it."""
    return getattr(placement, "dim", None)


def local_part(
    tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], of_gradient: Sequence[Placement] | None = None
) -> Tensor:
    whole = as_dtensor(tensor, mesh)
    if whole.placements != tuple(placements):
        whole = whole.redistribute(mesh, placements)
    return whole.to_local(grad_placements=of_gradient)


def assemble(
    local: Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
) -> DTensor:
    """The shape is given, because uneven parts do not tell it."""
    strides = strides or dense_strides([size or 1 for size in shape], range(len(shape))[::-1])
    return DTensor.from_local(local, mesh, placements, shape=tuple(shape), stride=tuple(strides))  # type: ignore[arg-type]


class _Cut(NamedTuple):
    """One dimension of the mesh shares out a row, or the part that an earlier cut left to these ranks."""

    mesh_dim: int
    sizes: list[int]  # as `torch.chunk` makes them, so only the last are short


def cutting_dims(placements: Sequence[Placement], dim: int) -> list[int]:
    """The dimensions of the mesh that share out `dim`. None does if one of them is strided, as FSDP2's can be."""
    cutting = [at for at, each in enumerate(placements) if sharded_axis(each) == dim]
    return cutting if all(type(placements[at]) is Shard for at in cutting) else []


def check_values(whole: Op, local: Operands) -> None:
    """Before any exchange, so that all ranks that share a row raise the error, and it speaks of the whole tensors."""
    if whole.device.type == "cpu" and not runs_kernels(whole.device) and not is_watched():
        whole.check_values(*local)


class Parts:
    """An axis of this `length` that is shared out. This rank has the `length` from `start` on."""

    def __init__(self, mesh: DeviceMesh, cutting: Sequence[int], length: int) -> None:
        self.mesh, self.cuts, self.start, self.length, self.whole_length = mesh, [], 0, length, length
        for mesh_dim in cutting:
            ranks, own = mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim)
            chunk = ceil_div(self.length, ranks)
            sizes = [clamp(self.length - rank * chunk, 0, chunk) for rank in range(ranks)]
            self.cuts.append(_Cut(mesh_dim, sizes))
            self.start, self.length = self.start + sum(sizes[:own]), sizes[own]

    def holds(self, indices: Tensor) -> Tensor:
        return (indices >= self.start) & (indices < self.start + self.length)

    def own_indices(self, indices: Tensor, padding_past_end: int = 0) -> Tensor:
        """Counted from this part's start. Another rank's index becomes padding, and a mistake stays past the end."""
        indices = indices.long()
        elsewhere = indices.where(indices >= self.whole_length + padding_past_end, -1)
        return (indices - self.start).where(self.holds(indices), elsewhere)

    def from_all_parts(self, tensor: Tensor) -> Tensor:
        """What each rank that holds a part of these rows has in its place, along a new first axis."""
        stacked = tensor[None]
        for cut in self.cuts:
            stacked = self._all_gather(stacked, cut).flatten(0, 1)
        return stacked

    def of_earlier_parts(self, counts: Tensor) -> Tensor:
        """Adds up the `counts` of the ranks that hold what comes before this part."""
        counts, starts = self.from_all_parts(torch.stack([counts, torch.full_like(counts, self.start)], -1)).unbind(-1)
        return (counts * (starts < self.start)).sum(0)

    def merge(
        self,
        values: Tensor,
        indices: Tensor,
        k: int,
        largest: bool = True,
        sorted: bool = True,
        by: str = "value",
        has_unfilled: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The whole rows' winners, from this part's along the last axis. Among those, ties must be in index order.

        The candidates are lined up by rank, so that ties stay in that order. Any unfilled positions go last.
        """
        indices = torch.where(indices < 0, indices, indices + self.start)
        for cut in reversed(self.cuts):
            counts = [min(k, size) for size in cut.sizes]
            message = torch.stack([as_bits(values).long(), indices])
            padded = torch.nn.functional.pad(message, (0, counts[0] - message.shape[-1]))
            bits, indices = self._all_gather(padded, cut).movedim(0, -2).flatten(-2)[..., : sum(counts)]
            if has_unfilled:
                order = (indices < 0).sort(stable=True).indices
                bits, indices = bits.gather(-1, order), indices.gather(-1, order)
            candidates = bits.to(as_bits(values).dtype).view(values.dtype)
            lengths = (indices >= 0).sum(-1) if has_unfilled else None
            is_sorted = sorted and cut.mesh_dim == self.cuts[0].mesh_dim
            taken = k if has_unfilled and cut.mesh_dim == self.cuts[0].mesh_dim else min(k, sum(counts))
            values, places = topk(candidates, taken, -1, largest, is_sorted, by=by, lengths=lengths)
            indices = indices.gather(-1, places.clamp(min=0)).masked_fill(places < 0, -1)
        return values, indices

    def _all_gather(self, tensor: Tensor, cut: _Cut) -> Tensor:
        if tensor.numel() == 0:
            return tensor.new_empty(len(cut.sizes), *tensor.shape)
        return all_gather(tensor[None], self.mesh, cut.mesh_dim)


class ShardedRows(Parts):
    """The rows of `tensor` along `dim`. Unless they `may_be_cut`, each is first gathered whole."""

    def __init__(self, tensor: DTensor, mesh: DeviceMesh, dim: int = -1, may_be_cut: bool = True) -> None:
        given, self.dim = tensor.placements, dim % max(tensor.ndim, 1)
        cutting = cutting_dims(given, self.dim) if may_be_cut else []
        super().__init__(mesh, cutting, tensor.shape[self.dim] if cutting else 0)
        # Of whatever has one entry for each row, or k.
        self.placements = [Replicate() if sharded_axis(each) in (None, self.dim) else each for each in given]
        self.local_placements = [given[at] if at in cutting else each for at, each in enumerate(self.placements)]
        self.local = local_part(tensor, mesh, self.local_placements)

    def part_of(self, companion: Tensor) -> Tensor:
        """This rank's rows of a tensor with the same axes. Each part of a row gives a term of its gradient."""
        cutting = [cut.mesh_dim for cut in self.cuts]
        of_gradient = [Partial() if at in cutting else each for at, each in enumerate(self.placements)]
        return local_part(companion, self.mesh, self.placements, of_gradient)

    def own_values(self, indices: Tensor) -> Tensor:
        """The elements at these indices along the last axis, or any value where another rank holds one."""
        if self.length == 0:
            return self.local.new_zeros(indices.shape)
        return self.local.detach().gather(-1, (indices - self.start).clamp(0, self.length - 1))
