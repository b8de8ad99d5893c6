"""Plans for tensors that need not exist."""

from triton_ops.ops.pointwise.configs import problem_of
from triton_ops.ops.pointwise.eager import keys_of, signatures_of
from triton_ops.ops.pointwise.inference import infer
from triton_ops.ops.pointwise.planning import plan_pointwise
from triton_ops.ops.pointwise.table import OPS


def plan_for(name, *operands):
    """On meta tensors, which are planned as for a GPU."""
    signatures = signatures_of(keys_of(operands))
    value, result = infer(OPS[name], signatures)
    return plan_pointwise(problem_of([value], [*signatures, result]))
