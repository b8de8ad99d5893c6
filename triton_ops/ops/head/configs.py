"""The configs and heuristics of the ops that start from hidden states. Their problem is that of `linear_topk`.

Where tiles can be used they always are, and no sweep tries slices: only tiles give a row the same bits in any batch.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2, round_up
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
_EFFICIENT_ROWS = 2048  # in a chunk of the cross-entropy
_MOST_CHUNK_BYTES = 1100 * 10**6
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


# `linear_cross_entropy`


@dataclass(frozen=True)
class RowChunks:
    """The loss and its gradients are computed for `blocks` times 128 rows at a time. The first GEMM has `stages`."""

    blocks: int
    stages: int

    def chunk_rows(self, problem: Scoring) -> int:
        """The chunks are made equal, which saves memory."""
        return min(round_up(ceil_div(problem.rows, self.matmul_count(problem)), BLOCK), problem.rows)

    def matmul_count(self, problem: Scoring) -> int:
        return ceil_div(problem.rows, self.blocks * BLOCK)

    def tiles(self, problem: Scoring) -> Tiles:
        return replace(tiles_for(problem), stages=self.stages)

    def shared_memory(self, problem: Scoring) -> int:
        """That of any of the GEMMs. A piece of a tile passes through it on its way out, or from tensor memory all."""
        row_bytes = TILE_COLUMNS * problem.score_dtype.itemsize if problem.has_tensor_memory else 256
        return problem.most_stages * (BLOCK + TILE_COLUMNS) * BLOCK_K.value * 2 + row_bytes * BLOCK + 3072


@dataclass(frozen=True)
class CrossEntropyProblem(Scoring):
    adds_up_weight: bool = False  # whether each chunk adds to the float32 gradient of the weight


def keeps_logit_grads(rows: int, width: int, n: int, dtype: torch.dtype) -> bool:
    """Whether the logits' gradient takes no more memory than the weight's would in float32."""
    return logit_grads_floats(rows, n, dtype) <= n * width


def logit_grads_floats(rows: Any, n: Any, dtype: torch.dtype) -> Any:
    """The memory of the logits' gradient, in float32s. Its rows are padded to 16 bytes."""
    return rows * ((n * dtype.itemsize + VECTOR_BYTES - 1) // VECTOR_BYTES) * (VECTOR_BYTES // 4)


def multiplies_by_tiles(problem: Scoring) -> bool:
    """No config changes this, because the backward pass must know which rows the forward one has written."""
    return _has_fast_tiles(problem) and RowChunks(1, 2).shared_memory(problem) <= problem.shared_memory


def choose_cross_entropy_config(problem: CrossEntropyProblem) -> RowChunks:
    """Each chunk reads and writes the weight's float32 gradient, so it gets up to the memory of the rounded one.

    torch's matmuls may round otherwise in another chunk, and the loss must not depend on which gradients are wanted.
    """
    row_bytes = problem.n * problem.score_dtype.itemsize
    rows = max(MOST_SCRATCH // row_bytes, min(_EFFICIENT_ROWS, _MOST_CHUNK_BYTES // row_bytes))
    if problem.adds_up_weight and multiplies_by_tiles(problem) and problem.rounds:
        rows = max(rows, problem.width)
    return RowChunks(clamp(rows, BLOCK, MOST_IN_ROW_CHUNK) // BLOCK, problem.most_stages)


def why_illegal_cross_entropy(config: RowChunks, problem: Scoring) -> str | None:
    if not 2 <= config.stages <= problem.most_stages:
        return f"it needs from 2 to {problem.most_stages} stages"
    return problem.why_too_large(0, config.blocks * ceil_div(problem.n, TILE_COLUMNS) * multiplies_by_tiles(problem))
