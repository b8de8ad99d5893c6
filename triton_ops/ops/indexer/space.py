"""The indexer for the tuner: a problem's key, which configs are legal, and which are worth trying."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from triton_ops.core.gpu import UNNAMED_GPU
from triton_ops.ops.indexer.configs import FEWEST_KEYS, MOST_COLUMNS, MOST_SCRATCH, Indexing, Tiles, choose_config
from triton_ops.tuning.space import Key, Space, why_malformed, why_overloaded


def _key_of(problem: Indexing) -> Key:
    """Calls of one family have the same default tile. A stored call's key is worked out with no GPU in mind."""
    queries = choose_config(replace(problem, gpu=UNNAMED_GPU)).queries
    family = (problem.dtype.itemsize, problem.in_tf32, problem.padded_heads, problem.padded_d, queries, problem.block)
    options = (problem.sorted, problem.has_starts, problem.has_mask)
    detail = (problem.dtype, problem.batches, problem.heads, problem.d, *options)
    return Key(family, (problem.rows, problem.n, problem.k), detail)


def _why_illegal(config: Tiles, problem: Indexing) -> str | None:
    """A legal config gives the same bits as any other, and keeps to the bound on scratch memory."""
    if fault := why_malformed(config, exempt=("chunk", "programs", "stages")):
        return fault
    columns, is_fewest = config.queries * problem.padded_heads, config.queries == problem.fewest_queries
    if config.warps < 4 or not max(FEWEST_KEYS, 16 * config.warps) <= config.keys <= 256:
        return f"it needs at least 4 warps, and from {FEWEST_KEYS} to 256 keys, with 16 for each warp"
    if config.queries < problem.fewest_queries or columns > MOST_COLUMNS:
        most = MOST_COLUMNS // problem.padded_heads
        return f"queries must be from {problem.fewest_queries} to {most} for {problem.heads} heads"
    if config.queries * problem.row_bytes > MOST_SCRATCH and not is_fewest:
        return f"the scores of one tile would take more than {MOST_SCRATCH} bytes"
    if config.programs > 1024 or config.stages > 8:
        return "programs is above 1024, or stages above 8"
    if (needed := problem.shared_memory(config, problem.width(config))) > problem.gpu.shared_memory:
        return f"it needs {needed} bytes of shared memory, and there are {problem.gpu.shared_memory}"
    return why_overloaded(config.keys * columns, config.warps, problem.dtype)


def _candidates(problem: Indexing) -> Iterator[Tiles]:
    own = choose_config(problem)
    tiles = ((64, 2, 4), (64, 3, 4), (64, 4, 4), (128, 3, 4), (128, 4, 8))
    for queries, (keys, stages, warps) in itertools.product((own.queries, own.queries // 2), tiles):
        yield from (Tiles(own.chunk, queries, keys, programs, stages, warps) for programs in (2, 4, 8) if queries)
    yield replace(own, chunk=own.chunk // 2)


INDEXER = Space(1, (Tiles,), (0.5, 1, 0.5), _key_of, _why_illegal, _candidates)
