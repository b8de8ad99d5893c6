"""Checks a call's operands, and works out its result: device, shape, layout and expression. Sizes may be symbolic."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from triton_ops.core.checks import ELEMENTWISE_DTYPES, can_be_equal, check_device, check_dtype
from triton_ops.core.compat import depends_on_data, is_known, with_every_symbol_at
from triton_ops.core.tensors import OperandSpec, TensorSpec, axis_order, broadcast_strides, dense_strides, is_dense
from triton_ops.ops.elementwise.ir.lowering import Context
from triton_ops.ops.elementwise.ir.primitives import Primitive
from triton_ops.ops.elementwise.ir.values import Literal, Operand, Tier, Value


class Inferred(NamedTuple):
    value: Value
    result: TensorSpec


Source = int | Literal | Value  # the position of one of the call's operands, a fixed number, or an earlier step


def infer(op: Primitive, signatures: Sequence[OperandSpec], sources: Sequence[Source] = ()) -> Inferred:
    """`sources` is for a step of a chain. A single op's operands are the call's own."""
    tensors = {name: each for name, each in zip(op.operands, signatures, strict=True) if isinstance(each, TensorSpec)}
    for name, tensor in tensors.items():
        check_dtype(op.function, name, tensor.dtype, ELEMENTWISE_DTYPES)
    device, shape = common_device(op.function, tensors), _shape(op, tensors)
    operands = [
        source if isinstance(source, Value) else _operand(f"{op.function}: {name}", source, signature, device)
        for name, signature, source in zip(op.operands, signatures, sources or range(len(signatures)), strict=True)
    ]
    value = op.lower(Context(op.function, on_gpu=device.type != "cpu"), *operands)
    return Inferred(value, TensorSpec(shape, tuple(_strides(op, shape, signatures)), value.dtype, device=device))


def tier_of(tensor: TensorSpec) -> Tier:
    return Tier.TENSOR if len(tensor.shape) else Tier.ZERO_DIM


def _operand(label: str, source: int | Literal, signature: OperandSpec, device: torch.device) -> Operand:
    if isinstance(signature, TensorSpec):
        return Operand(signature.dtype, tier_of(signature), source, label, on_host=signature.device != device)
    dtypes: dict[Any, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
    return Operand(dtypes[signature], Tier.PYTHON_NUMBER, source, label, on_host=True)


def common_device(function: str, tensors: dict[str, TensorSpec]) -> torch.device:
    """A 0-d CPU tensor may join tensors on any device."""
    placed = {name: each.device for name, each in tensors.items() if len(each.shape) or each.device.type != "cpu"}
    if len(set(placed.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in placed.items())
        raise RuntimeError(f"{function}: expected all tensors to be on the same device, but {places}")
    for name, device in placed.items():
        check_device(function, name, device)
    return next(iter(placed.values()), torch.device("cpu"))


def _shape(op: Primitive, tensors: dict[str, TensorSpec]) -> tuple[int, ...]:
    shape = [1] * max((len(tensor.shape) for tensor in tensors.values()), default=0)
    for tensor in tensors.values():
        for axis, size in enumerate(tensor.shape, len(shape) - len(tensor.shape)):
            if is_known(shape[axis] == 1):
                shape[axis] = size
            elif not is_known(size == 1) and not can_be_equal(size, shape[axis]):
                shapes = ", ".join(f"{name} has shape {list(each.shape)}" for name, each in tensors.items())
                sizes = f"size {shape[axis]} must match size {size} at dimension {axis}"
                raise RuntimeError(f"{op.function}: the operands do not broadcast: {shapes}, and {sizes}")
    return tuple(shape)


def _strides(op: Primitive, shape: tuple[int, ...], signatures: Sequence[OperandSpec]) -> Sequence[int]:
    """The result has no gaps, and its axes are in the order of the operands' own."""
    if depends_on_data([size for each in signatures if isinstance(each, TensorSpec) for size in (*each[0], *each[1])]):
        likes = [
            x._replace(shape=_typical(x.shape), strides=_typical(x.strides)) if isinstance(x, TensorSpec) else x
            for x in signatures
        ]
        strides = _strides(op, _typical(shape), likes)
        axes = sorted(range(len(shape)), key=lambda axis: (strides[axis], _typical(shape)[axis]))
        at_least_one: list[Any] = [torch.sym_max(size, 1) for size in shape]
        return dense_strides(at_least_one, axes)
    row_major, channels_last = range(len(shape))[::-1], (1, 3, 2, 0)
    if 0 in shape or op.name == "masked_fill" or (op.function == "pow" and not isinstance(signatures[0], TensorSpec)):
        return dense_strides([size or 1 for size in shape], row_major)
    tensors = [each for each in signatures if isinstance(each, TensorSpec)]
    # torch looks for these layouts first, which shows only in the strides of axes of size 1.
    if len(tensors) == len(signatures) and all(tuple(tensor.shape) == shape for tensor in tensors):
        for order in (row_major, channels_last)[: 2 if len(shape) == 4 else 1]:
            dense = dense_strides(shape, order)
            if all(each.strides[axis] == dense[axis] for each in tensors for axis in order if shape[axis] != 1):
                return dense
        if all(tensor.strides == tensors[0].strides for tensor in tensors) and is_dense(shape, tensors[0].strides):
            return tensors[0].strides
    return dense_strides(shape, axis_order(shape, [broadcast_strides(*each[:2], shape) for each in tensors]))


def _typical(sizes: Sequence[Any]) -> tuple[int, ...]:
    """Sets every unknown to a large value, which orders strides as any values above 1 would."""
    return with_every_symbol_at(2**20, sizes)
