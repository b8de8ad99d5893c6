"""Turns expressions over tensors of any layout into one launch."""

import math

from triton_ops.kernels.pointwise import access, division
from triton_ops.kernels.pointwise.flat import Axes, flat_kernel
from triton_ops.kernels.pointwise.tiled import Planes, tiled_kernel
from triton_ops.ops.pointwise.configs import Config, Flat, Problem, Tiled
from triton_ops.runtime.device import WARP
from triton_ops.runtime.integers import ceil_div
from triton_ops.runtime.plan import Launch, Plan, launch

# These branch for each element. With more than 4 elements a thread they run out of registers, and lose up to half.
_BRANCHING = {
    each.__name__
    for each in (division.floor_divide, division.floor_divide_by_number, division.remainder, division.fmod)
}


def plan_pointwise(problem: Problem, config: Config | None = None) -> Plan:
    """The plan by `config`, or else by the heuristic."""
    config = config or default_config(problem)
    step = _flat(problem, config) if isinstance(config, Flat) else _tiled(problem, config)
    return Plan(config, (step,), scratch_bytes=0)


def default_config(problem: Problem) -> Config:
    crossing = problem.crossing_axis()
    # Along a very short axis a tile is mostly empty, and a flat block covers whole cache lines anyway.
    if crossing is None or (min(problem.sizes[0], problem.sizes[crossing]) < 16 and problem.numel >= 2**16):
        branches = any(step.function.__name__ in _BRANCHING for step in problem.expression.steps)
        return Flat(block=4 * WARP * (4 if branches else 2 * problem.vector), warps=4)
    return Tiled(width=64, height=64, warps=8)


def _flat(problem: Problem, config: Flat) -> Launch:
    kinds = problem.flat_access()
    strided = [at for at, kind in enumerate(kinds) if kind > access.DENSE.value]
    shifts = [31 + (size - 1).bit_length() for size in problem.sizes]
    axes = Axes(
        sizes=tuple(problem.sizes),
        multipliers=tuple(ceil_div(1 << shift, size) for shift, size in zip(shifts, problem.sizes, strict=True)),
        shifts=tuple(shifts),
        strides=tuple(map(tuple, problem.strides)),
        in_vectors=int(problem.sizes[0] % problem.vector == 0 and all(problem.in_vectors(at, 0) for at in strided)),
    )
    return launch(
        flat_kernel,
        ceil_div(problem.numel, config.block),
        config.warps,
        problem.arguments,
        problem.numel,
        axes if strided else None,
        EXPRESSION=problem.expression,
        ACCESS=kinds,
        INDEX=problem.index_dtype(config.block),
        BLOCK=config.block,
        VECTOR=problem.vector,
    )


def _tiled(problem: Problem, config: Tiled) -> Launch:
    down = problem.crossing_axis() or 1
    order = [0, down, *(axis for axis in range(1, len(problem.sizes)) if axis != down)]
    sizes, arguments = [problem.sizes[axis] for axis in order], range(len(problem.arguments))
    in_vectors = all(
        problem.sizes[axis] % problem.vector == 0 and problem.in_vectors(at, axis)
        for at in arguments
        for axis in (0, down)
    )
    planes = Planes(
        tuple(sizes), tuple(tuple(each[axis] for axis in order) for each in problem.strides), int(in_vectors)
    )
    return launch(
        tiled_kernel,
        ceil_div(sizes[0], config.width) * ceil_div(sizes[1], config.height) * math.prod(sizes[2:]),
        config.warps,
        problem.arguments,
        planes,
        EXPRESSION=problem.expression,
        ACROSS=tuple(problem.access(at, 0) for at in arguments),
        DOWN=tuple(problem.access(at, down) for at in arguments),
        INDEX=problem.index_dtype(max(config.width, config.height)),
        WIDTH=config.width,
        HEIGHT=config.height,
        VECTOR=problem.vector,
    )
