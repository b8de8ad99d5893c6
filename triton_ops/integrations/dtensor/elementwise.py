"""The elementwise ops and `fuse` on DTensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Options
from triton_ops.core.tensors import TensorSpec
from triton_ops.integrations.dtensor.rows import assemble, local_part, mesh_of, sharded_axis
from triton_ops.ops.elementwise.calls import run_program
from triton_ops.ops.elementwise.chain import Chain


def run(described: Chain, operands: Operands, options: Options) -> Sequence[Tensor]:
    """Results of different shapes are placed differently, and so are their operands' gradients."""
    program, results = described.program, dict[str, Tensor]()
    named = dict(zip(program.operands, operands, strict=True))
    layouts = dict(zip(program.results, described.outputs(), strict=True))
    for name, layout in layouts.items():
        if name not in results:
            part = program.only([each for each in layouts if layouts[each].shape == layout.shape])
            runner = (
                partial(call, type(described), options=options) if len(layouts) == 1 else partial(run_program, part)
            )
            its_operands = {each: named[each] for each in part.operands}
            made = _run_locally(program.function, runner, its_operands, [layouts[each] for each in part.results])
            results.update(zip(part.results, made, strict=True))
    return tuple(results[name] for name in program.results)


def _run_locally(
    function: str,
    run: Callable[[Sequence[Any]], Sequence[Tensor]],
    operands: dict[str, Any],
    results: Sequence[TensorSpec],
) -> Sequence[Tensor]:
    """The `results` share one shape."""
    if not any(isinstance(each, DTensor) for each in operands.values()):
        return run(list(operands.values()))
    mesh, shape = mesh_of(function, *operands.values()), results[0].shape
    placements = [_placement(operands.values(), shape, mesh_dim) for mesh_dim in range(mesh.ndim)]

    def part_of(name: str, x: Any) -> Any:
        if isinstance(x, Tensor) and not isinstance(x, DTensor) and x.ndim > 0:
            raise RuntimeError(f"{function}: {name} is a plain tensor among DTensors; make it a DTensor too")
        if not isinstance(x, DTensor) and not (isinstance(x, Tensor) and x.requires_grad):
            return x
        own = [_moved(each, shape, x.shape) for each in placements]
        # Where it is broadcast over a sharded axis, each rank has a term of its gradient.
        of_gradient = [
            Partial() if a.is_replicate() and not b.is_replicate() else a for a, b in zip(own, placements, strict=True)
        ]
        return local_part(x, mesh, own, of_gradient)

    parts = run([part_of(name, x) for name, x in operands.items()])
    return [assemble(part, mesh, placements, shape, each.strides) for part, each in zip(parts, results, strict=True)]


def _placement(operands: Any, shape: Sequence[int], mesh_dim: int) -> Placement:
    """The result is sharded as the largest sharded operand is, so that this one need not move."""
    tensors = sorted((each for each in operands if isinstance(each, DTensor)), key=lambda each: -each.numel())
    moved = [_moved(each.placements[mesh_dim], each.shape, shape) for each in tensors]
    return next((each for each in moved if not each.is_replicate()), Replicate())


def _moved(placement: Any, shape: Sequence[int], other: Sequence[int]) -> Placement:
    """The same cut for a tensor of the `other` shape, if that has the axis and neither is broadcast along it."""
    if (axis := sharded_axis(placement)) is None:
        return Replicate()
    moved = axis + len(other) - len(shape)
    if moved < 0 or other[moved] != shape[axis]:
        return Replicate()
    return Shard(moved) if type(placement) is Shard else type(placement)(moved, split_factor=placement.split_factor)
