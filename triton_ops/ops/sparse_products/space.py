"""The problem and the config of the kernels that read chosen rows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from triton_ops.core.device import WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2
from triton_ops.core.rows import Rows
from triton_ops.tuning.space import Key, Space, why_malformed, why_overloaded

_MOST_PARTS = 1024


@dataclass(frozen=True)
class Gather:
    """A program takes `width` columns for `slots` slots of `rows` rows at once. Up to `parts` programs share a sum."""

    rows: int
    slots: int
    width: int
    parts: int
    warps: int


@dataclass(frozen=True)
class Gathering:
    """Each of the result's `height` rows reads about `slots` of the rows `read`."""

    op: str
    dtype: torch.dtype  # of the rows as they are read
    read: Rows
    height: int
    slots: int
    multiprocessors: int
    packs: bool  # whether the rows are first copied to contiguous ones

    def tile(self, slots: int, width: int, warps: int, per_thread: int = 32) -> Gather:
        """No larger than the problem, and with as many rows as then fit."""
        slots, width = min(slots, ceil_pow2(self.slots)), min(width, ceil_pow2(self.read.length))
        rows = clamp(warps * WARP * per_thread // (slots * width), 1, ceil_pow2(self.height))
        return Gather(rows, slots, width, parts=1, warps=warps)

    def stripes_and_steps(self, config: Gather) -> tuple[int, int]:
        """The programs that a row of the result takes, and the steps of each one's loop."""
        of_slots, of_columns = ceil_div(self.slots, config.slots), ceil_div(self.read.length, config.width)
        return (of_slots, of_columns) if self.op == "gather_linear" else (of_columns, of_slots)

    def choose_config(self) -> Gather:
        if self.op == "table_gradient":
            # Most runs are short. With all threads along the columns, none needs another's sum.
            width = 1024 if self.read.length % 1024 == 0 else 256
            return self.tile(4, width, warps=width // 256)
        # Were `gather_linear`'s slots spread over warps, these would share the input through a barrier at every step.
        config = self.tile(4, 256, warps=1) if self.op == "gather_linear" else self.tile(8, 256, warps=2)
        stripes, steps = self.stripes_and_steps(config)
        spare = 8 * self.multiprocessors // (ceil_div(self.height, config.rows) * stripes)
        return replace(config, parts=floor_pow2(min(spare, steps // 8, _MOST_PARTS)))


def _key_of(problem: Gathering) -> Key:
    sizes = (problem.height, problem.slots, problem.read.total, problem.read.length)
    return Key((problem.dtype.itemsize, problem.read.kind), sizes, (problem.dtype, problem.packs))


def _why_illegal(config: Gather, problem: Gathering) -> str | None:
    if config.parts > _MOST_PARTS:
        return f"parts is above {_MOST_PARTS}"
    # A thread holds a float32 sum beside each element that it loads.
    elements = 2 * config.rows * config.slots * config.width
    return why_malformed(config) or why_overloaded(elements, config.warps, torch.float32)


def _may_borrow(config: Gather, problem: Gathering) -> bool:
    """Not where most of a tile would be empty."""
    return config.width <= ceil_pow2(problem.read.length) and config.slots <= ceil_pow2(problem.slots)


def _candidates(problem: Gathering) -> Iterator[Gather]:
    parts = problem.choose_config().parts
    for slots, width, warps in itertools.product((2, 4, 8, 16), (64, 128, 256, 512, 1024), (1, 2, 4)):
        if 16 <= slots * width // (WARP * warps) <= 64:
            yield replace(problem.tile(slots, width, warps, per_thread=16), parts=parts)
    if problem.op == "gather_linear":  # a part of the columns may fit in the L2 cache
        for (slots, width), more in itertools.product(((4, 256), (8, 128), (16, 64)), (4, 16)):
            yield replace(problem.tile(slots, width, warps=1), parts=more)


GATHERS = Space(1, (Gather,), (0.5, 0.5, 0.5, 1), _key_of, lambda *_: None, _why_illegal, _candidates, _may_borrow)
