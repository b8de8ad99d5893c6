"""What a plan knows of a tensor, and the analysis of its strides. Sizes and strides may be symbolic."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from triton_ops.core.gpu import INTERPRETED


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
