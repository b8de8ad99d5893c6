"""An elementwise computation as a compile-time constant, and its evaluation.

Values are numbered: first the kernel's inputs, then the result of each step in turn. The loop over the steps is
unrolled while compiling, so the binary holds straight-line code and never branches on the op.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

# How a kernel reaches each of its arguments. These are compile-time constants, so that loads can be wide.
NUMBER = tl.constexpr(0)  # passed by value
SINGLE = tl.constexpr(1)  # one element in memory
DENSE = tl.constexpr(2)  # at the flat index itself

# Along one axis of a strided tensor:
REPEATED = tl.constexpr(3)  # stride 0
UNIT = tl.constexpr(4)  # stride 1
STEPPED = tl.constexpr(5)  # any other


@dataclass(frozen=True, repr=False)
class Step:
    """Calls a device function with earlier values, and then with `constant` if there is one.

    The values are broadcast to one shape, unless the function `takes_scalars` to branch on. (The interpreter gives a
    comparison of scalars the wrong dtype when it meets a block.)
    """

    function: Any
    arguments: tuple[int, ...]
    constant: Any = None
    takes_scalars: bool = False

    def __repr__(self) -> str:
        """It goes into the names of functions, and the cache key."""
        return "_".join(
            str(part) for part in (self.function.__name__, *self.arguments, self.constant) if part is not None
        )


@dataclass(frozen=True, repr=False)
class Expression:
    inputs: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def __repr__(self) -> str:
        return "_".join(map(str, [self.inputs, *self.steps, "gives", *self.results]))


@triton.constexpr_function
def _step_at(expression: Expression, position: int) -> Step:
    """Triton 3.6 does not take the result of a plain subscript for a constant."""
    return expression.steps[position]


@triton.jit
def _broadcast(values: tl.tuple) -> tl.tuple:
    widest = values[0]
    for at in tl.static_range(1, len(values)):
        widest = tl.broadcast(widest, values[at])[0]
    broadcast: tl.tuple = ()
    for at in tl.static_range(len(values)):
        broadcast += (tl.broadcast(values[at], widest)[0],)
    return broadcast


@triton.jit
def _apply(arguments: tl.tuple, STEP: tl.constexpr) -> tl.tensor:
    FUNCTION: tl.constexpr = STEP.function
    CONSTANT: tl.constexpr = STEP.constant
    TAKES_SCALARS: tl.constexpr = STEP.takes_scalars
    if not TAKES_SCALARS:
        arguments = _broadcast(arguments)
    if CONSTANT is None:
        return FUNCTION(*arguments)
    else:
        return FUNCTION(*arguments, CONSTANT)


@triton.jit
def evaluate(values: tl.tuple, EXPRESSION: tl.constexpr) -> tl.tuple:
    """The results for the inputs `values`, which may be blocks or scalars.

    No function is given all the values. That would make the time to compile grow with the cube of the steps.
    """
    for step in tl.static_range(len(EXPRESSION.steps)):
        arguments: tl.tuple = ()
        for at in tl.static_range(len(EXPRESSION.steps[step].arguments)):
            arguments += (values[EXPRESSION.steps[step].arguments[at]],)
        values += (_apply(arguments, _step_at(EXPRESSION, step)),)
    results: tl.tuple = ()
    for at in tl.static_range(len(EXPRESSION.results)):
        results += (values[EXPRESSION.results[at]],)
    return results
