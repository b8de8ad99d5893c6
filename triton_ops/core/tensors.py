"""What a plan knows of a tensor: its spec, its strides, and its rows along one dimension. Sizes may be symbolic."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from triton_ops.core.gpu import INTERPRETED
from triton_ops.core.integers import ceil_div


class TensorSpec(NamedTuple):
    """A tensor without its values. Sizes may be symbolic."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0  # elements past a 16-byte boundary
    device: torch.device = torch.device("cpu" if INTERPRETED else "meta")  # either is planned for as a GPU is
    requires_grad: bool = False

    @property
    def extent(self) -> int:
        """Elements from that boundary to the tensor's end."""
        if 0 in self.shape:
            return self.offset
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    def empty(self, device: torch.device) -> torch.Tensor:
        if self.offset:
            return torch.empty(self.extent, dtype=self.dtype, device=device).as_strided(*self[:2], self.offset)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def spec_of(tensor: torch.Tensor, requires_grad: bool = False) -> TensorSpec:
    """Describes a tensor that may have no address."""
    return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, 0, tensor.device, requires_grad)


def contiguous(shape: Sequence[int], dtype: torch.dtype) -> TensorSpec:
    return TensorSpec(tuple(shape), row_major(shape), dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def signed_like(dtype: torch.dtype) -> torch.dtype:
    """The signed integer dtype of the same width."""
    return {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers, on which no operation can alter a NaN or confuse the two zeros."""
    return tensor.view(signed_like(tensor.dtype))


def without(shape: Sequence[Any], dim: int) -> list[Any]:
    return [size for axis, size in enumerate(shape) if axis != dim % len(shape)]


Strides = Sequence[int]


def broadcast_strides(shape: Sequence[int], strides: Strides, target: Sequence[int]) -> list[int]:
    """The strides of a tensor that has been broadcast to the shape `target`."""
    missing = len(target) - len(shape)
    kept = zip(shape, strides, target[missing:], strict=True)
    return [0] * missing + [0 if size == 1 and wanted != 1 else stride for size, stride, wanted in kept]


def axis_order(shape: Sequence[int], strides_of: Sequence[Strides]) -> list[int]:
    """The axes from fastest to slowest, as torch orders them: the first tensor that tells two axes apart decides."""

    def compare(first: int, second: int) -> int:
        for strides in strides_of:
            if strides[first] == 0 or strides[second] == 0:
                continue
            if strides[first] != strides[second]:
                return 1 if strides[first] > strides[second] else -1
            if shape[first] > shape[second]:
                return 1
        return 0

    # An insertion sort that looks past undecided pairs. The comparison is not transitive, so no other sort will do.
    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for earlier in reversed(range(start)):
            verdict = compare(order[earlier], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[earlier], order[moving], moving = order[moving], order[earlier], earlier
    return order


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """Strides with no gaps, for axes given from fastest to slowest."""
    strides, step = [0] * len(shape), 1
    for axis in order:
        strides[axis], step = step, step * shape[axis]
    return strides


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(dense_strides(shape, range(len(shape))[::-1]))


def collapse(
    shape: Sequence[int], strides_of: Sequence[Strides], order: Sequence[int]
) -> tuple[list[int], list[list[int]]]:
    """The fewest axes that walk the same elements of each tensor in `order`: their sizes, and each tensor's strides."""
    sizes: list[int] = []
    collapsed: list[list[int]] = [[] for _ in strides_of]
    for axis in order:
        if shape[axis] == 1:
            continue
        pairs = list(zip(strides_of, collapsed, strict=True))
        if sizes and all(strides[axis] == kept[-1] * sizes[-1] for strides, kept in pairs):
            sizes[-1] *= shape[axis]
            continue
        sizes.append(shape[axis])
        for strides, kept in pairs:
            kept.append(strides[axis])
    return (sizes, collapsed) if sizes else ([1], [[1] for _ in strides_of])


def is_dense(shape: Sequence[int], strides: Strides) -> bool:
    """Whether a tensor fills a stretch of memory, in whatever order."""
    order = sorted(range(len(shape)), key=lambda axis: strides[axis])
    return collapse(shape, [strides], order)[1] == [[1]]


OperandSpec = TensorSpec | type  # of a Python number, a plan needs only the type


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
    starts: Any = None  # a `Buffer` of int64s: for each row, the elements at its start that do not belong to it

    @property
    def is_contiguous(self) -> bool:
        return self.step == 1

    @property
    def is_aligned(self) -> bool:
        return bool(self.align.value > 1)

    @property
    def lie_across(self) -> bool:
        """Whether neighbouring rows lie closer together than a row's own elements."""
        return not self.is_contiguous and self.total > 1 and self.strides[0] < self.step

    @property
    def kind(self) -> str:
        return "strided" if not self.is_contiguous else "aligned" if self.is_aligned else "unaligned"

    def as_unaligned(self) -> "Rows":
        """The same rows, with no promise to the compiler."""
        return self._replace(strides=tuple(each * self.align.value for each in self.strides), align=tl.constexpr(1))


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


def rows_along(shape: Sequence[int], strides: Sequence[int], dim: int, like: Sequence[int], vector: int) -> Rows:
    """The rows along `dim`, numbered in the order in which a tensor with the strides `like` has them in memory."""
    batch_axes = sorted((axis for axis in range(len(shape)) if axis != dim), key=lambda axis: (like[axis], -axis))
    sizes, (batch_strides,) = collapse(shape, [strides], batch_axes)
    return make_rows(shape[dim], strides[dim], sizes, batch_strides, vector)


def positions_grid(rows: Rows, also: int = 0, positions: int = 256) -> tuple[int, dict[str, int]]:
    """The programs and the sizes for a kernel that takes so many `positions` of short rows at once.

    It may `also` loop over so many things a row. There are few widths, so that a new k seldom compiles.
    """
    longest = max(rows.length, also)
    width = 4 if longest <= 8 else 32 if longest <= 128 else 256
    height = positions // width
    return ceil_div(rows.total, height) * ceil_div(rows.length, width), {"ROWS": height, "WIDTH": width}


def rows_of(tensor: TensorSpec, dim: int = -1, like: TensorSpec | None = None, wide: bool = True) -> Rows:
    """The rows along `dim`, numbered as those of `like` are.

    Only `wide` rows get 16-byte accesses. Rows of k elements go without, so that k does not select a compilation.
    """
    vector = VECTOR_BYTES // tensor.dtype.itemsize if wide and not tensor.offset else 1
    return rows_along(tensor.shape, tensor.strides, dim % len(tensor.shape), (like or tensor).strides, vector)


def one_for_each_row(tensor: TensorSpec, like: TensorSpec, dim: int = -1) -> Rows:
    """A tensor that broadcasts to `like` without `dim`, as rows of one element."""
    shape = without(like.shape, dim)
    strides = broadcast_strides(tensor.shape, tensor.strides, shape)
    shape.insert(dim % len(like.shape), 1)
    strides.insert(dim % len(like.shape), 1)
    return rows_of(TensorSpec(tuple(shape), tuple(strides), tensor.dtype), dim, like, wide=False)


def in_order(tensor: TensorSpec, vector: int = 1) -> Rows:
    """Returns a tensor's rows, numbered as they would be if it were contiguous."""
    return rows_along(tensor.shape, tensor.strides, len(tensor.shape) - 1, row_major(tensor.shape), vector)


def in_vectors(tensor: TensorSpec) -> Rows:
    """Is `in_order` with the widest accesses that the tensor's width and strides allow."""
    vector = 1 if tensor.offset else VECTOR_BYTES // tensor.dtype.itemsize
    while vector > 1 and not in_order(tensor, vector).is_aligned:
        vector //= 2
    return in_order(tensor, vector)


def matrix_rows(total: int, length: int, dtype: torch.dtype) -> Rows:
    """Returns the rows of a contiguous matrix that starts on a 16-byte boundary."""
    return packed_rows(total, length, VECTOR_BYTES // dtype.itemsize)
