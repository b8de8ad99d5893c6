"""The host's side of `device/smem.py`."""

from typing import Any

import torch

from triton_ops.core import gpu
from triton_ops.core.integers import round_up
from triton_ops.core.plan import Scratch
from triton_ops.core.tensors import VECTOR_BYTES


def smem_of(nbytes: int, programs: int, scratch: Scratch) -> dict[str, Any]:
    """Returns the arguments of `program_smem`, with scratch memory in its place where a kernel cannot declare any."""
    nbytes = round_up(nbytes, VECTOR_BYTES)
    fallback = None if gpu.HAS_INLINE_SMEM else scratch.take(torch.uint8, programs * nbytes, vectors=False)
    return {"SMEM_BYTES": nbytes, "smem_fallback_ptr": fallback}
