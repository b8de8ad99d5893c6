"""The configs of the linear log-softmax ops. Their problem is that of `linear_topk`.

Where tiles can be used they always are, and no sweep tries slices: only tiles give a row the same bits in any batch.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2
from triton_ops.core.rows import VECTOR_BYTES
from triton_ops.kernels.tile_product import STEP
from triton_ops.ops.linear_topk import space as topk
from triton_ops.ops.linear_topk.space import BLOCK, MOST_IN_BAND, MOST_SCRATCH, Chunks, Scoring, Slices
from triton_ops.ops.log_softmax.softmax import partial_fields
from triton_ops.tuning.space import Space, why_malformed

STRIPE = 256  # the classes behind one partial, which is the same in every config so that the bits are
_WIDE_SLICE = 4096
_WORTH_A_SLICE = 2**31  # multiplications in one product


def partial_bytes(n: int, moments: int) -> int:
    """For one row."""
    return ceil_div(n, STRIPE) * 4 * partial_fields(moments)


@dataclass(frozen=True)
class Tiles:
    """For a `band` of rows at a time, the partials of tiles of `rows` by 256 logits."""

    band: int
    rows: int
    stages: int
    columns: ClassVar[int] = STRIPE

    @property
    def warps(self) -> int:
        """Each has whole rows of the tile."""
        return self.rows // 16

    def products(self, problem: Scoring) -> int:
        return ceil_div(problem.rows, self.band)

    def shared_memory(self, problem: Scoring) -> int:
        return self.stages * (self.rows + STRIPE) * STEP.value * problem.dtype.itemsize + 4096


@dataclass(frozen=True)
class Gradients:
    """The logits' gradient for all rows and `blocks` times 128 classes at a time. Without `tiles`, torch multiplies."""

    blocks: int
    tiles: bool

    def width(self, problem: Scoring) -> int:
        return min(self.blocks * BLOCK, problem.n)

    def edges(self, problem: Scoring) -> list[int]:
        """Between the slices. torch takes three times as long on one of odd width, so a large one leaves a tail."""
        starts, tail = range(0, problem.n, self.width(problem)), problem.n - problem.n % STRIPE
        is_odd = problem.n * problem.dtype.itemsize % VECTOR_BYTES > 0
        is_large = (tail - starts[-1]) * problem.rows * problem.width >= _WORTH_A_SLICE
        return [*starts, *[tail] * (is_odd and is_large), problem.n]

    def shared_memory(self, problem: Scoring) -> int:
        """With `tiles`. One of the result passes through it too."""
        tiles = tiles_for(problem)
        return tiles.shared_memory(problem) + tiles.rows * STRIPE * problem.dtype.itemsize


def tiles_for(problem: Scoring) -> Tiles:
    band = clamp(floor_pow2(MOST_SCRATCH // max(problem.partial_bytes, 1)), 128, MOST_IN_BAND)
    return Tiles(band, rows=64 if problem.rows <= 64 else 128, stages=3)


def _has_fast_tiles(problem: Scoring) -> bool:
    return problem.has_fast_tiles and not problem.why_no_tiles()


# `linear_gather_log_softmax`


def choose_gather_config(problem: Scoring) -> Tiles | Slices:
    return tiles_for(problem) if _has_fast_tiles(problem) else topk.slices_for(replace(problem, k=1))


def _why_illegal_gather(config: Tiles | Slices, problem: Scoring) -> str | None:
    if fault := why_malformed(config, exempt=("stages",)):
        return fault
    if isinstance(config, Slices):
        return None
    if config.rows not in (64, 128):
        return "it needs 64 or 128 rows"
    tiles = ceil_div(min(config.band, problem.rows), config.rows) * ceil_div(problem.n, STRIPE)
    return problem.why_no_tiles() or problem.why_no_room(config.shared_memory(problem), tiles)


def _gather_candidates(problem: Scoring) -> Iterator[Tiles | Slices]:
    if not isinstance(own := choose_gather_config(problem), Tiles):
        yield topk.slices_for(replace(problem, k=1), MOST_SCRATCH // 4)
        return
    for band, rows, stages in itertools.product((own.band, own.band // 4), {64, own.rows}, (2, 3, 4)):
        yield Tiles(band, rows, stages)


def _may_borrow_gather(config: Tiles | Slices, problem: Scoring) -> bool:
    own = choose_gather_config(problem)
    is_alike = isinstance(config, Tiles) and isinstance(own, Tiles) and config.rows == own.rows
    return is_alike and min(config.band, problem.rows) <= own.band


# `linear_topk_log_softmax`


def choose_topk_config(problem: Scoring) -> Chunks | Slices:
    """The choice of algorithm does not depend on the number of rows."""
    if not _has_fast_tiles(problem) or 64 * problem.k > problem.n:
        return topk.slices_for(problem)
    chunk = min(topk.cheapest_chunk(problem), floor_pow2(problem.n // (4 * problem.k)))
    config = topk.chunks_for(problem, chunk)
    return topk.slices_for(problem) if _why_illegal_topk(config, problem) else config


def _why_illegal_topk(config: Chunks | Slices, problem: Scoring) -> str | None:
    if isinstance(config, Chunks) and config.columns != STRIPE:
        return f"it needs {STRIPE} columns"
    return topk.SCORINGS.why_illegal(config, problem)


def _topk_candidates(problem: Scoring) -> Iterator[Chunks | Slices]:
    algorithm = type(choose_topk_config(problem))
    return (each for each in topk.SCORINGS.candidates(problem) if isinstance(each, algorithm))


def _may_borrow_topk(config: Chunks | Slices, problem: Scoring) -> bool:
    return topk.is_like(config, choose_topk_config(problem), problem)


# The backward pass


def choose_gradients_config(problem: Scoring) -> Gradients:
    """Each slice reads and writes the input's float32 gradient, so many rows get more than the usual memory."""
    tiles = problem.has_fast_tiles and not _why_illegal_gradients(Gradients(1, tiles=True), problem)
    width = MOST_SCRATCH // (problem.rows * problem.dtype.itemsize * (1 if tiles else 2))
    width = max(width, min(4 * problem.width, _WIDE_SLICE) // (1 if tiles else 2), STRIPE)
    return Gradients(min(floor_pow2(width // BLOCK), ceil_pow2(ceil_div(problem.n, BLOCK)), 2**16), tiles)


def _why_illegal_gradients(config: Gradients, problem: Scoring) -> str | None:
    if not config.tiles:
        return None
    tiles = ceil_div(problem.rows, 64) * ceil_div(config.width(problem), STRIPE)
    if problem.rows >= 2**30:
        return "it takes fewer than 2**30 rows"
    return problem.why_no_tiles() or problem.why_no_room(config.shared_memory(problem), tiles)


def _gradients_candidates(problem: Scoring) -> Iterator[Gradients]:
    """A slice may be any number of blocks, such as one that gives each multiprocessor as many tiles."""
    own = choose_gradients_config(problem)
    for blocks in (own.blocks // 2, own.blocks * 33 // 32, own.blocks * 5 // 4):
        yield from (Gradients(clamp(blocks, 1, 2**16), tiles) for tiles in (own.tiles, False))


def _may_borrow_gradients(config: Gradients, problem: Scoring) -> bool:
    own = choose_gradients_config(problem)
    return config.tiles == own.tiles and own.blocks // 2 <= config.blocks <= own.blocks * 5 // 4


def _space(algorithms: tuple[type, ...], *functions: Any) -> Space:
    return Space(1, algorithms, topk.SCORINGS.weights, topk.SCORINGS.key_of, lambda *_: None, *functions)


GATHER_SPACE = _space((Tiles, Slices), _why_illegal_gather, _gather_candidates, _may_borrow_gather)
TOPK_SPACE = _space((Chunks, Slices), _why_illegal_topk, _topk_candidates, _may_borrow_topk)
GRADIENTS_SPACE = _space((Gradients,), _why_illegal_gradients, _gradients_candidates, _may_borrow_gradients)
