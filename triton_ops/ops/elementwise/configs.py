"""The problem of an elementwise launch, the configs of its two kernels, and their heuristics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton.language as tl

from triton_ops.core.gpu import WARP
from triton_ops.core.plan import Buffer, Number
from triton_ops.core.tensors import VECTOR_BYTES, TensorSpec, broadcast_strides, collapse, dense_strides
from triton_ops.ops.elementwise.ir.values import Value, linearise
from triton_ops.ops.elementwise.kernels import division
from triton_ops.ops.elementwise.kernels.expression import DENSE, NUMBER, REPEATED, SINGLE, STEPPED, UNIT, Expression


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
class Traversal:
    """An expression over collapsed axes, in the order of the last result's memory, with each argument's strides."""

    expression: Expression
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
            return NUMBER.value
        if not any(strides):
            return SINGLE.value
        return {0: REPEATED, 1: UNIT}.get(strides[axis], STEPPED).value

    def flat_access(self) -> tuple[int, ...]:
        dense = dense_strides(self.sizes, range(len(self.sizes)))
        return tuple(DENSE.value if each == dense else self.access(at, 0) for at, each in enumerate(self.strides))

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


def traversal_of(results: Mapping[int, Value], layouts: Sequence[Any]) -> Traversal:
    """`layouts` describes a plan's operands, among which the `results` have their positions and one non-empty shape."""
    (inputs, expression), result = linearise(list(results.values())), layouts[max(results)]
    sources: list[Any] = [*(each if isinstance(each, Number) else each.source for each in inputs), *results]
    tensors: dict[Any, TensorSpec] = {at: layouts[at] for at in sources if isinstance(at, int)}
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
        return Buffer(tensor.dtype, position, alignment=0 if tensor.offset % vector else wanted)

    arguments = [at if isinstance(at, Number) else buffer(at) for at in sources]
    return Traversal(expression, arguments, sizes, strides, vector)


# These branch for each element. With more than 4 elements a thread they run out of registers, and lose up to half.
_BRANCHING = {
    each.__name__
    for each in (division.floor_divide, division.floor_divide_by_number, division.remainder, division.fmod)
}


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
