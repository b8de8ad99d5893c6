"""Calls of the two registered elementwise ops.

Their derivatives are traced from calls of the same ops, so they are found here by name and not imported.
"""

from collections.abc import Sequence
from types import SimpleNamespace

from torch import Tensor

from triton_ops.core.entry import call
from triton_ops.core.op import Operands
from triton_ops.core.registration import REGISTRY
from triton_ops.ops.elementwise.ir.primitives import PRIMITIVES
from triton_ops.ops.elementwise.ir.program import Program


def apply(name: str, operands: Operands, out: Tensor | None = None) -> Tensor:
    """Runs the primitive of this name."""
    if out is None:
        return call(REGISTRY["pointwise"], operands, (name,))[0]
    call(REGISTRY["pointwise"], (*operands, out), (name,))
    return out


def run_program(program: Program, operands: Operands) -> Sequence[Tensor]:
    return call(REGISTRY["fuse"], operands, (program,)) if program.results else ()


# The `f` of the derivatives' formulas.
EACH_OP = SimpleNamespace(**{name: lambda *operands, name=name: apply(name, operands) for name in PRIMITIVES})
