"""Ranks and top-p for the tuner: a problem's key, which configs are legal, and which are worth trying."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from triton_ops.core.gpu import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div
from triton_ops.core.tensors import dtype_name
from triton_ops.ops.thresholds import configs
from triton_ops.ops.thresholds.configs import Band, Banded, Nucleus, Planes, Ranks, RanksConfig, Search, TopPConfig
from triton_ops.ops.thresholds.plan import scratch_bytes
from triton_ops.ops.topk.configs import SCRATCH_LIMIT, Radix
from triton_ops.ops.topk.space import MAX_SEGMENTS
from triton_ops.tuning.space import Key, Space, why_malformed


def _ranks_key(problem: Ranks) -> Key:
    is_near_an_end = not 0.05 < problem.share < 0.95  # where a small sample leaves a thin band
    family = (problem.dtype.itemsize, problem.src.kind, problem.src.lie_across, problem.groups > 1, is_near_an_end)
    detail = (problem.dtype, problem.order, problem.pair, problem.nan_wins, problem.k)
    return Key(family, (problem.rows, problem.n, problem.groups), detail)


def _why_illegal_ranks(config: RanksConfig, problem: Ranks) -> str | None:
    """A legal config also keeps the promise about scratch memory, unless it needs the least that any can."""
    if fault := why_malformed(config, exempt=("segments",)):
        return fault
    if isinstance(config, Radix):
        if not ceil_div(problem.n, 2**30) <= config.segments <= MAX_SEGMENTS:
            return f"segments must be at most {MAX_SEGMENTS}, and each at most 2**30 elements long"
        if config.segments == 1:
            return None
    elif not config.fits(problem):
        return f"it cannot take these {problem.src.kind} rows of n = {problem.n} {dtype_name(problem.dtype)} elements"
    if scratch_bytes(problem, config) >= problem.most_scratch:
        return f"its scratch memory would reach {SCRATCH_LIMIT:.0%} of the input"
    return None


def _is_full(config: Planes, problem: Ranks) -> bool:
    return config.bitmasks(problem) == problem.bitmasks


def _may_borrow_ranks(config: RanksConfig, problem: Ranks) -> bool:
    """The heuristic knows which algorithm fits, and a Radix's segments suit only its own number of rows."""
    default = configs.choose_ranks_config(problem)
    if isinstance(config, Band) and isinstance(default, Band):
        return (config.samples, config.sample, config.run) == (default.samples, default.sample, default.run)
    if isinstance(config, Radix) and isinstance(default, Radix):
        return abs(math.log2(config.segments / default.segments)) <= 2
    return type(config) is type(default) and (not isinstance(config, Planes) or _is_full(config, problem))


def _ranks_candidates(problem: Ranks) -> Iterator[RanksConfig]:
    for warps, bitmasks in itertools.product((1, 2, 4, 8, 16), (1, 2)):
        if _is_full(planes := configs.planes_with(problem, warps, bitmasks), problem):
            yield planes
    if problem.n > configs.MOST_ENTRIES:
        for warps, per_thread in ((4, 32), (4, 64), (1, 32), (1, 64)):
            yield from itertools.islice(
                (x for x in configs.bands_for(problem, warps, per_thread) if x.fits(problem)), 3
            )
        yield from (configs.radix_for(problem, waves, warps) for waves in (2, 4, 16) for warps in (4, 8))


_ALGORITHMS, _WEIGHTS = (Planes, Band, Radix), (0.5, 1, 0.5)
RANKS = Space(
    1, _ALGORITHMS, _WEIGHTS, _ranks_key, _why_illegal_ranks, _ranks_candidates, _may_borrow_ranks, "kthvalue"
)


def _top_p_key(problem: Nucleus) -> Key:
    family = (problem.dtype.itemsize, problem.src.kind, problem.is_listed)
    return Key(family, (problem.src.total, problem.n), problem.dtype)


def _why_illegal_top_p(config: TopPConfig, problem: Nucleus) -> str | None:
    if fault := why_malformed(config):
        return fault
    warps = config.search_warps if isinstance(config, Banded) else config.warps
    if warps > MAX_WARPS or not WARP * warps <= config.held <= 2 * configs.MOST_PER_THREAD * WARP * warps:
        return (
            f"held must give each thread of at most {MAX_WARPS} warps from 1 to {2 * configs.MOST_PER_THREAD} elements"
        )
    if problem.is_listed and (isinstance(config, Banded) or config.held < problem.n):
        return f"the {problem.n} best need a search that holds them"
    if isinstance(config, Banded) and not (config.sample in configs.TOP_P_SAMPLES and config.run <= 32 <= problem.n):
        return f"sample must be one of {configs.TOP_P_SAMPLES}, in runs of at most 32 from rows of at least 32"
    if isinstance(config, Banded) and not configs.suits_listing(config.block, config.warps):
        return "block must give each thread from 32 to 128 elements"
    return None


def _may_borrow_top_p(config: TopPConfig, problem: Nucleus) -> bool:
    default = configs.choose_top_p_config(problem)
    return type(config) is type(default) and (isinstance(config, Banded) or config.held == default.held)


def _top_p_candidates(problem: Nucleus) -> Iterator[TopPConfig]:
    if problem.n <= 32768:
        yield from (configs.search_of(problem.n, per_thread) for per_thread in (1, 4, 8, 16, 32))
    if isinstance(default := configs.choose_top_p_config(problem), Banded):
        yield from (
            replace(default, sample=sample, run=run)
            for sample, run in itertools.product(configs.TOP_P_SAMPLES[1:], (4, 8))
        )
        yield from (replace(default, block=block, warps=warps) for block, warps in ((1024, 1), (2048, 1), (4096, 4)))
        yield from (replace(default, held=held, search_warps=held // 512) for held in (1024, 2048, 4096, 8192))


NUCLEI = Space(1, (Search, Banded), (0.5, 1), _top_p_key, _why_illegal_top_p, _top_p_candidates, _may_borrow_top_p)
