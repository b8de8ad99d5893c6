"""Compiles a launch for exactly what the plan declares.

Triton's JIT also specialises on every integer that is 1 or a multiple of 16, so changing shapes would keep
compiling. Here an integer counts only by its width, and the same code compiles for a GPU that is not present.
"""

import hashlib
import pathlib
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend

from triton_ops.runtime.device import targets_hopper_or_later
from triton_ops.runtime.plan import Buffer, Launch, Number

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

# Eager torch rounds after every op and keeps denormals.
_EXACT_ARITHMETIC = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

# Taken on import, as Triton takes the source, so that a later edit cannot file old code under a new key.
_KERNEL_FILES = sorted((pathlib.Path(__file__).parent.parent / "kernels").rglob("*.py"))
_KERNELS_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _KERNEL_FILES)).hexdigest()

Path = tuple[int, ...]


@dataclass(frozen=True)
class Variant:
    """Everything that selects one binary of a kernel."""

    kernel: Any
    warps: int
    max_registers: int | None
    overlaps: bool
    types: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    alignments: tuple[tuple[Path, int], ...]

    def compile(self, target: GPUTarget) -> CompiledKernel:
        """Triton keeps the result on disk."""
        options = {"num_warps": self.warps, "maxnreg": self.max_registers, **_EXACT_ARITHMETIC}
        options["launch_pdl"] = self.overlaps and targets_hopper_or_later(make_backend(target).parse_options({}))
        return triton.compile(_Source(self), target=target, options=options)


class _Source(ASTSource):  # type: ignore[misc]
    """Has a cache key that is the same in every process.

    Triton 3.6's own depends on which other kernels the process has used, so one process misses what another compiled.
    """

    def __init__(self, variant: Variant) -> None:
        super().__init__(
            variant.kernel,
            signature=dict(zip(variant.kernel.arg_names, variant.types, strict=True)),
            constexprs=dict(variant.constants),
            attrs={path: [["tt.divisibility", alignment]] for path, alignment in variant.alignments},
        )
        self._key = (variant.kernel.__name__, variant.types, variant.constants, variant.alignments)

    def hash(self) -> str:
        return hashlib.sha256(repr((_KERNELS_DIGEST, self._key)).encode()).hexdigest()


def check_size(launch: Launch, target: GPUTarget) -> None:
    """ROCm counts a launch's threads in 32 bits, where CUDA counts only its programs."""
    threads = launch.programs * launch.warps * target.warp_size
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
        return "i64" if isinstance(value, Number) or value >= 2**31 else "i32"

    operands = (launch.operands,) if launch.grouped else launch.operands
    types = type_of((*operands, *launch.scalars, *map(tl.constexpr, launch.constants)), ())
    settings = (launch.warps, launch.max_registers, launch.overlaps)
    return Variant(launch.kernel, *settings, types, tuple(constants), tuple(alignments))
