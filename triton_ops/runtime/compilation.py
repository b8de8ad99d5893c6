"""Compiles a launch for exactly what the plan declares.

Triton's JIT also specialises on every integer that is 1 or a multiple of 16, so changing shapes would keep
compiling. Here an integer counts only by its width, and the same code compiles for a GPU that is not present.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from triton_ops.runtime.plan import Launch
from triton_ops.runtime.rows import VECTOR_BYTES

_POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.uint8: "*u8",
    torch.uint16: "*u16",
    torch.uint32: "*u32",
    torch.uint64: "*u64",
}

Path = tuple[int, ...]


@dataclass(frozen=True)
class Variant:
    """Everything that selects one binary of a kernel."""

    kernel: Any
    warps: int
    types: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    aligned: tuple[int, ...]

    def compile(self, target: GPUTarget | None = None) -> CompiledKernel:
        """Compiles for `target`, or for the current GPU. Triton keeps the result on disk."""
        source = ASTSource(
            self.kernel,
            signature=dict(zip(self.kernel.arg_names, self.types, strict=True)),
            constexprs=dict(self.constants),
            attrs={(position,): [["tt.divisibility", VECTOR_BYTES]] for position in self.aligned},
        )
        return triton.compile(source, target=target, options={"num_warps": self.warps})


def variant_of(launch: Launch) -> Variant:
    constants: list[tuple[Path, Any]] = []

    def type_of(value: Any, path: Path) -> Any:
        if isinstance(value, tl.constexpr):
            constants.append((path, value.value))
            return "constexpr"
        if isinstance(value, tuple):
            types = [type_of(item, (*path, position)) for position, item in enumerate(value)]
            return getattr(value, "_make", tuple)(types)
        return "i32" if value < 2**31 else "i64"

    types = [_POINTER_TYPES[buffer.dtype] for buffer in launch.buffers]
    for value in (*launch.scalars, *map(tl.constexpr, launch.constants)):
        types.append(type_of(value, (len(types),)))
    aligned = tuple(position for position, buffer in enumerate(launch.buffers) if buffer.aligned)
    return Variant(launch.kernel, launch.warps, tuple(types), tuple(constants), aligned)
