"""An elementwise computation as a compile-time constant, and its evaluation.

Values are numbered: first the kernel's inputs, then the result of each step in turn. The loop over the steps is
unrolled while compiling, so the binary holds straight-line code and never branches on the op.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl


@dataclass(frozen=True)
class Step:
    """Calls a device function with earlier values, and then with `constant` if there is one.

    The values are broadcast to one shape, unless the function `takes_scalars` to branch on. (The interpreter gives a
    comparison of scalars the wrong dtype when it meets a block.)
    """

    function: Any
    arguments: tuple[int, ...]
    constant: Any = None
    takes_scalars: bool = False


@dataclass(frozen=True, repr=False)
class Expression:
    inputs: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def __repr__(self) -> str:
        calls = [(step.function.__name__, *step.arguments, step.constant) for step in self.steps]
        words = [self.inputs, *(word for call in calls for word in call if word is not None), "gives", *self.results]
        return "_".join(map(str, words))  # goes into the names of functions, and the cache key


@triton.jit
def _pick(values: tl.tuple, POSITIONS: tl.constexpr) -> tl.tuple:
    picked: tl.tuple = ()
    for at in tl.static_range(len(POSITIONS)):
        picked += (values[POSITIONS[at]],)
    return picked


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
def _apply(values: tl.tuple, EXPRESSION: tl.constexpr, AT: tl.constexpr) -> tl.tensor:
    STEP: tl.constexpr = EXPRESSION.steps[AT]
    FUNCTION: tl.constexpr = STEP.function
    POSITIONS: tl.constexpr = STEP.arguments
    CONSTANT: tl.constexpr = STEP.constant
    TAKES_SCALARS: tl.constexpr = STEP.takes_scalars
    arguments = _pick(values, POSITIONS) if TAKES_SCALARS else _broadcast(_pick(values, POSITIONS))
    if CONSTANT is None:
        return FUNCTION(*arguments)
    else:
        return FUNCTION(*arguments, CONSTANT)


@triton.jit
def evaluate(values: tl.tuple, EXPRESSION: tl.constexpr) -> tl.tuple:
    """The results for the inputs `values`, which may be blocks or scalars."""
    RESULTS: tl.constexpr = EXPRESSION.results
    for at in tl.static_range(len(EXPRESSION.steps)):
        values += (_apply(values, EXPRESSION, at),)
    return _pick(values, RESULTS)
