"""The block sizes for a chain."""

from triton_ops.ops.pointwise.configs import Config, Flat, Problem, Tiled
from triton_ops.ops.pointwise.planning import default_config, plan_pointwise
from triton_ops.runtime.device import WARP
from triton_ops.runtime.plan import Buffer, Plan
from triton_ops.runtime.rows import VECTOR_BYTES


def plan_chain(problem: Problem) -> Plan:
    return plan_pointwise(problem, _choose_config(problem))


def _choose_config(problem: Problem) -> Config:
    """Each thread takes the fewest elements that keep the memory busy, because a long chain needs many registers.

    16 bytes of loads a thread do that. Narrow dtypes have more arithmetic for each byte, and need more to hide it.
    """
    config, vector = default_config(problem), problem.vector
    if isinstance(config, Tiled):
        return Tiled(width=32, height=64, warps=8)
    inputs = zip(problem.arguments[: problem.expression.inputs], problem.strides, strict=False)
    streamed = sum(each.dtype.itemsize for each, strides in inputs if isinstance(each, Buffer) and all(strides))
    for elements, warps in ((vector // 2, 8), (vector, 4)):
        if elements * streamed >= max(VECTOR_BYTES, 3 * vector) and elements * WARP * config.warps < config.block:
            return Flat(block=elements * WARP * warps, warps=warps)
    return config
