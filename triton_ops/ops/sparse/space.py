"""The gathering kernels and `linear_topk` for the tuner: keys, which configs are legal, and which are worth trying."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from triton_ops.core.integers import ceil_pow2, clamp
from triton_ops.ops.sparse import configs
from triton_ops.ops.sparse.configs import Chunks, Gather, Gathering, Scoring, ScoringConfig, Slices
from triton_ops.tuning.space import Key, Space, why_malformed, why_overloaded


def _gather_key(problem: Gathering) -> Key:
    sizes = (problem.height, problem.slots, problem.read.total, problem.read.length)
    family = (problem.dtype.itemsize, problem.read.kind, problem.read.align.value, problem.op)
    return Key(family, sizes, (problem.dtype, problem.packs))


def _why_illegal_gather(config: Gather, problem: Gathering) -> str | None:
    if config.parts > configs.MOST_PARTS:
        return f"parts is above {configs.MOST_PARTS}"
    elements = config.rows * config.slots * config.width
    return why_malformed(config) or why_overloaded(elements, config.warps, torch.float32)


def _may_borrow_gather(config: Gather, problem: Gathering) -> bool:
    """Refuses a tile that would be mostly empty, or parts that suit a very different number of rows."""
    fits = config.width <= ceil_pow2(problem.read.length) and config.slots <= ceil_pow2(problem.slots)
    parts = problem.choose_config().parts
    return (
        fits
        and config.rows <= ceil_pow2(problem.height)
        and parts // 2 <= config.parts <= min(2 * parts, max(problem.most_parts(), parts))
    )


def _gather_candidates(problem: Gathering) -> Iterator[Gather]:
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


GATHERS = Space(
    1, (Gather,), (0.5, 0.5, 0.5, 1), _gather_key, _why_illegal_gather, _gather_candidates, _may_borrow_gather
)


def _scoring_key(problem: Scoring) -> Key:
    family = (problem.dtype.itemsize, problem.packs_for_tma, problem.rounds)
    return Key(
        family, (problem.rows, problem.width, problem.n, problem.k), (problem.dtype, problem.order, problem.sorted)
    )


def _may_borrow_scoring(config: ScoringConfig, problem: Scoring) -> bool:
    return is_like(config, configs.choose_scoring_config(problem), problem)


def is_like(config: ScoringConfig, own: ScoringConfig, problem: Scoring) -> bool:
    """Accepts only `Chunks`, with about the heuristic's `own` chunk and band, on which the scratch memory depends."""
    if isinstance(config, Chunks) and isinstance(own, Chunks):
        is_alike = own.chunk // 2 <= config.chunk <= 2 * own.chunk and config.rows <= max(ceil_pow2(problem.rows), 64)
        return is_alike and min(config.band, problem.rows) <= own.band
    return False


def _scoring_candidates(problem: Scoring) -> Iterator[ScoringConfig]:
    """All of these keep to the heuristic's bound on scratch memory."""
    yield from (configs.slices_for(problem, nbytes) for nbytes in (configs.MOST_SCRATCH, configs.MOST_SCRATCH // 4))
    chunks = {clamp(configs.cheapest_chunk(problem) * each // 2, 16, 256) for each in (1, 2, 4)}
    tiles = ((64, 128, 4), (64, 256, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8), (256, 128, 8))
    for chunk, (rows, columns, warps), stages in itertools.product(sorted(chunks), tiles, (3, 4)):
        if rows <= max(ceil_pow2(problem.rows), 64) and 2 * problem.k * chunk <= problem.n:
            yield replace(configs.chunks_for(problem, chunk), rows=rows, columns=columns, stages=stages, warps=warps)


SCORINGS = Space(
    1,
    (Slices, Chunks),
    (0.5, 1, 1, 1),
    _scoring_key,
    configs.why_illegal_scoring,
    _scoring_candidates,
    _may_borrow_scoring,
)
