"""Facts about where the kernels run."""

from typing import NamedTuple

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

# Whether kernels can address shared memory themselves, which takes NVIDIA's inline PTX.
HAS_SHARED_ROOMS = not INTERPRETED and torch.version.hip is None

WARP = 32
MAX_WARPS = 16  # 1024 threads where a warp has 64


class Gpu(NamedTuple):
    """What is not known of a GPU is taken to be as on an H100."""

    name: str
    multiprocessors: int = 132
    shared_memory: int = 232448  # the bytes that one program may have
    architecture: str = ""  # such as sm_90 or gfx942; models that share it borrow each other's configs


UNNAMED_GPU = Gpu("an unnamed GPU")


def runs_kernels(device: torch.device) -> bool:
    """Whether tensors on `device` go to the Triton kernels rather than to the reference."""
    return device.type == "cuda" or (INTERPRETED and device.type == "cpu")


def gpu_of(device: torch.device) -> Gpu:
    """The interpreter counts as a GPU of its own, so that what is tuned in it never reaches a real one."""
    if device.type != "cuda":
        return Gpu("Triton interpreter")
    properties = torch.cuda.get_device_properties(device)
    shared_memory = getattr(properties, "shared_memory_per_block_optin", 0)  # ROCm does not say
    if torch.version.hip:
        architecture = properties.gcnArchName.partition(":")[0]  # features follow, as in gfx942:xnack-
    else:
        architecture = f"sm_{properties.major}{properties.minor}"
    return Gpu(properties.name, properties.multi_processor_count, shared_memory, architecture)
