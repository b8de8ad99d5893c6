"""What an elementwise plan is made from: the problem, and a config that names a kernel and its block sizes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton.language as tl

from triton_ops.core.plan import Buffer, Number
from triton_ops.core.rows import VECTOR_BYTES
from triton_ops.core.strides import broadcast_strides, collapse, dense_strides
from triton_ops.core.tensors import TensorSpec
from triton_ops.kernels.elementwise import access
from triton_ops.kernels.elementwise.expression import Expression
from triton_ops.ops.elementwise.values import Value, linearise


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
            return access.NUMBER.value
        if not any(strides):
            return access.SINGLE.value
        return {0: access.REPEATED, 1: access.UNIT}.get(strides[axis], access.STEPPED).value

    def flat_access(self) -> tuple[int, ...]:
        dense = dense_strides(self.sizes, range(len(self.sizes)))
        return tuple(
            access.DENSE.value if each == dense else self.access(at, 0) for at, each in enumerate(self.strides)
        )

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
