"""Facts about the GPU on which the kernels run, or about one that is known only by its name."""

import re
from typing import NamedTuple

import torch
import triton

from triton_ops.core.compat import IS_KNOWN_TRITON

INTERPRETED: bool = triton.knobs.runtime.interpret

# Whether kernels can address shared memory themselves, which takes NVIDIA's inline PTX.
HAS_INLINE_SMEM = not INTERPRETED and torch.version.hip is None

WARP = 32
MAX_WARPS = 16  # 1024 threads where a warp has 64
SMEM_WITH_TMA = 200_000  # the GPUs with this much shared memory also load tiles in hardware


class Gpu(NamedTuple):
    """What is not known of a GPU is taken to be as on an H100."""

    name: str
    multiprocessors: int = 132
    shared_memory: int = 232448  # the bytes that one program may have
    architecture: str = ""  # such as sm_90 or gfx942; models that share it borrow each other's configs

    @property
    def has_tma(self) -> bool:
        return self.shared_memory >= SMEM_WITH_TMA

    @property
    def largest_cluster(self) -> int:
        """The most programs that may form one. More than 8 need the whole of an H100 or a B200."""
        number = self.architecture.removeprefix("sm_") or "90"
        if self == _INTERPRETER or not (IS_KNOWN_TRITON and number.isdigit() and int(number) >= 90):
            return 1
        return 16 if number in ("90", "100") and self.multiprocessors >= 132 else 8

    @property
    def has_tensor_memory(self) -> bool:
        """Whether a matmul's sums lie outside the registers, as on the B200."""
        return self.architecture.startswith(("sm_10", "sm_11"))


UNNAMED_GPU, _INTERPRETER = Gpu("an unnamed GPU"), Gpu("Triton interpreter")


def runs_kernels(device: torch.device) -> bool:
    """Whether tensors on `device` go to the Triton kernels rather than to the reference."""
    return device.type == "cuda" or (INTERPRETED and device.type == "cpu")


def gpu_of(device: torch.device) -> Gpu:
    """The interpreter counts as a GPU of its own, so that what is tuned in it never reaches a real one."""
    if device.type != "cuda":
        return _INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    shared_memory = getattr(properties, "shared_memory_per_block_optin", 0)  # ROCm does not say
    if torch.version.hip:
        architecture = properties.gcnArchName.partition(":")[0]  # features follow, as in gfx942:xnack-
    else:
        architecture = f"sm_{properties.major}{properties.minor}"
    return Gpu(properties.name, properties.multi_processor_count, shared_memory, architecture)


# The first whose words are all in a name counts.
_MODELS = (
    *(Gpu(name, 114, architecture="sm_90") for name in ("H100 PCIe", "H800 PCIe")),
    *(Gpu(name, 132, architecture="sm_90") for name in ("H100", "H800", "H200", "GH200")),
    Gpu("H20", 78, architecture="sm_90"),
    *(Gpu(name, 108, shared_memory=166912, architecture="sm_80") for name in ("A100", "A800")),
    Gpu("B200", 148, architecture="sm_100"),
)


def words_in(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", name.lower())


def is_part_of(part: str, name: str) -> bool:
    """Matches whole words, so that A10 is not A100."""
    return set(words_in(part)) <= set(words_in(name))


def model_named(name: str) -> Gpu:
    """A model that is not known is planned for as an H100 is, but borrows no configs."""
    return next((each._replace(name=name) for each in _MODELS if is_part_of(each.name, name)), Gpu(name))
