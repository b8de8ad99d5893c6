"""Plans for tensors that need not exist."""

from tests.support import described
from triton_ops.core.gpu import UNNAMED_GPU
from triton_ops.ops.elementwise.chain import Pointwise


def plan_for(name, *operands):
    """On meta tensors, which are planned as for a GPU."""
    call = described(Pointwise, operands, name)
    return call.plan(call.problem(UNNAMED_GPU), None)
