"""What the launches of every top-k algorithm share."""

from typing import Any, NamedTuple

from triton_ops.ops.topk.configs import Problem
from triton_ops.runtime.plan import Buffer, Number
from triton_ops.runtime.rows import Rows

# For the kernels that only stream or move data.
COPY_BLOCK = 512
COPY_WARPS = 4


class Operands(NamedTuple):
    input: Buffer
    values: Buffer
    indices: Buffer
    lengths: Buffer | None = None
    # For a softmax, where `partials_per_row` allows. See `kernels/exponentials.py`.
    partials: Buffer | None = None
    sharpness: Number | None = None


def reading(problem: Problem, operands: Operands) -> tuple[Any, ...]:
    """The arguments from `lengths_ptr` to `lengths` of a kernel that reads every element once."""
    return operands.lengths, operands.partials, operands.sharpness, problem.src, lengths_of(problem)


def lengths_of(problem: Problem) -> Rows | None:
    return problem.lengths.rows if problem.lengths else None
