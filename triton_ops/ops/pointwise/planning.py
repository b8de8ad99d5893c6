"""Turns expressions over tensors of any layout into one launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton.language as tl

from triton_ops.kernels.pointwise import access, division
from triton_ops.kernels.pointwise.expression import Expression
from triton_ops.kernels.pointwise.flat import Axes, flat_kernel
from triton_ops.kernels.pointwise.tiled import Planes, tiled_kernel
from triton_ops.ops.pointwise.inference import Layout
from triton_ops.ops.pointwise.values import Value, linearise
from triton_ops.runtime.integers import ceil_div
from triton_ops.runtime.plan import Buffer, Launch, Number, Plan, launch
from triton_ops.runtime.rows import VECTOR_BYTES
from triton_ops.runtime.strides import broadcast_strides, collapse, dense_strides

_WARP = 32

# These branch for each element. With more than 4 elements a thread they run out of registers, and lose up to half.
_BRANCHING = {
    each.__name__
    for each in (division.floor_divide, division.floor_divide_by_number, division.remainder, division.fmod)
}


@dataclass(frozen=True)
class Flat:
    block: int
    warps: int


@dataclass(frozen=True)
class Tiled:
    width: int
    height: int
    warps: int


Config = Flat | Tiled


@dataclass(frozen=True)
class _Walk:
    """The collapsed axes, in the order of the last result's memory, and each argument's strides along them."""

    arguments: list[Buffer | Number]
    sizes: list[int]
    strides: list[list[int]]
    vector: int  # elements that the widest dtype has in 16 bytes

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def index_dtype(self, margin: int) -> tl.dtype:
        reach = [sum((size - 1) * step for size, step in zip(self.sizes, each, strict=True)) for each in self.strides]
        return tl.int32 if max(self.numel, *reach) + margin < 2**31 else tl.int64

    def access(self, argument: int, axis: int) -> int:
        strides = self.strides[argument]
        if isinstance(self.arguments[argument], Number):
            return access.NUMBER.value
        if not any(strides):
            return access.SINGLE.value
        return {0: access.REPEATED, 1: access.UNIT}.get(strides[axis], access.STEPPED).value

    def in_vectors(self, argument: int, axis: int) -> bool:
        """Whether no vector of the tensor's along `axis` straddles two lines, or it needs none."""
        strides = self.strides[argument]
        return strides[axis] != 1 or all(step % self.vector == 0 for step in strides[:axis] + strides[axis + 1 :])

    def crossing_axis(self) -> int | None:
        """The fastest axis of the first tensor that is slow along axis 0, if there is such a tensor."""
        for strides in self.strides:
            if faster := [axis for axis, step in enumerate(strides) if 0 < step < strides[0]]:
                return min(faster, key=lambda axis: strides[axis])
        return None


def plan_pointwise(values: Sequence[Value], layouts: Sequence[Layout | type], config: Config | None = None) -> Plan:
    """The plan that computes `values`. `layouts` describes the call's operands, and then a result for each value.

    The results share one shape, which is not empty.
    """
    inputs, expression = linearise(values)
    results = range(len(layouts) - len(values), len(layouts))
    walk = _walk([*(each if isinstance(each, Number) else each.position for each in inputs), *results], layouts)
    config = config or _choose_config(walk, expression)
    step = _flat(walk, config, expression) if isinstance(config, Flat) else _tiled(walk, config, expression)
    return Plan(config, (step,), scratch_bytes=0)


def _walk(sources: Sequence[int | Number], layouts: Sequence[Any]) -> _Walk:
    result = layouts[sources[-1]]  # type: ignore[index]
    tensors: dict[int | Number, Layout] = {at: layouts[at] for at in sources if isinstance(at, int)}
    strides_of = [broadcast_strides(*tensors[at][:2] if at in tensors else ((), ()), result.shape) for at in sources]
    order = sorted(range(len(result.shape)), key=lambda axis: result.strides[axis])
    sizes, strides = collapse(result.shape, strides_of, order)
    if sizes == [1]:  # a 0-d operand stays a scalar, and the others are as dense as at any other size
        strides = [[int(at in tensors and len(tensors[at].shape) == len(result.shape))] for at in sources]
    vector = VECTOR_BYTES // max(
        tensors[at].dtype.itemsize for at, steps in zip(sources, strides, strict=True) if any(steps)
    )

    def buffer(position: int) -> Buffer:
        # Promising no more than a vector keeps all tensors in one layout, whatever their dtypes.
        tensor, wanted = tensors[position], vector * tensors[position].dtype.itemsize
        return Buffer(tensor.dtype, position, alignment=0 if tensor.misalignment % wanted else wanted)

    return _Walk([at if isinstance(at, Number) else buffer(at) for at in sources], sizes, strides, vector)


def _choose_config(walk: _Walk, expression: Expression) -> Config:
    crossing = walk.crossing_axis()
    # Along a very short axis a tile is mostly empty, and a flat block covers whole cache lines anyway.
    if crossing is None or (min(walk.sizes[0], walk.sizes[crossing]) < 16 and walk.numel >= 2**16):
        branches = any(step.function.__name__ in _BRANCHING for step in expression.steps)
        return Flat(block=4 * _WARP * (4 if branches else 2 * walk.vector), warps=4)
    return Tiled(width=64, height=64, warps=8)


def _flat(walk: _Walk, config: Flat, expression: Expression) -> Launch:
    dense = dense_strides(walk.sizes, range(len(walk.sizes)))
    kinds = tuple(access.DENSE.value if each == dense else walk.access(at, 0) for at, each in enumerate(walk.strides))
    strided = [at for at, kind in enumerate(kinds) if kind > access.DENSE.value]
    shifts = [31 + (size - 1).bit_length() for size in walk.sizes]
    axes = Axes(
        sizes=tuple(walk.sizes),
        multipliers=tuple(ceil_div(1 << shift, size) for shift, size in zip(shifts, walk.sizes, strict=True)),
        shifts=tuple(shifts),
        strides=tuple(map(tuple, walk.strides)),
        in_vectors=int(walk.sizes[0] % walk.vector == 0 and all(walk.in_vectors(at, 0) for at in strided)),
    )
    return launch(
        flat_kernel,
        ceil_div(walk.numel, config.block),
        config.warps,
        walk.arguments,
        walk.numel,
        axes if strided else None,
        EXPRESSION=expression,
        ACCESS=kinds,
        INDEX=walk.index_dtype(config.block),
        BLOCK=config.block,
        VECTOR=walk.vector,
    )


def _tiled(walk: _Walk, config: Tiled, expression: Expression) -> Launch:
    down = walk.crossing_axis() or 1
    order = [0, down, *(axis for axis in range(1, len(walk.sizes)) if axis != down)]
    sizes, arguments = [walk.sizes[axis] for axis in order], range(len(walk.arguments))
    in_vectors = all(
        walk.sizes[axis] % walk.vector == 0 and walk.in_vectors(at, axis) for at in arguments for axis in (0, down)
    )
    planes = Planes(tuple(sizes), tuple(tuple(each[axis] for axis in order) for each in walk.strides), int(in_vectors))
    return launch(
        tiled_kernel,
        ceil_div(sizes[0], config.width) * ceil_div(sizes[1], config.height) * math.prod(sizes[2:]),
        config.warps,
        walk.arguments,
        planes,
        EXPRESSION=expression,
        ACROSS=tuple(walk.access(at, 0) for at in arguments),
        DOWN=tuple(walk.access(at, down) for at in arguments),
        INDEX=walk.index_dtype(max(config.width, config.height)),
        WIDTH=config.width,
        HEIGHT=config.height,
        VECTOR=walk.vector,
    )
