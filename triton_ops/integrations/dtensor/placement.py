"""Between a DTensor and this rank's part of it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from triton_ops.core.strides import dense_strides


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
    """For `Shard`, and for the strided kind that a view or FSDP makes of it."""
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
