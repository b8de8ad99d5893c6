"""A plan: the launches of one call and their scratch memory, as a value that needs no GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from triton_ops.runtime.integers import round_up

MAX_PROGRAMS = 2**31 - 1
_SCRATCH_ALIGNMENT = 128


@dataclass(frozen=True)
class Buffer:
    """A pointer argument: one of the call's tensors by position, or a piece of its scratch memory."""

    dtype: torch.dtype
    tensor: int | None = None
    aligned: bool = False  # to 16 bytes
    offset: int = 0  # in bytes, from the start of the scratch memory
    numel: int = 0


class Scratch:
    """Shares one allocation out among the steps of a plan."""

    def __init__(self) -> None:
        self.nbytes = 0

    def take(self, dtype: torch.dtype, numel: int) -> Buffer:
        offset = round_up(self.nbytes, _SCRATCH_ALIGNMENT)
        self.nbytes = offset + numel * dtype.itemsize
        return Buffer(dtype, aligned=True, offset=offset, numel=numel)


@dataclass(frozen=True)
class Launch:
    """One kernel launch. The kernel's parameters are `buffers`, then `scalars`, then `constants`."""

    kernel: Any
    programs: int
    warps: int
    buffers: tuple[Buffer, ...]
    scalars: tuple[Any, ...]
    constants: tuple[Any, ...]

    def __str__(self) -> str:
        names = self.kernel.arg_names[len(self.buffers) + len(self.scalars) :]
        constants = ", ".join(f"{name}={value}" for name, value in zip(names, self.constants, strict=True))
        return f"{self.kernel.__name__}: {self.programs} programs of {self.warps} warps, {constants}"


def launch(kernel: Any, programs: int, warps: int, *arguments: Any, **constants: Any) -> Launch:
    """A `Launch`, written like the kernel call that it stands for."""
    if programs > MAX_PROGRAMS:
        raise RuntimeError(f"input is too large: it needs {programs} GPU programs, and a launch has {MAX_PROGRAMS}")
    buffers = tuple(argument for argument in arguments if isinstance(argument, Buffer))
    ordered = tuple(constants[name] for name in kernel.arg_names[len(arguments) :])
    return Launch(kernel, programs, warps, buffers, arguments[len(buffers) :], ordered)


@dataclass(frozen=True)
class TorchCall:
    """A step that torch performs, on flat views of scratch memory."""

    function: Callable[..., object]
    buffers: tuple[Buffer, ...]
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
