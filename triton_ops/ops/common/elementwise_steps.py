"""A step of a training op that the elementwise engine performs, and so at memory speed on any layout."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from triton_ops.core.plan import Buffer, Launch, Number, TensorRef
from triton_ops.core.tensors import VECTOR_BYTES
from triton_ops.ops.elementwise.configs import traversal_of
from triton_ops.ops.elementwise.ir.values import Call, Operand, Tier, cast
from triton_ops.ops.elementwise.plan import plan_elementwise


def elementwise_step(
    function: Any, arguments: Sequence[TensorRef | Number], result: TensorRef, constant: Any = None
) -> Launch:
    """Writes `function(*arguments, constant)`. Tensors of another shape than the result's hold a value for each row."""
    tensors = [*dict.fromkeys(each for each in arguments if not isinstance(each, Number)), result]
    values = tuple(
        each if isinstance(each, Number) else Operand(each[1].dtype, Tier.TENSOR, tensors.index(each), "", False)
        for each in arguments
    )
    value = Call(result[1].dtype, Tier.TENSOR, function, values, constant, takes_scalars=True)
    problem = traversal_of({len(tensors) - 1: value}, [spec for _, spec in tensors])

    def placed(argument: Buffer | Number) -> Buffer | Number:
        if isinstance(argument, Number) or argument.operand is None:
            return argument
        buffer, spec = tensors[argument.operand]
        is_wide = spec.shape == result[1].shape and spec.dtype == result[1].dtype and not spec.offset
        return replace(buffer, alignment=VECTOR_BYTES if is_wide else 0)

    vector = VECTOR_BYTES // result[1].dtype.itemsize  # the rows' float32 values must not narrow it
    return plan_elementwise(replace(problem, arguments=list(map(placed, problem.arguments)), vector=vector)).launches[0]


def copy_step(source: TensorRef, result: TensorRef) -> Launch:
    """Copies a tensor to another dtype, or to other strides."""
    value = cast(Operand(source[1].dtype, Tier.TENSOR, 0, "", False), result[1].dtype)
    problem = traversal_of({1: value}, [source[1], result[1]])
    pairs = zip((source[0], result[0]), problem.arguments, strict=True)
    placed: list[Buffer | Number] = [replace(x, alignment=getattr(planned, "alignment", 0)) for x, planned in pairs]
    return plan_elementwise(replace(problem, arguments=placed)).launches[0]
