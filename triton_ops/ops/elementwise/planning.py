"""Turns expressions over tensors of any layout into one launch."""

import math
from typing import Any

from triton_ops.core.device import WARP
from triton_ops.core.integers import ceil_div
from triton_ops.core.plan import Buffer, Launch, Plan, launch
from triton_ops.core.rows import VECTOR_BYTES
from triton_ops.kernels.elementwise import access, division
from triton_ops.kernels.elementwise.flat import Axes, flat_kernel
from triton_ops.kernels.elementwise.tiled import Planes, tiled_kernel
from triton_ops.ops.elementwise.configs import Config, Flat, Tiled, Traversal

# These branch for each element. With more than 4 elements a thread they run out of registers, and lose up to half.
_BRANCHING = {
    each.__name__
    for each in (division.floor_divide, division.floor_divide_by_number, division.remainder, division.fmod)
}


def plan_elementwise(problem: Traversal, config: Config | None = None) -> Plan:
    """The plan by `config`, or else by the heuristic."""
    config = config or default_config(problem)
    step = _flat(problem, config) if isinstance(config, Flat) else _tiled(problem, config)
    return Plan(config, (step,), scratch_bytes=0)


def default_config(problem: Traversal) -> Config:
    crossing = problem.crossing_axis()
    # Along a very short axis a tile is mostly empty, and a flat block covers whole cache lines anyway.
    if crossing is None or (min(problem.sizes[0], problem.sizes[crossing]) < 16 and problem.numel >= 2**16):
        branches = any(step.function.__name__ in _BRANCHING for step in problem.expression.steps)
        return Flat(block=4 * WARP * (4 if branches else 2 * problem.vector), warps=4)
    return Tiled(width=64, height=64, warps=8)


def chain_config(problem: Traversal) -> Config:
    """Each thread takes the fewest elements that keep the memory busy, because a long chain needs many registers.

    16 bytes of loads a thread do that. Narrow dtypes have more arithmetic for each byte, and need more to hide it.
    """
    config, vector = default_config(problem), problem.vector
    if isinstance(config, Tiled):
        return Tiled(width=32, height=64, warps=8)
    inputs = zip(problem.arguments[: problem.expression.inputs], problem.strides, strict=False)
    streamed = sum(each.dtype.itemsize for each, strides in inputs if isinstance(each, Buffer) and all(strides))
    for elements, warps in ((vector // 2, 8), (vector, 4)):
        if elements * streamed >= max(VECTOR_BYTES, 3 * vector) and elements * WARP * config.warps < config.block:
            return Flat(block=elements * WARP * warps, warps=warps)
    return config


def _flat(problem: Traversal, config: Flat) -> Launch:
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
    planes = Planes(
        tuple(sizes), tuple(tuple(each[axis] for axis in order) for each in problem.strides), int(in_vectors)
    )
    common = _common_arguments(problem, max(config.width, config.height))
    common |= {
        name: tuple(problem.access(at, axis) for at in arguments) for name, axis in (("ACROSS", 0), ("DOWN", down))
    }
    programs = ceil_div(sizes[0], config.width) * ceil_div(sizes[1], config.height) * math.prod(sizes[2:])
    return launch(tiled_kernel, programs, config.warps, common, planes=planes, WIDTH=config.width, HEIGHT=config.height)


def _common_arguments(problem: Traversal, margin: int) -> dict[str, Any]:
    constants = {"EXPRESSION": problem.expression, "INDEX": problem.index_dtype(margin), "VECTOR": problem.vector}
    return {"arguments": tuple(problem.arguments), **constants}
