"""Ranks for the config store: the heuristic, a problem's key, and which configs are legal and worth trying."""

import itertools
import math
from collections.abc import Iterator

from triton_ops.core.device import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, clamp
from triton_ops.core.tensors import dtype_name
from triton_ops.ops.thresholds.configs import MOST_ENTRIES, Band, Config, Planes, Ranks
from triton_ops.ops.thresholds.planning import scratch_bytes
from triton_ops.ops.topk.configs import SCRATCH_LIMIT, Radix
from triton_ops.ops.topk.space import MAX_SEGMENTS
from triton_ops.tuning.space import Key, Space, why_malformed

_SAMPLES = (1024, 2048, 4096, 8192, 16384)
_TALLY_BYTES = 1100  # of scratch memory, for each segment and for each byte of a result's keys


def choose_config(problem: Ranks) -> Config:
    if (planes := _default_planes(problem)).fits(problem):
        return planes
    bands = _bands(problem, 4, 64) if problem.rows < problem.multiprocessors else _bands(problem, 1, 32)
    return next((each for each in bands if not _why_illegal(each, problem)), _radix(problem, waves=4))


def _default_planes(problem: Ranks) -> Planes:
    if problem.rows <= 4 * problem.multiprocessors and problem.words > 1:  # a whole warp adds up in one instruction
        return Planes(1, clamp(problem.words // WARP, 1, MAX_WARPS))
    is_large = problem.rows * problem.n >= 2**15 * problem.multiprocessors
    words_a_thread = 2 if is_large and problem.dtype.itemsize <= 2 else 1
    fewest = 4 if is_large and problem.src.lie_across else 1
    return _planes(problem, clamp(problem.words // (WARP * words_a_thread), fewest, MAX_WARPS), words_a_thread)


def _planes(problem: Ranks, warps: int, words_a_thread: int = 1) -> Planes:
    return Planes(max(words_a_thread * WARP * warps // problem.words, 1), warps)


def _bands(problem: Ranks, warps: int, per_thread: int) -> Iterator[Band]:
    """First those whose list one program can hold, from the smallest sample on. Then any that may fit in scratch."""
    has_few_rows = problem.rows < problem.multiprocessors  # a miss then costs far more, and runs make it likelier
    sizes = [(1, sample) for sample in _SAMPLES]
    several = [(16, 4096), (64, 4096), (128, 8192)] if has_few_rows else []
    bands = {x: Band(*x, 1 if has_few_rows else 8, per_thread * WARP * warps, warps) for x in (*sizes, *several)}
    takes_one_step = [each for each in sizes if bands[each].capacity(problem.n, problem.share) <= MOST_ENTRIES]
    return map(bands.__getitem__, dict.fromkeys([*takes_one_step, sizes[-1], *several, *reversed(sizes)]))


def _radix(problem: Ranks, waves: int, warps: int = 8) -> Radix:
    results = problem.rows * problem.dst.length
    affordable = min(problem.most_scratch / (results * _TALLY_BYTES) - problem.dtype.itemsize, 512)
    segments = clamp(ceil_div(waves * problem.multiprocessors, results), 1, int(affordable))
    return Radix(max(segments, ceil_div(problem.n, 2**30)), warps)


def _key_of(problem: Ranks) -> Key:
    is_near_an_end = not 0.05 < problem.share < 0.95  # where a small sample leaves a thin band
    family = (problem.dtype.itemsize, problem.src.kind, problem.src.lie_across, problem.groups > 1, is_near_an_end)
    detail = (problem.dtype, problem.order, problem.pair, problem.nan_wins, problem.k)
    return Key(family, (problem.rows, problem.n, problem.groups), detail)


def _why_illegal(config: Config, problem: Ranks) -> str | None:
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
    return config.words(problem) == problem.words


def _may_borrow(config: Config, problem: Ranks) -> bool:
    """The heuristic knows which algorithm fits, and a Radix's segments suit only its own number of rows."""
    default = choose_config(problem)
    if isinstance(config, Band) and isinstance(default, Band):
        return (config.samples, config.sample, config.run) == (default.samples, default.sample, default.run)
    if isinstance(config, Radix) and isinstance(default, Radix):
        return abs(math.log2(config.segments / default.segments)) <= 2
    return type(config) is type(default) and (not isinstance(config, Planes) or _is_full(config, problem))


def _candidates(problem: Ranks) -> Iterator[Config]:
    for warps, words in itertools.product((1, 2, 4, 8, 16), (1, 2)):
        if _is_full(planes := _planes(problem, warps, words), problem):
            yield planes
    if problem.n > MOST_ENTRIES:
        for warps, per_thread in ((4, 32), (4, 64), (1, 32), (1, 64)):
            yield from itertools.islice((x for x in _bands(problem, warps, per_thread) if x.fits(problem)), 3)
        yield from (_radix(problem, waves, warps) for waves in (2, 4, 16) for warps in (4, 8))


_ALGORITHMS, _WEIGHTS = (Planes, Band, Radix), (0.5, 1, 0.5)
RANKS = Space(1, _ALGORITHMS, _WEIGHTS, _key_of, lambda *_: None, _why_illegal, _candidates, _may_borrow, "kthvalue")
