"""What the launches of every top-k algorithm share."""

from typing import Any, NamedTuple

from triton_ops.core.plan import Buffer, Number
from triton_ops.ops.topk.configs import Selection

# For the kernels that only stream or move data.
COPY_BLOCK = 512
COPY_WARPS = 4


class TopkBuffers(NamedTuple):
    """Under the names of the kernels' parameters."""

    input_ptr: Buffer
    values_ptr: Buffer
    indices_ptr: Buffer
    lengths_ptr: Buffer | None = None
    # For a softmax, where `takes_partials` allows. See `kernels/exponentials.py`.
    partials_ptr: Buffer | None = None
    inverse_temperature: Number | Buffer | None = None
    softcap: Number | None = None


def common_arguments(problem: Selection, buffers: TopkBuffers, **more: Any) -> dict[str, Any]:
    """Those that any top-k kernel may take."""
    rows = {"src": problem.src, "dst": problem.dst, "lengths": problem.lengths and problem.lengths.rows, "k": problem.k}
    return {**buffers._asdict(), **rows, "ORDER": problem.order, "SORTED": problem.sorted, **more}
