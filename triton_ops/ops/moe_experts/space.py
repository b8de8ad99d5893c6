"""The problem and the config of the grouped products."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from triton_ops.core.device import Gpu
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.rows import VECTOR_BYTES
from triton_ops.tuning.space import Key, Space, why_malformed

_ROWS, _COLUMNS, _STAGES = (16, 128), (64, 256), (2, 5)
_LEAST_SHARED_MEMORY = 2**16  # where a GPU does not say
_SHARED_MEMORY_WITH_DESCRIPTORS = 220_000  # the GPUs that have this much copy tiles in hardware


@dataclass(frozen=True)
class Grouped:
    """A program has up to `rows` by `columns` sums, and loads `stages` steps ahead.

    With `copies`, the tokens are first dispatched. Otherwise the product gathers them as it goes.
    """

    rows: int
    columns: int
    stages: int
    copies: bool

    @property
    def warps(self) -> int:
        return 8 if self.rows * self.columns > 128 * 128 else 4

    def within(self, height: int, width: int) -> "Grouped":
        """No larger than a result of this size needs."""
        rows, columns = (
            clamp(ceil_pow2(height), _ROWS[0], self.rows),
            clamp(ceil_pow2(width), _COLUMNS[0], self.columns),
        )
        return replace(self, rows=rows, columns=columns)


@dataclass(frozen=True)
class Grouping:
    """The `experts` share `slots` rows, and each has a matrix of `depth` by `width`.

    A product with those matrices has a result of that width. A gradient's results are such matrices.
    """

    op: str
    dtype: torch.dtype
    slots: int
    experts: int
    depth: int
    width: int
    reads_tokens: bool  # that are not yet in the experts' order
    in_tf32: bool
    gpu: Gpu

    @property
    def step(self) -> int:
        return 128 // self.dtype.itemsize

    @property
    def mean_run(self) -> int:
        return ceil_div(self.slots, self.experts)

    @property
    def has_descriptors(self) -> bool:
        return self.dtype.itemsize == 2 and self.gpu.shared_memory >= _SHARED_MEMORY_WITH_DESCRIPTORS

    def fits(self, config: Grouped, with_result: bool = False) -> bool:
        """In shared memory, which a result passes through on its way to a descriptor."""
        elements = config.stages * (config.rows + config.columns) * self.step
        elements += with_result * config.rows * config.columns
        return elements * self.dtype.itemsize + 1024 <= max(self.gpu.shared_memory, _LEAST_SHARED_MEMORY)

    @property
    def largest(self) -> Grouped:
        """Past it, float32 spills registers or takes long to compile."""
        side = 128 if self.in_tf32 else 64
        return Grouped(128, 256, 4, True) if self.dtype.itemsize == 2 else Grouped(side, side, 3, True)

    def fitted(self, config: Grouped) -> Grouped:
        """The nearest legal config."""
        rows, columns = min(config.rows, self.largest.rows), min(config.columns, self.largest.columns)
        limits = [(columns, config.stages), (columns, 3), (128, 3), (64, 3), (64, 2)]
        smaller = (Grouped(rows, min(columns, a), min(config.stages, b), config.copies) for a, b in limits)
        return next(filter(self.fits, smaller))

    def for_gradient(self, gathers: bool) -> Grouped:
        """A product that gathers is faster with a tile of which two fit on a multiprocessor."""
        return self.fitted(Grouped(128, 128, 3, False) if gathers else Grouped(128, 256, 3, self.reads_tokens))

    def choose_config(self) -> Grouped:
        copies = self.reads_tokens and self.has_descriptors and self._copies_pay()
        if self.op == "grouped_gradient":
            return self.for_gradient(self.reads_tokens and not copies)
        rows = 128 if self.mean_run > 48 else 64 if self.mean_run > 8 else 16
        is_large = rows == 128 and ceil_div(self.slots, rows) * ceil_div(self.width, 256) >= self.gpu.multiprocessors
        if self.op == "moe_experts_backward" and not copies:
            return self.fitted(Grouped(rows, 128, 3, False))
        return self.fitted(Grouped(rows, 256 if is_large else 128, 4, copies))

    def _copies_pay(self) -> bool:
        """A descriptor loads faster than a gather, which repays the copy if each row is read often enough."""
        read, other = (self.width, self.depth) if self.op == "grouped_gradient" else (self.depth, self.width)
        least = {"moe_experts": 4096, "moe_experts_backward": 256, "grouped_gradient": 512}[self.op]
        return other > least or read * self.dtype.itemsize % VECTOR_BYTES > 0


def _key_of(problem: Grouping) -> Key:
    sizes = (problem.slots, problem.experts, problem.depth, problem.width)
    is_aligned = [each * problem.dtype.itemsize % VECTOR_BYTES == 0 for each in sizes[2:]]
    return Key((problem.dtype.itemsize, problem.in_tf32, problem.reads_tokens, *is_aligned), sizes, problem.dtype)


def _why_illegal(config: Grouped, problem: Grouping) -> str | None:
    limits = {"rows": (_ROWS[0], problem.largest.rows), "columns": (_COLUMNS[0], problem.largest.columns)}
    for name, (least, most) in (limits | {"stages": _STAGES}).items():
        if not least <= getattr(config, name) <= most:
            return f"{name} must be from {least} to {most}"
    if config.copies and not problem.reads_tokens:
        return "copies must be false, because the rows are already in the experts' order"
    too_large = None if problem.fits(config) else "its stages do not fit in shared memory"
    return why_malformed(config, exempt=("stages", "copies")) or too_large


def _candidates(problem: Grouping) -> Iterator[Grouped]:
    is_short = problem.mean_run <= 32 and problem.op != "grouped_gradient"
    heights = (16, 32, 64) if is_short else (64, 128)
    return itertools.starmap(Grouped, itertools.product(heights, (64, 128, 256), (3, 4), (False, True)))


def _may_borrow(config: Grouped, problem: Grouping) -> bool:
    usual = problem.choose_config()
    return usual.rows // 2 <= config.rows <= 2 * usual.rows


GROUPS = Space(1, (Grouped,), (0.5, 0.5, 1, 1), _key_of, lambda *_: None, _why_illegal, _candidates, _may_borrow)
