"""Facts about where the kernels run."""

from typing import NamedTuple

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

# Plans made without a GPU are those of an H100.
DEFAULT_MULTIPROCESSORS = 132
WARP = 32
MAX_WARPS = 16  # 1024 threads where a warp has 64


class Gpu(NamedTuple):
    name: str
    multiprocessors: int


def runs_kernels(device: torch.device) -> bool:
    """Whether tensors on `device` go to the Triton kernels rather than to the reference."""
    return device.type == "cuda" or (INTERPRETED and device.type == "cpu")


def gpu_of(device: torch.device) -> Gpu:
    """The interpreter counts as a GPU of its own, so that what is tuned in it never reaches a real one."""
    if device.type != "cuda":
        return Gpu("Triton interpreter", DEFAULT_MULTIPROCESSORS)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.name, properties.multi_processor_count)
