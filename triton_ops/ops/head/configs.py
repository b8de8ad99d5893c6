"""The configs and heuristics of the linear log-softmax ops. Their problem is that of `linear_topk`.

Where tiles can be used they always are, and no sweep tries slices: only tiles give a row the same bits in any batch.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2
from triton_ops.core.tensors import VECTOR_BYTES
from triton_ops.device.matmul import BLOCK_K
from triton_ops.ops.common.softmax import partial_fields
from triton_ops.ops.sparse.configs import (
    BLOCK,
    MOST_IN_ROW_CHUNK,
    MOST_SCRATCH,
    Chunks,
    Scoring,
    Slices,
    cheapest_chunk,
    chunks_for,
    slices_for,
    why_illegal_scoring,
)

TILE_COLUMNS = 256  # the classes behind one partial, which is the same in every config so that the bits are
_WIDE_SLICE = 4096
_WORTH_A_SLICE = 2**31  # multiplications in one matmul


def partial_bytes(n: int, moments: int) -> int:
    """The bytes of one row's partials."""
    return ceil_div(n, TILE_COLUMNS) * 4 * partial_fields(moments)


@dataclass(frozen=True)
class Tiles:
    """A GEMM takes `band` rows at a time, and gives the partials of tiles of `rows` by 256 logits."""

    band: int
    rows: int
    stages: int
    columns: ClassVar[int] = TILE_COLUMNS

    @property
    def warps(self) -> int:
        """Each warp has whole rows of the tile."""
        return self.rows // 16

    def matmul_count(self, problem: Scoring) -> int:
        return ceil_div(problem.rows, self.band)

    def shared_memory(self, problem: Scoring) -> int:
        return self.stages * (self.rows + TILE_COLUMNS) * BLOCK_K.value * problem.dtype.itemsize + 4096


@dataclass(frozen=True)
class Gradients:
    """The logits' gradient for all rows and `blocks` times 128 classes at a time. Without `tiles`, torch multiplies."""

    blocks: int
    tiles: bool

    def width(self, problem: Scoring) -> int:
        return min(self.blocks * BLOCK, problem.n)

    def edges(self, problem: Scoring) -> list[int]:
        """Where the slices meet. torch takes three times as long on one of odd width, so a large one leaves a tail."""
        starts, tail = range(0, problem.n, self.width(problem)), problem.n - problem.n % TILE_COLUMNS
        is_odd = problem.n * problem.dtype.itemsize % VECTOR_BYTES > 0
        is_large = (tail - starts[-1]) * problem.rows * problem.width >= _WORTH_A_SLICE
        return [*starts, *[tail] * (is_odd and is_large), problem.n]

    def shared_memory(self, problem: Scoring) -> int:
        """The bytes that the kernel for `tiles` needs. A tile of the result passes through them too."""
        tiles = tiles_for(problem)
        return tiles.shared_memory(problem) + tiles.rows * TILE_COLUMNS * problem.dtype.itemsize


def tiles_for(problem: Scoring) -> Tiles:
    band = clamp(floor_pow2(MOST_SCRATCH // max(problem.partial_bytes, 1)), 128, MOST_IN_ROW_CHUNK)
    return Tiles(band, rows=64 if problem.rows <= 64 else 128, stages=3)


def _has_fast_tiles(problem: Scoring) -> bool:
    return problem.has_tma and not problem.why_no_tiles()


# `linear_gather_log_softmax`


def choose_gather_config(problem: Scoring) -> Tiles | Slices:
    return tiles_for(problem) if _has_fast_tiles(problem) else slices_for(replace(problem, k=1))


# `linear_topk_log_softmax`


def choose_topk_config(problem: Scoring) -> Chunks | Slices:
    """The choice of algorithm does not depend on the number of rows."""
    if not _has_fast_tiles(problem) or 64 * problem.k > problem.n:
        return slices_for(problem)
    chunk = min(cheapest_chunk(problem), floor_pow2(problem.n // (4 * problem.k)))
    config = chunks_for(problem, chunk)
    return slices_for(problem) if why_illegal_topk(config, problem) else config


def why_illegal_topk(config: Chunks | Slices, problem: Scoring) -> str | None:
    if isinstance(config, Chunks) and config.columns != TILE_COLUMNS:
        return f"it needs {TILE_COLUMNS} columns"
    return why_illegal_scoring(config, problem)


# The backward pass


def choose_gradients_config(problem: Scoring) -> Gradients:
    """Each slice reads and writes the input's float32 gradient, so many rows get more than the usual memory."""
    tiles = problem.has_tma and not why_illegal_gradients(Gradients(1, tiles=True), problem)
    width = MOST_SCRATCH // (problem.rows * problem.dtype.itemsize * (1 if tiles else 2))
    width = max(width, min(4 * problem.width, _WIDE_SLICE) // (1 if tiles else 2), TILE_COLUMNS)
    return Gradients(min(floor_pow2(width // BLOCK), ceil_pow2(ceil_div(problem.n, BLOCK)), 2**16), tiles)


def why_illegal_gradients(config: Gradients, problem: Scoring) -> str | None:
    if not config.tiles:
        return None
    tiles = ceil_div(problem.rows, 64) * ceil_div(config.width(problem), TILE_COLUMNS)
    if problem.rows >= 2**30:
        return "it takes fewer than 2**30 rows"
    return problem.why_no_tiles() or problem.why_too_large(config.shared_memory(problem), tiles)
