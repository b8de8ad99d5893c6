"""A plan: the launches of one call and their scratch memory, as a value that needs no GPU."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from triton_ops.core.integers import round_up
from triton_ops.core.tensors import VECTOR_BYTES, Rows, TensorSpec

# For the kernels that only stream or move data.
COPY_BLOCK = 512
COPY_WARPS = 4

MAX_PROGRAMS = (2**31 - 1, 2**16 - 1, 2**16 - 1)  # along each axis of a grid
_SCRATCH_ALIGNMENT = 128


@dataclass(frozen=True)
class Buffer:
    """A pointer argument: one of the call's operands or results by position, or a piece of its scratch memory."""

    dtype: torch.dtype
    operand: int | None = None
    alignment: int = 0  # bytes that the compiler may count on
    offset: int = 0  # in bytes, from the start of the operand or of the scratch memory
    numel: int = 0

    def after(self, elements: int) -> "Buffer":
        nbytes = elements * self.dtype.itemsize
        alignment = 0 if nbytes % VECTOR_BYTES else self.alignment
        return replace(self, alignment=alignment, offset=self.offset + nbytes, numel=max(self.numel - elements, 0))

    def aligned_for(self, rows: Rows | None) -> "Buffer":
        """Returns the same pointer, with just the alignment that these `rows` count on."""
        return replace(self, alignment=VECTOR_BYTES if rows and rows.is_aligned else 0)


@dataclass(frozen=True)
class View:
    """A strided tensor in a buffer, for torch. With a `tile`, it is a TMA descriptor for a kernel."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    tile: tuple[int, ...] | None = None

    def narrow(self, start: int, length: int) -> "View":
        """Returns up to `length` entries of the first axis."""
        shape = (min(length, self.shape[0] - start), *self.shape[1:])
        return replace(self, buffer=self.buffer.after(start * self.strides[0]), shape=shape)

    def columns(self, start: int, length: int) -> "View":
        """Returns up to `length` columns of a matrix."""
        shape = (self.shape[0], min(length, self.shape[1] - start))
        return replace(self, buffer=self.buffer.after(start * self.strides[1]), shape=shape)


@dataclass(frozen=True)
class Number:
    """An argument by value that changes from call to call: `encode` makes an int64 of the call's `operand`."""

    operand: int
    encode: Callable[[Any], int]


class Scratch:
    """Shares one allocation out among the steps of a plan."""

    def __init__(self) -> None:
        self.nbytes = self._taken = 0

    def take(self, dtype: torch.dtype, numel: int, vectors: bool = True) -> Buffer:
        """With `vectors`, Triton gives each thread neighbours, which slows scattered stores and the bitonic network."""
        offset = round_up(self._taken, _SCRATCH_ALIGNMENT)
        self._taken = offset + numel * dtype.itemsize
        self.nbytes = max(self.nbytes, self._taken)
        return Buffer(dtype, alignment=VECTOR_BYTES if vectors else 0, offset=offset, numel=numel)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """What is taken inside the block is free again for the steps that follow it."""
        taken = self._taken
        yield
        self._taken = taken


@dataclass(frozen=True)
class Launch:
    """One kernel launch. A pointer argument that is None leaves out an optional tensor, and the code for it."""

    kernel: Any
    grid: tuple[int, ...]
    warps: int
    arguments: tuple[Any, ...]  # in the kernel's order. Those whose names are in capitals are compiled in
    max_registers: int | None = None  # a thread's, on NVIDIA GPUs
    stages: int | None = None  # of a loop's pipeline, as Triton's `num_stages`
    pdl: bool = False  # whether it may start before the previous launch ends. See `device/pdl.py`
    forbids_pdl: bool = False  # even where `with_pdl` would allow it

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self.arguments, strict=True))

    @property
    def cluster(self) -> int:
        """The programs at each point of the grid. See `device/cluster.py`."""
        return self.named.get("CLUSTER", 1)

    def __str__(self) -> str:
        constants = ", ".join(f"{name}={value}" for name, value in self.named.items() if name.isupper())
        programs = "x".join(map(str, self.grid)).removesuffix("x1").removesuffix("x1")
        programs += " clusters of" * (self.cluster > 1)
        return f"{self.kernel.__name__}: {programs} programs of {self.warps} warps, {constants}"


def launch(
    kernel: Any,
    grid: int | tuple[int, ...],
    warps: int,
    common: Mapping[str, Any] | None = None,
    *,
    max_registers: int | None = None,
    stages: int | None = None,
    pdl: bool = False,
    **arguments: Any,
) -> Launch:
    """Arguments go by name. Those that are not given come from `common`, which may have more than the kernel takes."""
    grid = (*(grid if isinstance(grid, tuple) else (grid,)), 1, 1)[:3]
    for programs, most in zip(grid, MAX_PROGRAMS, strict=True):
        if programs > most:
            raise RuntimeError(f"input is too large: it needs {programs} GPU programs, and a launch has {most}")
    if unknown := arguments.keys() - kernel.arg_names:
        raise TypeError(f"{kernel.__name__} has no parameter {unknown.pop()}")
    known = {**(common or {}), **arguments}
    in_order = tuple([known[name] for name in kernel.arg_names])
    return Launch(kernel, grid, warps, in_order, max_registers, stages, pdl)


@dataclass(frozen=True)
class TorchCall:
    """A step that torch performs, such as a sort or a matmul. It gets a piece of scratch memory as a flat view."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]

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


TensorRef = tuple[Buffer, TensorSpec]


def with_pdl(steps: Sequence[Step], first_too: bool = False) -> list[Step]:
    """Turns PDL on for each launch that follows another. Each of their kernels must call `pdl_wait`.

    With `first_too`, the first launch overlaps whatever ran before the call, which counts where a call takes a few µs.
    """
    follows = [first_too, *(isinstance(each, Launch) for each in steps)]
    return [
        replace(step, pdl=True) if may_overlap and isinstance(step, Launch) and not step.forbids_pdl else step
        for may_overlap, step in zip(follows, steps, strict=False)
    ]
