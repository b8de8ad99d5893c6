"""Any tensor, seen as rows along one of its dimensions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl

from triton_ops.runtime.strides import collapse, dense_strides

VECTOR_BYTES = 16


class Rows(NamedTuple):
    """Where each row of a tensor lies. Kernels take this as one argument.

    Only the `tl.constexpr` fields and the number of batch dimensions select a compilation.
    """

    total: int
    length: int
    sizes: tuple[int, ...]  # the batch dimensions, fastest first
    strides: tuple[int, ...]  # in units of `align` elements, which lets the compiler see the alignment
    step: int  # elements between neighbours in a row
    contiguous: tl.constexpr  # step == 1
    align: tl.constexpr  # every row starts and ends on a multiple of this many elements

    @property
    def is_contiguous(self) -> bool:
        return self.step == 1

    @property
    def is_aligned(self) -> bool:
        return bool(self.align.value > 1)


def make_rows(length: int, step: int, sizes: Sequence[int], strides: Sequence[int], vector: int = 1) -> Rows:
    """`vector` is the elements in 16 bytes if the first row starts on such a boundary, and otherwise 1."""
    step = step if length > 1 else 1
    strides = strides if math.prod(sizes) > 1 else [0]
    aligned = step == 1 and all(extent % vector == 0 for extent in (length, *strides))
    align = vector if aligned else 1
    return Rows(
        total=math.prod(sizes),
        length=length,
        sizes=tuple(sizes),
        strides=tuple(stride // align for stride in strides),
        step=step,
        contiguous=tl.constexpr(step == 1),
        align=tl.constexpr(align),
    )


def packed_rows(total: int, length: int, vector: int = 1) -> Rows:
    """The rows of a contiguous matrix."""
    return make_rows(length, 1, [total], [length], vector)


def pair_rows(shape: Sequence[int], strides: Sequence[int], dim: int, length: int, vector: int) -> tuple[Rows, Rows]:
    """The rows along `dim` of a tensor, and of a contiguous result that has `length` there, numbered alike."""
    result_shape = [length if axis == dim else size for axis, size in enumerate(shape)]
    result_strides = dense_strides(result_shape, range(len(shape))[::-1])
    batch_axes = sorted((axis for axis in range(len(shape)) if axis != dim), key=lambda axis: (strides[axis], -axis))
    sizes, (source_strides, target_strides) = collapse(shape, [strides, result_strides], batch_axes)
    return (
        make_rows(shape[dim], strides[dim], sizes, source_strides, vector),
        make_rows(length, result_strides[dim], sizes, target_strides),
    )
