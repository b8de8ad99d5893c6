"""The config of the kernels that pass over each row once, in the segments of `device/segments.py`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from triton_ops.core.gpu import WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.tensors import VECTOR_BYTES, Rows
from triton_ops.tuning.space import Key, Space, why_malformed, why_overloaded

_SHORTEST_WITH_EDGES = 256
_BYTES_PER_THREAD = 64
_MOST_PER_BLOCK = 16384  # `count_better_kernel` counts a block in 31 bits, with a flag above the lower 16


@dataclass(frozen=True)
class Stream:
    """A program takes `block` columns of `rows` rows at once, and up to `blocks` of them in turn."""

    rows: int
    block: int
    blocks: int
    warps: int


@dataclass(frozen=True)
class Pass:
    dtype: torch.dtype
    rows: Rows
    multiprocessors: int

    def stream(self, elements: int, blocks: int, warps: int) -> Stream:
        """A config that takes so many `elements` at once, along whichever way lies together in memory."""
        if self.rows.lie_across:
            height = min(ceil_pow2(self.rows.total), warps * WARP, max(elements // 16, 1))
            return Stream(height, min(ceil_pow2(self.rows.length), elements // height), blocks, warps)
        block = min(ceil_pow2(self.rows.length), elements)
        return Stream(min(elements // block, ceil_pow2(self.rows.total)), block, blocks, warps)

    def choose_config(self) -> Stream:
        rows, per_thread = self.rows, min(_BYTES_PER_THREAD // self.dtype.itemsize, 32)
        is_small = rows.total * rows.length < 16 * WARP * per_thread * self.multiprocessors
        fits_one_block = rows.length <= 4 * WARP * per_thread  # splitting such a row would only add a launch
        if (is_small and not fits_one_block) or rows.lie_across or rows.length < _SHORTEST_WITH_EDGES:
            per_thread //= 2  # to fill the GPU, and to leave registers for each element's own address
        blocks_a_warp = 1 if is_small else 4
        warps = 4 if rows.lie_across else clamp(ceil_pow2(rows.length) // (blocks_a_warp * WARP * per_thread), 1, 4)
        return self.stream(warps * WARP * per_thread, 4, warps)

    def segments(self, config: Stream) -> tuple[int, int, dict[str, Any]]:
        """The programs, the segments in a row, and the arguments that such kernels share.

        A program takes fewer blocks where that is what it takes to fill the GPU, and as even a share as can be.
        """
        row_tiles, blocks = ceil_div(self.rows.total, config.rows), ceil_div(self.rows.length, config.block)
        enough = self.multiprocessors * 16 // config.warps
        count = ceil_div(blocks, clamp(ceil_div(row_tiles * blocks, enough), 1, config.blocks))
        has_edges = self.rows.kind == "unaligned" and min(self.rows.length, config.block) >= _SHORTEST_WITH_EDGES
        vector = VECTOR_BYTES // self.dtype.itemsize if has_edges else 1
        sizes = {"ROWS": config.rows, "BLOCK": config.block, "VECTOR": vector}
        return row_tiles * count, count, {"segments": count, "blocks": ceil_div(blocks, count), **sizes}


def _key_of(whole: Pass) -> Key:
    family = (whole.dtype.itemsize, whole.dtype.is_floating_point, whole.rows.kind, whole.rows.lie_across)
    return Key(family, (whole.rows.total, whole.rows.length), whole.dtype)


def _outline(shape: tuple[int, ...], k: int, flags: str) -> Key:
    return Key(flags, (math.prod(shape[:-1]), shape[-1]))


def _why_illegal(config: Stream, whole: Pass) -> str | None:
    if config.block > _MOST_PER_BLOCK:
        return f"block is above {_MOST_PER_BLOCK}"
    if config.block < min(ceil_pow2(whole.rows.length), 16):
        return "block must be at least 16, or hold a whole row"
    return why_malformed(config) or why_overloaded(config.rows * config.block, config.warps, whole.dtype)


def _may_borrow(config: Stream, whole: Pass) -> bool:
    """Refuses a config in which most of a block would be empty."""
    return config.block <= ceil_pow2(whole.rows.length) and config.rows <= ceil_pow2(whole.rows.total)


def _candidates(whole: Pass) -> Iterator[Stream]:
    for warps, nbytes in itertools.product((1, 2, 4, 8), (32, 64, 128, 256)):
        elements = warps * WARP * nbytes // whole.dtype.itemsize
        for blocks in (2, 8):
            yield whole.stream(elements, blocks, warps)


STREAMS = Space(1, (Stream,), (0.5, 0.5), _key_of, _why_illegal, _candidates, _may_borrow, outline=_outline)
