"""A plan: the launches of one call and their scratch memory, as a value that needs no GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from triton_ops.runtime.integers import round_up
from triton_ops.runtime.rows import VECTOR_BYTES

MAX_PROGRAMS = 2**31 - 1
_SCRATCH_ALIGNMENT = 128


@dataclass(frozen=True)
class Buffer:
    """A pointer argument: one of the call's operands by position, or a piece of its scratch memory."""

    dtype: torch.dtype
    operand: int | None = None
    alignment: int = 0  # bytes that the compiler may count on
    offset: int = 0  # in bytes, from the start of the scratch memory
    numel: int = 0


@dataclass(frozen=True)
class Number:
    """An argument by value that changes from call to call: `encode` makes an int64 of the call's `operand`."""

    operand: int
    encode: Callable[[Any], int]


Operand = Buffer | Number | None  # None leaves out an optional one, and the code for it


class Scratch:
    """Shares one allocation out among the steps of a plan."""

    def __init__(self) -> None:
        self.nbytes = 0

    def take(self, dtype: torch.dtype, numel: int, vectors: bool = True) -> Buffer:
        """With `vectors`, Triton gives each thread neighbours, which slows scattered stores and the bitonic network."""
        offset = round_up(self.nbytes, _SCRATCH_ALIGNMENT)
        self.nbytes = offset + numel * dtype.itemsize
        return Buffer(dtype, alignment=VECTOR_BYTES if vectors else 0, offset=offset, numel=numel)


@dataclass(frozen=True)
class Launch:
    """One kernel launch. The kernel's parameters are `operands`, then `scalars`, then `constants`."""

    kernel: Any
    programs: int
    warps: int
    operands: tuple[Operand, ...]
    grouped: bool  # whether the kernel takes its operands as one tuple, and so any number of them
    scalars: tuple[Any, ...]
    constants: tuple[Any, ...]
    max_registers: int | None = None  # a thread's, on NVIDIA GPUs
    overlaps: bool = False  # whether it may start before the previous one ends. See `kernels/overlap.py`

    def __str__(self) -> str:
        names = self.kernel.arg_names[-len(self.constants) :]
        constants = ", ".join(f"{name}={value}" for name, value in zip(names, self.constants, strict=True))
        return f"{self.kernel.__name__}: {self.programs} programs of {self.warps} warps, {constants}"


def launch(kernel: Any, programs: int, warps: int, *arguments: Any, **constants: Any) -> Launch:
    """A `Launch`, written like the kernel call that it stands for. A list groups the operands."""
    if programs > MAX_PROGRAMS:
        raise RuntimeError(f"input is too large: it needs {programs} GPU programs, and a launch has {MAX_PROGRAMS}")
    grouped = isinstance(arguments[0], list)
    count = 1 + max(at for at, item in enumerate(arguments) if isinstance(item, Buffer | Number | list))
    operands, scalars = tuple(arguments[0]) if grouped else arguments[:count], arguments[count:]
    ordered = tuple(constants[name] for name in kernel.arg_names[len(arguments) :])
    return Launch(kernel, programs, warps, operands, grouped, scalars, ordered)


@dataclass(frozen=True)
class TorchCall:
    """A step that torch performs, on flat views of scratch memory."""

    function: Callable[..., object]
    operands: tuple[Buffer, ...]
    scalars: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{self.function.__name__}: in torch"


Step = Launch | TorchCall


@dataclass(frozen=True)
class Plan:
    config: object
    steps: tuple[Step, ...]
    scratch_bytes: int

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def __str__(self) -> str:
        return "\n  ".join([f"{self.config}, {self.scratch_bytes} bytes of scratch", *map(str, self.steps)])
