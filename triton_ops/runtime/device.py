"""Facts about where the kernels run."""

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

# Plans made without a GPU are those of an H100.
DEFAULT_MULTIPROCESSORS = 132


def runs_kernels(device: torch.device) -> bool:
    """Whether tensors on `device` go to the Triton kernels rather than to the reference."""
    return device.type == "cuda" or (INTERPRETED and device.type == "cpu")


def multiprocessors(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return DEFAULT_MULTIPROCESSORS
