"""The configs worth trying for a problem. These lists may hold illegal ones, which the sweep prunes."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from triton_ops.ops.fused import call as fused
from triton_ops.ops.fused.route import Tokens
from triton_ops.ops.fused.streaming import Pass, Stream
from triton_ops.ops.pointwise import configs as pointwise
from triton_ops.ops.topk import configs as topk
from triton_ops.ops.topk.heuristic import balanced_chunk, choose_config, group_of, radix_segments, sampling
from triton_ops.ops.topk.operands import COPY_WARPS
from triton_ops.runtime.device import MAX_WARPS, WARP
from triton_ops.runtime.integers import ceil_pow2, clamp


def _powers(low: int, high: int) -> list[int]:
    return [2**bits for bits in range(high.bit_length()) if 2**bits >= low]


def candidates_for(problem: fused.Problem | topk.Problem | pointwise.Problem) -> Iterator[object]:
    core = problem.core if isinstance(problem, fused.Problem) else problem
    if isinstance(core, Pass):
        return _streams(core)
    if isinstance(core, Tokens):
        return _router_tiles(core)
    return _topk_candidates(core) if isinstance(core, topk.Problem) else _pointwise_candidates(core)


def _topk_candidates(problem: topk.Problem) -> Iterator[topk.Config]:
    yield from _tiles(problem)
    yield from map(topk.Block, _warps(problem, ceil_pow2(problem.n)))
    yield from _prunes(problem)
    if problem.k >= 512 and problem.suits_sampling and problem.n > 8192:
        yield from _samples(problem)
    # These take many launches, and have a chance only where one program a row has much to do, or cannot do it.
    if isinstance(choose_config(problem), topk.Nested | topk.Sample | topk.Radix):
        for chunk in _chunks(problem):
            yield topk.Nested(chunk, _groups(problem, chunk, COPY_WARPS)[0])
    if problem.k > 512:
        for waves, warps in itertools.product((4, 32), (4, 8)):
            yield topk.Radix(radix_segments(problem, waves), warps)


def _samples(problem: topk.Problem) -> Iterator[topk.Sample]:
    if problem.rows < 8 * problem.multiprocessors:
        for config in (sampling(problem, size, split=True) for size in (4096, 8192)):
            yield from (replace(config, warps=warps) for warps in (8, 16))
    if problem.rows >= problem.multiprocessors:
        for config in (sampling(problem, size, split=False) for size in (2048, 4096)):
            yield from (config, replace(config, group=config.group // 2), replace(config, warps=config.warps // 2))


def _tiles(problem: topk.Problem) -> Iterator[topk.Tile]:
    block = ceil_pow2(problem.n)
    if block * problem.k > 16384:  # k rounds over every key
        return
    fewest_keys, most_keys = (1, 32) if problem.is_latency_bound else (4, 128)
    for threads, warps in itertools.product(_powers(1, WARP), (1, 2, 4)):
        if min(fewest_keys, block) <= block // threads <= most_keys:
            yield topk.Tile.sharing(block, problem.src, threads, warps)


def _warps(problem: topk.Problem, keys: int) -> list[int]:
    """Many rows want few warps, because every warp repeats the steps that are not per key."""
    fewest_keys, most_keys = (2, 32) if problem.is_latency_bound else (16, 128)
    most = max(keys // (fewest_keys * WARP), (problem.network or 0) // WARP)
    fewest = max(keys // most_keys, (problem.network or 0) // problem.most_places) // WARP
    return _powers(min(fewest, MAX_WARPS), clamp(most, 1, MAX_WARPS))


def _chunks(problem: topk.Problem) -> list[int]:
    balanced = balanced_chunk(problem, ceil_pow2(problem.n + problem.max_skew))
    return [chunk for chunk in (balanced // 2, balanced, balanced * 2) if 2 * problem.k * chunk <= problem.n]


def _groups(problem: topk.Problem, chunk: int, warps: int) -> list[int]:
    """For each number of bytes that a thread has in flight. A small input needs small groups to fill the GPU."""
    is_small = problem.rows * problem.n * problem.dtype.itemsize < 2**24
    choices = (32, 128) if is_small else (128, 256)
    return [group_of(chunk, warps, nbytes // problem.dtype.itemsize) for nbytes in choices]


def _prunes(problem: topk.Problem) -> Iterator[topk.Prune]:
    """These are the slowest to compile, so only the warps that sweeps have been seen to choose."""
    for chunk in _chunks(problem) if problem.n > 4096 else ():
        keys = topk.Prune(chunk, 1, 1, 1, split=True).keys(problem)
        usual = clamp(keys // (32 * WARP), 1, MAX_WARPS)
        if problem.rows < 8 * problem.multiprocessors or not problem.src.is_contiguous:
            for warps, group in itertools.product((usual, 2 * usual), _groups(problem, chunk, COPY_WARPS)):
                yield topk.Prune(chunk, group, 1, warps, True)
        # One program streams a whole row, so there must be rows for every multiprocessor.
        if problem.rows >= problem.multiprocessors and problem.src.is_contiguous:
            fewest = 8 if problem.rows < 8 * problem.multiprocessors else clamp(usual // 2, 2, 8)
            for warps in (fewest, 2 * fewest):
                yield topk.Prune(chunk, _groups(problem, chunk, warps)[0], 1, warps, False)


def _streams(whole: Pass) -> Iterator[Stream]:
    for warps, nbytes in itertools.product((1, 2, 4, 8), (32, 64, 128, 256)):
        elements = warps * WARP * nbytes // whole.dtype.itemsize
        for blocks in (2, 8):
            yield whole.stream(elements, blocks, warps)


def _router_tiles(tokens: Tokens) -> Iterator[topk.Tile]:
    slots = tokens.experts.slots
    for threads, warps in itertools.product(_powers(1, WARP), (1, 2, 4)):
        if min(2 if tokens.is_latency_bound else 4, slots) <= slots // threads:
            yield tokens.tile(threads, warps)


def _pointwise_candidates(problem: pointwise.Problem) -> Iterator[pointwise.Config]:
    for warps, per_thread in itertools.product((2, 4, 8), _powers(max(problem.vector // 2, 2), 4 * problem.vector)):
        yield pointwise.Flat(warps * WARP * per_thread, warps)
    if problem.crossing_axis() is not None:
        for width, height, per_thread in itertools.product((32, 64, 128), (32, 64, 128), (16, 32)):
            yield pointwise.Tiled(width, height, width * height // (per_thread * WARP))
