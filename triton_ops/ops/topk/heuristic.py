"""Picks a config for top-k where none is stored. Its thresholds come from an H100 and an H200."""

import math
from dataclasses import replace

from triton_ops.core.gpu import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2
from triton_ops.core.plan import COPY_WARPS
from triton_ops.ops.topk.configs import MOST_LISTED, Block, Cluster, Config, Drop, Nested, Prune, Radix, Sample, Tile
from triton_ops.ops.topk.problem import Selection

SMALL_INPUT_BYTES = 2**24  # up to this, only small groups fill the GPU
_BYTES_PER_THREAD = 128  # in flight while streaming; half as much costs 5 to 20%
_MOST_TO_PRUNE = 1024  # above this k, chunks get so short that sampling is faster
_FILLING_THREADS = 384  # on a multiprocessor; with fewer, short rows wait for each step
_MOST_KEYS_IN_WAVES = 16384  # more fill a multiprocessor, whose loads then stop while it selects


def choose_config(problem: Selection) -> Config:
    if problem.has_few_losers and (problem.k == problem.n or (problem.n > 8192 and not problem.is_latency_bound)):
        return Drop(1024)
    if config := cluster_for(problem) or sampling_windows(problem):
        return config
    if problem.k > _MOST_TO_PRUNE:
        return _block(problem) or (_still_prunes(problem) and _prune(problem)) or _sample(problem) or _radix(problem)
    return _in_registers(problem) or _nested(problem) or _sample(problem) or _radix(problem)


def cluster_for(problem: Selection) -> Cluster | None:
    """Serves few rows of floats with many unsorted winners. For a smaller k, other algorithms are faster."""
    rows, n, k, capacity = problem.rows, problem.n, problem.k, ceil_pow2(problem.n)
    is_plain = (
        problem.dtype.is_floating_point and problem.src.is_contiguous and not (problem.sorted or problem.has_windows)
    )
    is_small = problem.is_latency_bound and rows * capacity <= (48 if k >= 1024 else 16) * 2**17
    if not (problem.largest_cluster > 1 and is_plain and is_small and n > 2048 and 256 <= k <= capacity // 4):
        return None
    members = 8 if rows <= 8 and n > 4096 else clamp(capacity // 8192, 1, 8)
    if members > 1 and 2 * rows * members > 3 * problem.multiprocessors and capacity // members <= 8192:
        members //= 2
    if capacity > 2**17:
        members = 16
    part = capacity // members
    config = Cluster(members, 4 if part <= 4096 and members > 1 else 8 if part <= 16384 else MAX_WARPS)
    return config if config.fits(problem) and (members < 16 or rows <= 4) else None


def _still_prunes(problem: Selection) -> bool:
    """On few rows, the two launches of `Prune` beat the four of `Sample` up to a larger k."""
    is_light = problem.dtype.itemsize == 2 or (problem.sorted and problem.n <= 2**17)
    return is_light and problem.is_latency_bound and problem.k <= 2 * _MOST_TO_PRUNE


def most_keys(problem: Selection) -> int:
    """The most keys that one program should hold."""
    is_one_wave = problem.rows <= problem.multiprocessors
    return problem.max_block if is_one_wave else min(problem.max_block, _MOST_KEYS_IN_WAVES)


def _in_registers(problem: Selection) -> Config | None:
    """Pruning reads long rows faster, and is steadier on tied data. But for a large k it keeps much of the row."""
    if problem.is_latency_bound:
        prefers_block = problem.n <= 16384 or problem.k > 128
    else:
        prefers_block = problem.n <= 8192 or (problem.k > 128 and not problem.lengths)
    return _tile(problem) or (prefers_block and _block(problem)) or _prune(problem) or _block(problem)


def _warps(problem: Selection, keys: int, per_thread: int) -> int:
    """Returns as few warps as the registers allow, because every warp repeats the steps that are not per key."""
    if problem.dtype.itemsize == 8:
        per_thread //= 2
    width = problem.sorted_width or 0
    is_brief = problem.sorts_whole_row or (problem.has_few_waves and width <= 1024)
    positions = problem.most_per_thread if problem.sorts_by_network else 4 if is_brief else 8
    threads = max(keys // per_thread, width // positions)
    if problem.is_latency_bound:
        for_keys = max(min(keys // 16, 4 * WARP), min(keys // 32, 8 * WARP))
        threads = max(threads, for_keys, min(width // 2, 8 * WARP), min(4 * width // problem.most_per_thread, width))
    return clamp(threads // WARP, 1, MAX_WARPS)


def _tile(problem: Selection) -> Tile | None:
    block, chunk = ceil_pow2(problem.n), Tile.chunk(problem)
    if problem.is_latency_bound:
        threads, warps = WARP if block >= WARP else max(block // 2, 1), 1  # a whole warp takes a maximum in one step
    else:
        filling = floor_pow2(problem.rows * block // (_FILLING_THREADS * problem.multiprocessors))
        per_thread = 8 * chunk if chunk > 1 else clamp(filling, 8, 32)
        threads = clamp(block // per_thread, Tile.fewest_threads(problem), WARP)
        warps = _tile_warps(problem, threads)
    config = Tile.sharing(block, problem.src, threads, warps)
    return config if _has_few_rounds(problem) and config.fits(problem) else None


def _tile_warps(problem: Selection, threads: int) -> int:
    """Chooses the warps for many rows, with so many `threads` each."""
    if not problem.src.is_contiguous:
        return 4  # more neighbouring rows, which are what shares a cache line
    if threads == WARP and problem.dtype.itemsize < 4:
        return 4  # which never wait for each other, and fewer programs start sooner
    return 2 if problem.k <= 2 and problem.rows * threads > 8 * WARP * problem.multiprocessors else 1


def _has_few_rounds(problem: Selection) -> bool:
    """Whether a tile's k rounds over its keys are faster than a block's search and sort."""
    block, chunk, k = ceil_pow2(problem.n), Tile.chunk(problem), problem.k
    # A round on chunks does less for each shuffle, so it counts twice.
    work = k * (block if chunk == 1 else 2 * (block // chunk + ceil_pow2(k) * chunk))
    is_narrow = problem.dtype.itemsize < 4
    if problem.is_latency_bound:
        return work <= (8192 if is_narrow else 5120) and k <= (4 if block <= (16 if is_narrow else 32) else 16)
    is_full = is_narrow and problem.rows > 64 * problem.multiprocessors
    return work <= (5120 if is_narrow else 4096) and (k <= 16 or block <= (128 if is_full else 32))


def _block(problem: Selection) -> Block | None:
    if problem.n > most_keys(problem) or problem.k > MOST_LISTED:
        return None
    if problem.lists_only_winners:
        per_thread = 32 if problem.is_latency_bound or 4 * problem.k > problem.n else 64
    else:
        per_thread = 128 if problem.compares_pairs and not problem.is_latency_bound else 64
    return Block(_warps(problem, ceil_pow2(problem.n), per_thread))


def balanced_chunk(problem: Selection, capacity: int) -> int:
    """The chunk that leaves about as many maxima as candidates."""
    return clamp(floor_pow2(math.isqrt(2 * capacity // ceil_pow2(problem.k))), problem.vector, 512)


def group_of(chunk: int, warps: int, per_thread: int) -> int:
    """The chunks that give each thread so many elements."""
    return max(warps * WARP * per_thread // chunk, 1)


def _group(problem: Selection, chunk: int, warps: int, nbytes: int = _BYTES_PER_THREAD) -> int:
    return group_of(chunk, warps, min(nbytes // problem.dtype.itemsize, 64))


def with_split_pass(problem: Selection, config: Config, least: int) -> Config:
    """`config`, but with any maxima taken in a launch of their own, from at `least` so many elements at once."""
    if isinstance(config, Prune) and not config.split:
        config = replace(config, group=_group(problem, config.chunk, 4), split=True)
    if isinstance(config, Prune | Nested):
        return replace(config, group=max(config.group, least // config.chunk))
    return config


def _prune(problem: Selection) -> Prune | None:
    capacity = ceil_pow2(problem.n + problem.max_skew)
    split = _splits(problem, capacity)
    # Split, there are two kernels to compile for each size, so half as many sizes.
    headroom = 2 if split and capacity in (2**14, 2**16) else 1
    capacity *= headroom
    chunk = balanced_chunk(problem, capacity)
    keys = _pruned_keys(problem, capacity, chunk)
    if split:
        warps = max(_warps(problem, keys, 32), clamp(keys // (16 * WARP), 1, 8) if problem.is_latency_bound else 1)
        is_small = problem.rows * capacity * problem.dtype.itemsize <= SMALL_INPUT_BYTES
        group = max(_group(problem, chunk, COPY_WARPS, 32 if is_small else _BYTES_PER_THREAD), 4)
    else:
        if problem.compares_pairs and chunk <= 16 and 4 * problem.k * chunk <= problem.n and keys < most_keys(problem):
            chunk *= 2  # the chosen chunks take half the registers that as many maxima do
            keys = _pruned_keys(problem, capacity, chunk)
        per_thread = 64 if problem.compares_pairs or problem.is_latency_bound else 32
        warps = max(_warps(problem, keys, per_thread), 8 if problem.has_few_waves else 4)
        group = _group(problem, chunk, min(warps, 8))
    config = Prune(chunk, group, headroom, warps, split)
    return config if 2 * problem.k * chunk <= capacity and config.fits(problem) else None


def _pruned_keys(problem: Selection, capacity: int, chunk: int) -> int:
    """`Prune.keys`, for the longest row of that `capacity`."""
    return max(capacity // chunk, ceil_pow2(problem.k) * chunk)


def _splits(problem: Selection, capacity: int) -> bool:
    """Whether one program should not stream a whole row. In few waves, a long row that starts last would run alone."""
    is_one_full_wave = problem.is_latency_bound and 4 * problem.rows >= 7 * problem.multiprocessors
    is_long = problem.has_few_waves and not is_one_full_wave and capacity * problem.dtype.itemsize > 2**19
    is_crowded = _pruned_keys(problem, capacity, balanced_chunk(problem, capacity)) > most_keys(problem)
    return problem.rows <= problem.multiprocessors or is_long or is_crowded or not problem.src.is_contiguous


def _nested(problem: Selection) -> Nested | None:
    chunk = balanced_chunk(problem, ceil_pow2(problem.n))
    return Nested(chunk, _group(problem, chunk, 4)) if 4 * problem.k * chunk <= problem.n else None


def sampling(problem: Selection, size: int, split: bool) -> Sample:
    """Returns a `Sample` of this `size`, with the warps that its candidates need."""
    per_thread = 32 if problem.dtype.itemsize == 8 else 64
    config = Sample(size, group=COPY_WARPS * WARP * per_thread // 2, warps=8, split=split)
    if config.ends_in_radix(problem):
        return config
    streams_side_by_side = not split and problem.rows >= 3 * problem.multiprocessors
    fewest = 4 if streams_side_by_side else MAX_WARPS if split else 8
    # Such rows hide each other's sort, which gains more than further warps for that sort would.
    sized_for = replace(problem, sorted=False) if streams_side_by_side and problem.k <= 2048 else problem
    warps = max(_warps(sized_for, config.capacity(problem), 32), fewest)
    return replace(config, warps=warps, group=config.group if split else min(warps, 8) * WARP * per_thread)


def sampling_windows(problem: Selection) -> Sample | None:
    """A block or a pruning costs much the same for a short window as for a whole row, and sampling far less."""
    n, k, has_starts = problem.n, problem.k, bool(problem.starts or problem.src.starts)
    is_dense = problem.has_windows and n > 8192 and k >= (256 if has_starts else 512) and 4 * k <= n <= 128 * k
    is_slow_otherwise = problem.dtype.itemsize == 4 or (problem.dtype.itemsize == 2 and has_starts)
    has_many_rows = problem.src.is_contiguous and problem.rows >= 3 * problem.multiprocessors
    if problem.sorted or not (is_dense and is_slow_otherwise and has_many_rows):
        return None
    samples = [sampling(problem, size, split=False) for size in (1024, 2048, 4096)]
    config = min(samples, key=lambda each: each.capacity(problem))  # the smallest that needs no longer list
    return replace(config, group=config.group // 2) if config.fits(problem) else None


def _sample(problem: Selection) -> Sample | None:
    if not problem.suits_sampling:
        return None
    if problem.rows >= problem.multiprocessors:
        fused = sampling(problem, 4096, split=False)
        if fused.fits(problem):
            return fused
    config = sampling(problem, 8192 if problem.rows < problem.multiprocessors else 4096, split=True)
    pays = problem.rows * problem.n > 2**21 or not config.ends_in_radix(problem)
    return config if pays and config.fits(problem) else None


def radix_segments(problem: Selection, waves: int) -> int:
    """The segments a row that give each multiprocessor so many programs."""
    return clamp(ceil_div(waves * problem.multiprocessors, problem.rows), 1, 512)


def _radix(problem: Selection) -> Radix:
    is_small = problem.rows * problem.n <= 2**23
    segments = radix_segments(problem, 4 if is_small else 32)
    return Radix(max(segments, ceil_div(problem.n, 2**30)), warps=8 if is_small or problem.rows < 4 else 4)
