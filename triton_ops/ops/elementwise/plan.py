"""Turns expressions over tensors of any layout into one launch."""

import math
from typing import Any

from triton_ops.core.integers import ceil_div
from triton_ops.core.plan import Launch, Plan, launch
from triton_ops.ops.elementwise.configs import Config, Flat, Tiled, Traversal, default_config
from triton_ops.ops.elementwise.kernels.expression import DENSE
from triton_ops.ops.elementwise.kernels.flat import Axes, flat_kernel
from triton_ops.ops.elementwise.kernels.tiled import TileAxes, tiled_kernel


def plan_elementwise(problem: Traversal, config: Config | None = None) -> Plan:
    """The plan by `config`, or else by the heuristic."""
    config = config or default_config(problem)
    step = _flat(problem, config) if isinstance(config, Flat) else _tiled(problem, config)
    return Plan(config, (step,), scratch_bytes=0)


def _flat(problem: Traversal, config: Flat) -> Launch:
    kinds = problem.flat_access()
    strided = [at for at, kind in enumerate(kinds) if kind > DENSE.value]
    shifts = [31 + (size - 1).bit_length() for size in problem.sizes]
    axes = Axes(
        sizes=tuple(problem.sizes),
        multipliers=tuple(ceil_div(1 << shift, size) for shift, size in zip(shifts, problem.sizes, strict=True)),
        shifts=tuple(shifts),
        strides=tuple(map(tuple, problem.strides)),
        in_vectors=int(problem.sizes[0] % problem.vector == 0 and all(problem.in_vectors(at, 0) for at in strided)),
    )
    common = _common_arguments(problem, config.block) | {"numel": problem.numel, "axes": axes if strided else None}
    programs = ceil_div(problem.numel, config.block)
    return launch(flat_kernel, programs, config.warps, common, ACCESS=kinds, BLOCK=config.block)


def _tiled(problem: Traversal, config: Tiled) -> Launch:
    down = problem.crossing_axis() or 1
    order = [0, down, *(axis for axis in range(1, len(problem.sizes)) if axis != down)]
    sizes, arguments = [problem.sizes[axis] for axis in order], range(len(problem.arguments))
    in_vectors = all(
        problem.sizes[axis] % problem.vector == 0 and problem.in_vectors(at, axis)
        for at in arguments
        for axis in (0, down)
    )
    axes = TileAxes(
        tuple(sizes), tuple(tuple(each[axis] for axis in order) for each in problem.strides), int(in_vectors)
    )
    common = _common_arguments(problem, max(config.width, config.height))
    common |= {
        name: tuple(problem.access(at, axis) for at in arguments) for name, axis in (("ACROSS", 0), ("DOWN", down))
    }
    programs = ceil_div(sizes[0], config.width) * ceil_div(sizes[1], config.height) * math.prod(sizes[2:])
    return launch(tiled_kernel, programs, config.warps, common, axes=axes, WIDTH=config.width, HEIGHT=config.height)


def _common_arguments(problem: Traversal, margin: int) -> dict[str, Any]:
    constants = {"EXPRESSION": problem.expression, "INDEX": problem.index_dtype(margin), "VECTOR": problem.vector}
    return {"arguments": tuple(problem.arguments), **constants}
