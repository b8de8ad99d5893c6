"""The top-k configs worth trying for a problem."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from triton_ops.core.device import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_pow2, clamp, powers_of_2
from triton_ops.ops.topk.configs import Block, Config, Drop, Nested, Prune, Radix, Sample, Selection, Tile
from triton_ops.ops.topk.heuristic import (
    SMALL_INPUT_BYTES,
    balanced_chunk,
    choose_config,
    group_of,
    radix_segments,
    sampling,
)
from triton_ops.ops.topk.operands import COPY_WARPS


def candidates(problem: Selection) -> Iterator[Config]:
    yield from map(Drop, (512, 1024, 2048) if problem.has_few_losers else ())
    yield from _tiles(problem)
    yield from map(Block, _warps(problem, ceil_pow2(problem.n)))
    yield from _prunes(problem)
    if problem.k >= 512 and problem.suits_sampling and problem.n > 8192:
        yield from _samples(problem)
    # These take many launches, and have a chance only where one program a row has much to do, or cannot do it.
    if isinstance(choose_config(problem), Nested | Sample | Radix):
        for chunk in _chunks(problem):
            yield Nested(chunk, _groups(problem, chunk, COPY_WARPS)[0])
    if problem.k > 512:
        for waves, warps in itertools.product((4, 32), (4, 8)):
            yield Radix(radix_segments(problem, waves), warps)


def _samples(problem: Selection) -> Iterator[Sample]:
    if problem.has_few_waves:
        for config in (sampling(problem, size, split=True) for size in (4096, 8192)):
            yield from (replace(config, warps=warps) for warps in (8, 16))
    if problem.rows >= problem.multiprocessors:
        for config in (sampling(problem, size, split=False) for size in (2048, 4096)):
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
    fewest = max(keys // most_keys, (problem.sorted_width or 0) // problem.most_places) // WARP
    return powers_of_2(min(fewest, MAX_WARPS // 2), clamp(most, 1, MAX_WARPS))


def _chunks(problem: Selection) -> list[int]:
    balanced = balanced_chunk(problem, ceil_pow2(problem.n + problem.max_skew))
    return [chunk for chunk in (balanced // 2, balanced, balanced * 2) if 2 * problem.k * chunk <= problem.n]


def _groups(problem: Selection, chunk: int, warps: int) -> list[int]:
    """For each number of bytes that a thread has in flight."""
    is_small = problem.rows * problem.n * problem.dtype.itemsize <= SMALL_INPUT_BYTES
    choices = (32, 128) if is_small else (128, 256)
    return [group_of(chunk, warps, nbytes // problem.dtype.itemsize) for nbytes in choices]


def _prunes(problem: Selection) -> Iterator[Prune]:
    """These are the slowest to compile, so only the warps that sweeps have been seen to choose."""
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
