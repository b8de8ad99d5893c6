"""The step that writes zeros to a buffer. See `device/clear.py`."""

from triton_ops.core.integers import ceil_div
from triton_ops.core.plan import COPY_BLOCK, COPY_WARPS, Buffer, Launch, launch
from triton_ops.device.clear import clear_kernel


def clear_step(buffer: Buffer, total: int, block: int = COPY_BLOCK) -> Launch:
    """Clears the first `total` elements, of which each program takes a `block`."""
    arguments = {"counters_ptr": buffer, "total": total, "BLOCK": block}
    return launch(clear_kernel, ceil_div(total, block), COPY_WARPS, arguments)
