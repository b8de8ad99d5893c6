"""Compiles a launch for exactly what the plan declares.

Triton's JIT also specialises on every integer that is 1 or a multiple of 16, so changing shapes would keep
compiling. Here an integer counts only by its width, and the same code compiles for a GPU that is not present.
"""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from triton_ops.core import compat
from triton_ops.core.compat import KernelSource
from triton_ops.core.plan import Buffer, Launch, Number, View

TRITON_DTYPES = {
    torch.bool: tl.int1,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
    torch.uint8: tl.uint8,
    torch.uint16: tl.uint16,
    torch.uint32: tl.uint32,
    torch.uint64: tl.uint64,
}

_UNASKED_SHARED_BYTES = 48 * 1024  # a launch with more fails, unless the driver was asked for it

# Taken on import, as Triton takes the source, so that a later edit cannot file old code under a new key.
_KERNELS_DIGEST = compat.source_digest(only_kernels=True)

Path = tuple[int, ...]


@dataclass(frozen=True)
class Variant:
    """Everything that selects one binary of a kernel."""

    kernel: Any
    warps: int
    max_registers: int | None
    stages: int | None
    pdl: bool
    cluster: int
    types: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    alignments: tuple[tuple[Path, int], ...]

    @property
    def source(self) -> KernelSource:
        constants, alignments = dict(self.constants), dict(self.alignments)
        return compat.source_type(self.kernel)(self.kernel, self.types, constants, alignments, _KERNELS_DIGEST)

    def compile(self, target: Any) -> Any:
        """Triton keeps the result on disk."""
        options = {"num_warps": self.warps, "maxnreg": self.max_registers, **compat.EXACT_ARITHMETIC}
        options["launch_pdl"] = self.pdl and compat.targets_hopper_or_later(compat.options_for(target))
        binary = triton.compile(self.source, target, options | ({"num_stages": self.stages} if self.stages else {}))
        if target.backend == "cuda":
            total = binary.metadata.shared + compat.declared_shared_memory(binary)
            if binary.metadata.shared <= _UNASKED_SHARED_BYTES < total:
                compat.claim_shared_memory(binary, total)
        if self.cluster > 1:
            compat.launch_in_clusters(binary, self.cluster)
        return binary


def compile_side_by_side(
    variants: Collection[Variant], target: Any, warm_up: Callable[[Any], None] = lambda binary: None
) -> dict[Variant, Any]:
    """Compiles in threads, because Triton's passes and the assembler run without Python's lock.

    What fails in a thread is compiled again in this one, which then raises any error that is real. Before Python
    3.11.8, two threads that parse source at once can fail, and no pool starts once the main thread has ended.
    Only the threads call `warm_up`, which is for work that would otherwise be done later.
    """

    def job(variant: Variant) -> Any:
        warm_up(binary := variant.compile(target))
        return binary

    jobs, threads = {}, min(len(variants), len(os.sched_getaffinity(0)))
    if threads > 1:
        compat.hash_triton()  # or each thread would work it out
        # Triton 3.6 swaps the filters of warnings as it compiles, and threads could leave the wrong ones in place.
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
            jobs = {each: pool.submit(job, each) for each in variants}
    compiled = {each: done.result() for each, done in jobs.items() if not done.exception()}
    return {each: compiled.get(each) or each.compile(target) for each in variants}


def check_size(launch: Launch, target: Any) -> None:
    """ROCm counts a launch's threads in 32 bits, where CUDA counts only its programs."""
    threads = math.prod(launch.grid) * launch.warps * target.warp_size
    if target.backend == "hip" and threads >= 2**32:
        raise RuntimeError(f"input is too large: it needs {threads} GPU threads, and a launch on ROCm has {2**32 - 1}")


def variant_of(launch: Launch) -> Variant:
    constants: list[tuple[Path, Any]] = []
    alignments: list[tuple[Path, int]] = []

    def type_of(value: Any, path: Path) -> Any:
        if value is None or isinstance(value, tl.constexpr):
            constants.append((path, None if value is None else value.value))
            return "constexpr"
        if isinstance(value, tuple):
            types = [type_of(item, (*path, position)) for position, item in enumerate(value)]
            return getattr(value, "_make", tuple)(types)
        if isinstance(value, Buffer):
            if value.alignment:
                alignments.append((path, value.alignment))
            return "*" + str(TRITON_DTYPES[value.dtype]).replace("uint", "u").replace("int", "i")
        if isinstance(value, View):
            return f"tensordesc<{TRITON_DTYPES[value.buffer.dtype]}{list(value.tile or ())}>"
        return "i64" if isinstance(value, Number) or value >= 2**31 else "i32"

    types = type_of(tuple([tl.constexpr(x) if name.isupper() else x for name, x in launch.named.items()]), ())
    settings = (launch.warps, launch.max_registers, launch.stages, launch.pdl, launch.cluster)
    return Variant(launch.kernel, *settings, types, tuple(constants), tuple(alignments))
