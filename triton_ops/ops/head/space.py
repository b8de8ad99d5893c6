"""The ops that start from hidden states, for the tuner: which configs are legal, and which are worth trying."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from triton_ops.core.integers import ceil_div, clamp
from triton_ops.ops.head import configs
from triton_ops.ops.head.configs import CrossEntropyProblem, Gradients, RowChunks, Tiles
from triton_ops.ops.sparse.configs import MOST_SCRATCH, Chunks, Scoring, Slices, slices_for
from triton_ops.ops.sparse.space import SCORINGS, is_like
from triton_ops.tuning.space import Key, Space, why_malformed


def _why_illegal_gather(config: Tiles | Slices, problem: Scoring) -> str | None:
    if fault := why_malformed(config, exempt=("stages",)):
        return fault
    if isinstance(config, Slices):
        return None
    if config.rows not in (64, 128):
        return "it needs 64 or 128 rows"
    tiles = ceil_div(min(config.band, problem.rows), config.rows) * ceil_div(problem.n, configs.TILE_COLUMNS)
    return problem.why_no_tiles() or problem.why_too_large(config.shared_memory(problem), tiles)


def _gather_candidates(problem: Scoring) -> Iterator[Tiles | Slices]:
    if not isinstance(own := configs.choose_gather_config(problem), Tiles):
        yield slices_for(replace(problem, k=1), MOST_SCRATCH // 4)
        return
    for band, rows, stages in itertools.product((own.band, own.band // 4), {64, own.rows}, (2, 3, 4)):
        yield Tiles(band, rows, stages)


def _may_borrow_gather(config: Tiles | Slices, problem: Scoring) -> bool:
    own = configs.choose_gather_config(problem)
    is_alike = isinstance(config, Tiles) and isinstance(own, Tiles) and config.rows == own.rows
    return is_alike and min(config.band, problem.rows) <= own.band


def _topk_candidates(problem: Scoring) -> Iterator[Chunks | Slices]:
    algorithm = type(configs.choose_topk_config(problem))
    return (each for each in SCORINGS.candidates(problem) if isinstance(each, algorithm))


def _may_borrow_topk(config: Chunks | Slices, problem: Scoring) -> bool:
    return is_like(config, configs.choose_topk_config(problem), problem)


def _gradients_candidates(problem: Scoring) -> Iterator[Gradients]:
    """A slice may be any number of blocks, such as one that gives each multiprocessor as many tiles."""
    own = configs.choose_gradients_config(problem)
    for blocks in (own.blocks // 2, own.blocks * 33 // 32, own.blocks * 5 // 4):
        yield from (Gradients(clamp(blocks, 1, 2**16), tiles) for tiles in (own.tiles, False))


def _may_borrow_gradients(config: Gradients, problem: Scoring) -> bool:
    own = configs.choose_gradients_config(problem)
    return config.tiles == own.tiles and own.blocks // 2 <= config.blocks <= own.blocks * 5 // 4


def _cross_entropy_key(problem: CrossEntropyProblem) -> Key:
    key = SCORINGS.key_of(problem)
    return key._replace(family=(key.family, problem.adds_up_weight))


def _cross_entropy_candidates(problem: CrossEntropyProblem) -> Iterator[RowChunks]:
    """None takes more memory than the heuristic's. With torch's matmuls, another chunk could change the loss's bits."""
    own = configs.choose_cross_entropy_config(problem)
    if configs.multiplies_by_tiles(problem):
        yield from itertools.starmap(RowChunks, itertools.product({own.blocks, ceil_div(own.blocks, 2)}, (3, 4)))


def _may_borrow_cross_entropy(config: RowChunks, problem: CrossEntropyProblem) -> bool:
    return config in _cross_entropy_candidates(problem)


def _space(algorithms: tuple[type, ...], *functions: Any) -> Space:
    return Space(1, algorithms, SCORINGS.weights, SCORINGS.key_of, *functions)


GATHER_SPACE = _space((Tiles, Slices), _why_illegal_gather, _gather_candidates, _may_borrow_gather)
TOPK_SPACE = _space((Chunks, Slices), configs.why_illegal_topk, _topk_candidates, _may_borrow_topk)
GRADIENTS_SPACE = _space((Gradients,), configs.why_illegal_gradients, _gradients_candidates, _may_borrow_gradients)
CROSS_ENTROPY_SPACE = Space(
    1,
    (RowChunks,),
    SCORINGS.weights,
    _cross_entropy_key,
    configs.why_illegal_cross_entropy,
    _cross_entropy_candidates,
    _may_borrow_cross_entropy,
)
