"""Top-k for the tuner: a problem's key, which configs are legal, and which are worth trying."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from triton_ops.core.gpu import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_pow2, clamp, powers_of_2
from triton_ops.core.plan import COPY_WARPS
from triton_ops.core.tensors import dtype_name
from triton_ops.ops.topk import configs, heuristic
from triton_ops.ops.topk.configs import Block, Cluster, Config, Drop, Nested, Prune, Radix, Sample, Tile
from triton_ops.ops.topk.plan import scratch_bytes
from triton_ops.ops.topk.problem import Selection
from triton_ops.tuning.space import Key, Space, why_malformed, why_overloaded

MAX_SEGMENTS = 1024


def _key_of(problem: Selection) -> Key:
    # Putting so few winners in order costs next to nothing.
    like_sorted = problem.sorted or problem.k <= configs.MAX_TILE_K
    dtype = problem.dtype
    family = (dtype.itemsize, dtype.is_floating_point, problem.src.kind, like_sorted, problem.has_few_losers)
    detail = (dtype, problem.order, problem.sorted, bool(problem.lengths), bool(problem.starts))
    return Key(family, (problem.rows, problem.n, problem.k), detail)


def _outline(shape: tuple[int, ...], k: int, flags: str) -> Key | None:
    dim = int(match[1]) if "--dim" in flags and (match := re.search("--dim ([0-9]) ", flags + " ")) else -1
    if dim >= len(shape) or (dim < 0 and "--dim" in flags) or k > shape[dim]:
        return None
    n = shape[dim]
    return Key((flags, k <= configs.MAX_TILE_K, k == n, 32 * (n - k) <= n <= 2**30), (math.prod(shape) // n, n, k))


def _why_illegal(config: Config, problem: Selection) -> str | None:
    """A legal config also keeps the promise about scratch memory."""
    if fault := why_malformed(config, exempt=("segments", "split")):
        return fault
    if isinstance(config, Radix) and config.segments > MAX_SEGMENTS:
        return f"segments is above {MAX_SEGMENTS}"
    if not config.fits(problem):
        return f"it cannot take k = {problem.k} of n = {problem.n} {dtype_name(problem.dtype)} elements"
    if fault := next(filter(None, (why_overloaded(*share, problem.dtype) for share in _shares(config, problem))), None):
        return fault
    if problem.has_scratch_limit:
        try:
            scratch = scratch_bytes(problem, config)
        except RuntimeError as error:
            return str(error)
        if scratch >= configs.SCRATCH_LIMIT * problem.rows * problem.n * problem.dtype.itemsize:
            return f"its scratch memory would reach {configs.SCRATCH_LIMIT:.0%} of the input"
    return None


def _shares(config: Config, problem: Selection) -> Iterator[tuple[int, int]]:
    """The elements that each stage holds at once, and its warps."""
    if isinstance(config, Tile):
        yield config.rows * ceil_pow2(problem.n), config.warps
    elif isinstance(config, Block):
        yield ceil_pow2(problem.n), config.warps
    elif isinstance(config, Cluster):
        yield 2 * config.block(problem), config.warps  # a bucket takes a register too
    elif isinstance(config, Drop):
        yield 4 * config.block, COPY_WARPS  # a column takes several registers
    elif isinstance(config, Nested):
        yield config.group * config.chunk, COPY_WARPS
    elif isinstance(config, Prune):
        yield config.group * config.chunk, COPY_WARPS if config.split else config.warps
        yield config.keys(problem), config.warps
    elif isinstance(config, Sample):
        yield config.size, MAX_WARPS // 2 if config.split else config.warps
        yield config.group, COPY_WARPS if config.split else config.warps
        yield 0 if config.ends_in_radix(problem) else config.capacity(problem), config.warps


def _may_borrow(config: Config, problem: Selection) -> bool:
    """Refuses a neighbour's config across the cliffs that lie between close shapes."""
    if heuristic.sampling_windows(problem):
        return False  # most neighbours were measured on whole rows
    if (cluster := heuristic.cluster_for(problem)) or isinstance(config, Cluster):
        return config == cluster  # most neighbours' sweeps did not try a cluster
    if isinstance(config, Tile):
        return max(WARP * config.warps // config.rows, 1) >= Tile.fewest_threads(problem)
    if isinstance(config, Nested | Drop):
        return True
    if problem.sorted_width and not configs.can_sort(config, problem):
        return False
    if isinstance(config, Block):
        has_enough_warps = problem.n <= 64 * WARP * config.warps
        return problem.n <= heuristic.most_keys(problem) and (has_enough_warps or not problem.is_latency_bound)
    if isinstance(config, Radix):
        return True
    if not config.split and problem.rows < problem.multiprocessors:
        return False
    if isinstance(config, Prune):
        fits_a_program = config.split or config.keys(problem) <= heuristic.most_keys(problem)
        return 2 * problem.k * config.chunk <= problem.n and fits_a_program
    held = min(config.capacity(problem), problem.max_candidates)
    return problem.suits_sampling and held <= 32 * WARP * config.warps


def _candidates(problem: Selection) -> Iterator[Config]:
    yield from map(Drop, (512, 1024, 2048) if problem.has_few_losers else ())
    yield from _tiles(problem)
    yield from map(Block, _warps(problem, ceil_pow2(problem.n)))
    if problem.is_latency_bound and problem.k >= 128:
        clusters = itertools.starmap(Cluster, itertools.product(powers_of_2(1, problem.largest_cluster), (8, 16)))
        yield from (each for each in clusters if 2048 <= each.block(problem) < 2 * problem.n // each.members)
    yield from _prunes(problem)
    if problem.k >= 512 and problem.suits_sampling and problem.n > 8192:
        yield from _samples(problem)
    # These take many launches, and have a chance only where one program a row has much to do, or cannot do it.
    if isinstance(heuristic.choose_config(problem), Nested | Sample | Radix):
        for chunk in _chunks(problem):
            yield Nested(chunk, _groups(problem, chunk, COPY_WARPS)[0])
    if problem.k > 512:
        for waves, warps in itertools.product((4, 32), (4, 8)):
            yield Radix(heuristic.radix_segments(problem, waves), warps)


def _samples(problem: Selection) -> Iterator[Sample]:
    if problem.has_few_waves:
        for config in (heuristic.sampling(problem, size, split=True) for size in (4096, 8192)):
            yield from (replace(config, warps=warps) for warps in (8, 16))
    if problem.rows >= problem.multiprocessors:
        for config in (heuristic.sampling(problem, size, split=False) for size in (2048, 4096)):
            yield from (config, replace(config, group=config.group // 2), replace(config, warps=config.warps // 2))


def _tiles(problem: Selection) -> Iterator[Tile]:
    block = ceil_pow2(problem.n)
    if block * problem.k > 16384:  # k rounds over every key
        return
    fewest_keys, most_keys = (1, 32) if problem.is_latency_bound else (4, 128)
    for threads, warps in itertools.product(powers_of_2(1, WARP), (1, 2, 4)):
        if min(fewest_keys, block) <= block // threads <= most_keys:
            yield Tile.sharing(block, problem.src, threads, warps)


def _warps(problem: Selection, keys: int) -> list[int]:
    """Many rows want few warps, because every warp repeats the steps that are not per key."""
    fewest_keys, most_keys = (2, 32) if problem.is_latency_bound else (16, 128)
    most = max(keys // (fewest_keys * WARP), (problem.sorted_width or 0) // WARP)
    fewest = max(keys // most_keys, (problem.sorted_width or 0) // problem.most_per_thread) // WARP
    return powers_of_2(min(fewest, MAX_WARPS // 2), clamp(most, 1, MAX_WARPS))


def _chunks(problem: Selection) -> list[int]:
    balanced = heuristic.balanced_chunk(problem, ceil_pow2(problem.n + problem.max_skew))
    return [chunk for chunk in (balanced // 2, balanced, balanced * 2) if 2 * problem.k * chunk <= problem.n]


def _groups(problem: Selection, chunk: int, warps: int) -> list[int]:
    """Returns a group size for each number of bytes that a thread has in flight."""
    is_small = problem.rows * problem.n * problem.dtype.itemsize <= heuristic.SMALL_INPUT_BYTES
    choices = (32, 128) if is_small else (128, 256)
    return [heuristic.group_of(chunk, warps, nbytes // problem.dtype.itemsize) for nbytes in choices]


def _prunes(problem: Selection) -> Iterator[Prune]:
    """These configs are the slowest to compile, so they have only the warps that sweeps have been seen to choose."""
    for chunk in _chunks(problem) if problem.n > 4096 else ():
        keys = Prune(chunk, 1, 1, 1, split=True).keys(problem)
        usual = clamp(keys // (32 * WARP), 1, MAX_WARPS)
        if problem.has_few_waves or not problem.src.is_contiguous:
            for warps, group in itertools.product((usual, 2 * usual), _groups(problem, chunk, COPY_WARPS)):
                yield Prune(chunk, group, 1, warps, True)
        # One program streams a whole row, so there must be rows for every multiprocessor.
        if problem.rows >= problem.multiprocessors and problem.src.is_contiguous:
            fewest = 8 if problem.has_few_waves else clamp(usual // 2, 2, 8)
            for warps in (fewest, 2 * fewest):
                yield Prune(chunk, _groups(problem, chunk, warps)[0], 1, warps, False)


_ALGORITHMS = (Tile, Block, Cluster, Prune, Nested, Sample, Radix, Drop)
_WEIGHTS = (0.5, 1, 1)  # rows only decide how full the GPU is
_CALLBACKS = (_key_of, _why_illegal, _candidates, _may_borrow)
TOPK = Space(3, _ALGORITHMS, _WEIGHTS, *_CALLBACKS, lender="topk", still_serving=(2,), outline=_outline)
