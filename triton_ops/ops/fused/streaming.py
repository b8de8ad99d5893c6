"""The config of the kernels that pass over each row once, in the segments of `kernels/fused/segment.py`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from triton_ops.runtime.device import WARP
from triton_ops.runtime.integers import ceil_div, ceil_pow2, clamp
from triton_ops.runtime.rows import VECTOR_BYTES, Rows

_SHORTEST_WITH_EDGES = 256
_BYTES_PER_THREAD = 64


@dataclass(frozen=True)
class Stream:
    """A program takes `block` columns of `rows` rows at once, and up to `blocks` of them in turn."""

    rows: int
    block: int
    blocks: int
    warps: int


class Segments(NamedTuple):
    programs: int
    per_row: int
    blocks: int  # in each
    sizes: dict[str, int]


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

    def segments(self, config: Stream) -> Segments:
        """Fewer blocks a program where that is what it takes to fill the GPU, and as even a share as can be."""
        bands, blocks = ceil_div(self.rows.total, config.rows), ceil_div(self.rows.length, config.block)
        enough = self.multiprocessors * 16 // config.warps
        count = ceil_div(blocks, clamp(ceil_div(bands * blocks, enough), 1, config.blocks))
        has_edges = self.rows.kind == "unaligned" and min(self.rows.length, config.block) >= _SHORTEST_WITH_EDGES
        vector = VECTOR_BYTES // self.dtype.itemsize if has_edges else 1
        sizes = {"ROWS": config.rows, "BLOCK": config.block, "VECTOR": vector}
        return Segments(bands * count, count, ceil_div(blocks, count), sizes)
