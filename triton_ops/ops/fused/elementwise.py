"""A step of a training op that the elementwise engine performs, and so at memory speed on any layout."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from triton_ops.configs.notation import TensorSpec
from triton_ops.ops.pointwise.configs import problem_of
from triton_ops.ops.pointwise.inference import Layout
from triton_ops.ops.pointwise.planning import plan_pointwise
from triton_ops.ops.pointwise.values import Call, Operand, Tier
from triton_ops.runtime.plan import Buffer, Launch, Number
from triton_ops.runtime.rows import VECTOR_BYTES

Placed = tuple[Buffer, TensorSpec]


def elementwise_step(
    function: Any, arguments: Sequence[Placed | Number], result: Placed, constant: Any = None
) -> Launch:
    """Writes `function(*arguments, constant)`. Tensors of another shape than the result's hold a value for each row."""
    tensors = [*dict.fromkeys(each for each in arguments if not isinstance(each, Number)), result]
    values = tuple(
        each if isinstance(each, Number) else Operand(each[1].dtype, Tier.TENSOR, tensors.index(each), "", False)
        for each in arguments
    )
    value = Call(result[1].dtype, Tier.TENSOR, function, values, constant, takes_scalars=True)
    problem = problem_of([value], [Layout(*spec[:3], torch.device("meta")) for _, spec in tensors])

    def placed(argument: Buffer | Number) -> Buffer | Number:
        if isinstance(argument, Number) or argument.operand is None:
            return argument
        buffer, spec = tensors[argument.operand]
        is_wide = spec.shape == result[1].shape and spec.dtype == result[1].dtype and not spec.offset
        return replace(buffer, alignment=VECTOR_BYTES if is_wide else 0)

    vector = VECTOR_BYTES // result[1].dtype.itemsize  # the rows' float32 values must not narrow it
    return plan_pointwise(replace(problem, arguments=list(map(placed, problem.arguments)), vector=vector)).launches[0]
