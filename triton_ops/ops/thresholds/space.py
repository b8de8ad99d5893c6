"""Ranks and top-p for the tuner: a problem's key, which configs are legal, and which are worth trying."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from triton_ops.core.gpu import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div
from triton_ops.core.tensors import dtype_name
from triton_ops.ops.thresholds import configs, top_p_configs
from triton_ops.ops.thresholds.configs import SCRATCH_LIMIT, Band, Planes, Ranks, RanksConfig, Sample
from triton_ops.ops.thresholds.plan import scratch_bytes
from triton_ops.ops.thresholds.top_p_configs import Banded, Histogram, Nucleus, Search, TopPConfig
from triton_ops.ops.topk.configs import Radix
from triton_ops.ops.topk.space import MAX_SEGMENTS
from triton_ops.tuning.space import Key, Space, why_malformed


def _ranks_key(problem: Ranks) -> Key:
    is_near_an_end = not 0.05 < problem.share < 0.95  # where a small sample leaves a thin band
    family = (problem.dtype.itemsize, problem.src.kind, problem.src.lie_across, problem.groups > 1, is_near_an_end)
    detail = (problem.dtype, problem.order, problem.pair, problem.nans, problem.k, bool(problem.strided))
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
    if isinstance(config, Sample) and isinstance(default, Sample):
        return (config.members, config.sample) == (default.members, default.sample)
    if isinstance(config, Radix) and isinstance(default, Radix):
        return abs(math.log2(config.segments / default.segments)) <= 2
    return type(config) is type(default) and (not isinstance(config, Planes) or _is_full(config, problem))


def _around(size: int) -> list[int]:
    return [each for each in (size // 2, size, 2 * size) if each]


def _ranks_candidates(problem: Ranks) -> Iterator[RanksConfig]:
    for warps, bitmasks in itertools.product((1, 2, 4, 8, 16), (1, 2, 4)):
        if _is_full(planes := configs.planes_with(problem, warps, bitmasks), problem):
            yield planes
    if problem.n > configs.MOST_ENTRIES:
        if default := configs.default_sample(problem):
            for members, warps in itertools.product(_around(default.members), (4, 8, 16)):
                yield from itertools.islice(configs.samples_for(problem, members, warps), 1)
        for warps, per_thread in ((4, 32), (4, 64), (1, 32), (1, 64)):
            yield from itertools.islice(
                (x for x in configs.bands_for(problem, warps, per_thread) if x.fits(problem)), 3
            )
        yield from (configs.radix_for(problem, waves, warps) for waves in (2, 4, 16) for warps in (4, 8))


_ALGORITHMS, _WEIGHTS = (Planes, Sample, Band, Radix), (0.5, 1, 0.5)
_CALLBACKS = (_ranks_key, _why_illegal_ranks, _ranks_candidates, _may_borrow_ranks)
RANKS = Space(2, _ALGORITHMS, _WEIGHTS, *_CALLBACKS, lender="kthvalue", still_serving=(1,))


def _top_p_key(problem: Nucleus) -> Key:
    family = (problem.dtype.itemsize, problem.src.kind, problem.is_listed)
    return Key(family, (problem.src.total, problem.n), problem.dtype)


def _why_illegal_top_p(config: TopPConfig, problem: Nucleus) -> str | None:
    if fault := why_malformed(config):
        return fault
    if isinstance(config, Histogram):
        return None if config.fits(problem) else f"it cannot take these rows of n = {problem.n} logits"
    warps = config.search_warps if isinstance(config, Banded) else config.warps
    if warps > MAX_WARPS or not WARP * warps <= config.held <= 2 * top_p_configs.MOST_PER_THREAD * WARP * warps:
        most = 2 * top_p_configs.MOST_PER_THREAD
        return f"held must give each thread of at most {MAX_WARPS} warps from 1 to {most} elements"
    if problem.is_listed and (isinstance(config, Banded) or config.held < problem.n):
        return f"the {problem.n} best need a search that holds them"
    if isinstance(config, Banded) and not (
        config.sample in top_p_configs.TOP_P_SAMPLES and config.run <= 32 <= problem.n
    ):
        return f"sample must be one of {top_p_configs.TOP_P_SAMPLES}, in runs of at most 32 from rows of at least 32"
    if isinstance(config, Banded) and not configs.suits_listing(config.block, config.warps):
        return "block must give each thread from 32 to 128 elements"
    return None


def _may_borrow_top_p(config: TopPConfig, problem: Nucleus) -> bool:
    default = top_p_configs.choose_top_p_config(problem)
    if isinstance(config, Histogram):
        return isinstance(default, Histogram) and config.members == default.members
    return type(config) is type(default) and (
        isinstance(config, Banded) or config == replace(default, warps=config.warps)
    )


def _top_p_candidates(problem: Nucleus) -> Iterator[TopPConfig]:
    if problem.n <= 32768:
        yield from (top_p_configs.search_of(problem.n, per_thread) for per_thread in (1, 4, 8, 16, 32))
    if own := top_p_configs.default_histogram(problem):
        yield from itertools.starmap(
            top_p_configs.histogram_with, itertools.product(_around(own.members), _around(own.warps))
        )
    if isinstance(default := top_p_configs.search_or_band(problem), Banded):
        yield from (
            replace(default, sample=sample, run=run)
            for sample, run in itertools.product(top_p_configs.TOP_P_SAMPLES[1:], (4, 8))
        )
        yield from (replace(default, block=block, warps=warps) for block, warps in ((1024, 1), (2048, 1), (4096, 4)))
        yield from (replace(default, held=held, search_warps=held // 512) for held in (1024, 2048, 4096, 8192))


_TOP_P_CALLBACKS = (_top_p_key, _why_illegal_top_p, _top_p_candidates, _may_borrow_top_p)
NUCLEI = Space(2, (Search, Histogram, Banded), (0.5, 1), *_TOP_P_CALLBACKS, still_serving=(1,))
