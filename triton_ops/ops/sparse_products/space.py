"""The problem and the config of the kernels that read chosen rows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from triton_ops.core.device import WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2
from triton_ops.core.rows import VECTOR_BYTES, Rows
from triton_ops.tuning.space import Key, Space, why_malformed, why_overloaded

_MOST_PARTS = 1024
_CACHED_BYTES = 2**24  # a stripe of the table that stays in the L2 cache
_FEW_PARTIAL_SUMS = 2**24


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

    @property
    def has_full_vectors(self) -> bool:
        return bool(self.read.align.value * self.dtype.itemsize == VECTOR_BYTES)

    def tile(self, slots: int, row_bytes: int, warps: int) -> Gather:
        """No larger than the problem. Threads lie along the rows and the columns, so none needs another's slots."""
        vector, slots = VECTOR_BYTES // self.dtype.itemsize, min(slots, ceil_pow2(self.slots))
        width = min(row_bytes // self.dtype.itemsize, ceil_pow2(self.read.length))
        if self.has_full_vectors:
            rows = warps * WARP * vector // width
        else:  # Triton spreads the columns over all warps first, and a thread would pay for an index with each load
            width = min(max(width, 4 * WARP), ceil_pow2(self.read.length))
            rows = WARP * self.read.align.value // width
        if self.op != "gather_linear":
            # Given an index for each thread, Triton would lay the threads along the slots, at five times the cost.
            slots = clamp(width // (2 * self.read.align.value), 1, slots)
        rows = clamp(rows, 1, ceil_pow2(self.height))
        return Gather(rows, slots, width, parts=1, warps=clamp(rows * width // (WARP * vector), 1, warps))

    def stripes_and_steps(self, config: Gather) -> tuple[int, int]:
        """The programs that a row of the result takes, and the steps of each one's loop."""
        of_slots, of_columns = ceil_div(self.slots, config.slots), ceil_div(self.read.length, config.width)
        return (of_slots, of_columns) if self.op == "gather_linear" else (of_columns, of_slots)

    def registers(self, config: Gather) -> int | None:
        """Left to itself, the assembler saves registers by waiting for one load before it starts the next."""
        loaded = config.rows * config.slots * config.width * self.dtype.itemsize // (WARP * config.warps)
        return 64 if self.has_full_vectors and 4 * VECTOR_BYTES <= loaded <= 8 * VECTOR_BYTES else None

    def most_parts(self) -> int:
        """Many partial sums of `gather_linear` may take as much memory as its input, and no more."""
        sums = max(_FEW_PARTIAL_SUMS, self.height * self.read.length // 2)
        return clamp(sums // (self.height * self.slots), 1, _MOST_PARTS)

    def choose_config(self) -> Gather:
        if self.op == "table_gradient":
            return self._gradients_tile()
        # `moe_combine` reads each row once, so it gains nothing from narrow stripes that stay in the cache.
        row_bytes, warps = {"gather_linear": (128, 1), "sparse_matmul": (256, 4), "moe_combine": (1024, 4)}[self.op]
        config = self.tile(8, row_bytes, warps)
        stripes, steps = self.stripes_and_steps(config)
        spare = 32 * self.multiprocessors // (ceil_div(self.height, config.rows) * stripes * config.warps)
        parts = min(spare, steps // 8, _MOST_PARTS)
        if self.op == "gather_linear" and self.has_full_vectors and 2 * self.height * self.slots >= self.read.total:
            # Rows of the table are read several times, so a part of its columns should stay in the cache.
            table_bytes = self.read.total * self.read.length * self.dtype.itemsize
            parts = max(parts, min(ceil_pow2(ceil_div(table_bytes, _CACHED_BYTES)), self.most_parts(), steps // 2, 32))
        return replace(config, parts=floor_pow2(parts))

    def _gradients_tile(self) -> Gather:
        """Most runs are short. A GPU starts under two programs a nanosecond, so each must write a few kilobytes."""
        stripe_bytes = 1024 * self.dtype.itemsize
        if self.read.length > 512 and self.read.total * stripe_bytes <= _CACHED_BYTES // 2:
            return self.tile(2, stripe_bytes, warps=2)
        tile = self.tile(2, stripe_bytes // 2, warps=1 if self.read.length > 256 else 4)
        return replace(tile, rows=2) if self.slots == tile.rows == 1 else tile


def _key_of(problem: Gathering) -> Key:
    sizes = (problem.height, problem.slots, problem.read.total, problem.read.length)
    return Key(
        (problem.dtype.itemsize, problem.read.kind, problem.read.align.value), sizes, (problem.dtype, problem.packs)
    )


def _why_illegal(config: Gather, problem: Gathering) -> str | None:
    if config.parts > _MOST_PARTS:
        return f"parts is above {_MOST_PARTS}"
    elements = config.rows * config.slots * config.width
    return why_malformed(config) or why_overloaded(elements, config.warps, torch.float32)


def _may_borrow(config: Gather, problem: Gathering) -> bool:
    """Not where most of a tile would be empty, or where the rows differ so much that the parts no longer suit."""
    fits = config.width <= ceil_pow2(problem.read.length) and config.slots <= ceil_pow2(problem.slots)
    parts = problem.choose_config().parts
    return (
        fits
        and config.rows <= ceil_pow2(problem.height)
        and parts // 2 <= config.parts <= min(2 * parts, max(problem.most_parts(), parts))
    )


def _candidates(problem: Gathering) -> Iterator[Gather]:
    parts = problem.choose_config().parts
    if problem.op == "table_gradient":
        tiles = itertools.product((1, 2, 4), [each * problem.dtype.itemsize for each in (256, 512, 1024)], (1, 2, 4))
    elif problem.op == "moe_combine":
        tiles = itertools.product((2, 4, 8), (256, 512, 1024, 2048), (2, 4))
    else:
        tiles = itertools.product((4, 8, 16), (128, 256, 512), (1, 4))
    others = [each for each in (parts // 2, 2 * parts) if parts > 1 and each <= max(problem.most_parts(), parts)]
    for slots, row_bytes, warps in tiles:
        for each in (parts, *others) if slots <= 8 else (parts,):
            yield replace(problem.tile(slots, row_bytes, warps), parts=each)


GATHERS = Space(1, (Gather,), (0.5, 0.5, 0.5, 1), _key_of, lambda *_: None, _why_illegal, _candidates, _may_borrow)
