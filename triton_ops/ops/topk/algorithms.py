"""The launches of the algorithms that select by themselves: Tile, Block, Cluster, Prune, Sample and Radix."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from triton_ops.core import gpu
from triton_ops.core.compilation import TRITON_DTYPES
from triton_ops.core.gpu import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import COPY_WARPS, Buffer, Scratch, Step, launch
from triton_ops.core.tensors import packed_rows
from triton_ops.device.bucket_search import TABLE_BYTES
from triton_ops.device.histogram import BUCKETS
from triton_ops.device.radix import GRAIN, OWN_KEYS, TALLY_SIZE
from triton_ops.ops.common.clear import clear_step
from triton_ops.ops.common.smem import smem_of
from triton_ops.ops.topk.arguments import MOST_SHARED_BYTES, TopkBuffers, common_arguments, smem_arguments
from triton_ops.ops.topk.configs import Block, Cluster, Nested, Prune, Radix, Sample, Tile
from triton_ops.ops.topk.kernels.block import block_kernel
from triton_ops.ops.topk.kernels.cluster import cluster_kernel
from triton_ops.ops.topk.kernels.listing import SUPERBLOCK, list_kernel, mark_kernel, threshold_kernel
from triton_ops.ops.topk.kernels.maxima import maxima_across_kernel, maxima_along_kernel
from triton_ops.ops.topk.kernels.prune import prune_kernel
from triton_ops.ops.topk.kernels.radix import radix_collect_kernel, radix_count_kernel
from triton_ops.ops.topk.kernels.sample import ListLayout, sample_kernel
from triton_ops.ops.topk.kernels.tile import tile_kernel
from triton_ops.ops.topk.problem import Selection

_BITMASK_WIDTH = 32  # items in a bitmask, and so the least that a block may hold


def tile_steps(problem: Selection, config: Tile, buffers: TopkBuffers) -> list[Step]:
    common = common_arguments(problem, buffers, BLOCK=ceil_pow2(problem.n), POSITIONS=ceil_pow2(problem.k))
    programs = ceil_div(problem.rows, config.rows)
    side = problem.side_by_side if config.rows >= problem.side_by_side and not buffers.partials_ptr else 1
    common |= {"ROWS": config.rows, "SPAN": config.span, "SIDE": side, "CHUNK": min(Tile.chunk(problem), config.span)}
    return [launch(tile_kernel, programs, config.warps, common)]


def _lanes(problem: Selection, block: int, warps: int) -> dict[str, int]:
    """Four lanes a winner make the bound tight, and two do for a list of 2 k. One a thread costs no more than fewer."""
    k, threads = ceil_pow2(problem.k), WARP * warps
    lanes = 2 * k if problem.most_listed > k > threads else 4 * k
    return {"BLOCK": block, "LANES": min(max(lanes, threads), block)}


def _block_registers(problem: Selection, per_thread: int, warps: int) -> int | None:
    """ptxas would take up to half as many again, so that fewer programs fit, which costs 10 to 35%."""
    if problem.dtype.itemsize == 2 and not problem.sorted and warps >= 4:
        return {64: 64, 128: 96 if problem.compares_pairs else None}.get(per_thread)
    if problem.dtype.itemsize != 4 or warps == MAX_WARPS or problem.most_listed > 4 * WARP * warps:
        return None
    return {64: 128, 128: 168}.get(per_thread)


def block_steps(problem: Selection, config: Block, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    block, threads = max(ceil_pow2(problem.n), _BITMASK_WIDTH), WARP * config.warps
    smem: dict[str, Any] = {"smem_fallback_ptr": None, "SMEM_BYTES": None, "BUCKETS": None, "WIDTH": block}
    if problem.lists_only_winners:
        smem = smem_arguments(problem, WARP, config.warps, scratch, least=2 * ceil_pow2(problem.k))
        smem["WIDTH"] = max(ceil_pow2(problem.k), threads)
    elif not (problem.sorts_by_network and problem.most_listed >= block):
        smem = smem_arguments(problem, problem.most_listed, config.warps, scratch)
    is_listed = bool(smem["SMEM_BYTES"]) and smem["WIDTH"] < block
    if problem.sorted and not is_listed:
        buffers = buffers._replace(input_ptr=replace(buffers.input_ptr, alignment=0))  # see `Scratch.take`
    common = common_arguments(problem, buffers, **_lanes(problem, block, config.warps), **smem)
    common["ONLY_WINNERS"] = problem.lists_only_winners
    limit = None if problem.lists_only_winners else _block_registers(problem, block // threads, config.warps)
    return [launch(block_kernel, problem.rows, config.warps, common, max_registers=limit)]


def cluster_steps(problem: Selection, config: Cluster, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    block = config.block(problem)
    width = min(block, ceil_pow2(problem.k))
    smem = smem_of(TABLE_BYTES.value + 2 * width, problem.rows, scratch)
    common = common_arguments(problem, buffers, **smem, BLOCK=block, WIDTH=width, CLUSTER=config.members)
    registers = 64 if block <= 32 * WARP * config.warps else None  # so that the next call fits beside this one
    return [launch(cluster_kernel, problem.rows, config.warps, common, max_registers=registers)]


def take_maxima(problem: Selection, chunk: int, scratch: Scratch) -> Buffer:
    return scratch.take(problem.key_dtype, problem.rows * problem.chunks(chunk))


def maxima_step(problem: Selection, config: Prune | Nested, buffers: TopkBuffers, maxima: Buffer) -> Step:
    chunks = problem.chunks(config.chunk)
    common = common_arguments(problem, buffers, maxima_ptr=maxima, chunks=chunks, CHUNK=config.chunk)
    if not problem.src.lie_across:
        programs = problem.rows * ceil_div(chunks, config.group)
        return launch(maxima_along_kernel, programs, COPY_WARPS, common, GROUP=config.group)
    rows = min(ceil_pow2(problem.rows), 2 * WARP)
    group = COPY_WARPS * WARP * problem.side_by_side // rows
    programs = ceil_div(problem.rows, rows) * ceil_div(chunks, group)
    return launch(maxima_across_kernel, programs, COPY_WARPS, common, GROUP=group, ROWS=rows, SIDE=problem.side_by_side)


def _prune_registers(problem: Selection, config: Prune, width: int) -> int | None:
    """Unless enough programs fit on a multiprocessor, no other row's loads hide one's selection."""
    threads = WARP * config.warps
    if problem.dtype.itemsize == 8:
        return None
    if problem.lengths and config.warps == MAX_WARPS:
        return 64
    if config.split or config.keys(problem) > 64 * threads:
        return None
    if problem.is_latency_bound:
        return 128
    return 64 if config.keys(problem) <= 32 * threads and width <= 2 * threads else None


def prune_steps(problem: Selection, config: Prune, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    chosen = max(ceil_pow2(problem.k), _BITMASK_WIDTH // config.chunk, 8)
    maxima = take_maxima(problem, config.chunk, scratch) if config.split else None
    block = max(config.block(problem), _BITMASK_WIDTH)
    smem = smem_arguments(problem, problem.most_listed, config.warps, scratch, reserved=2 * chosen)
    common = common_arguments(problem, buffers, maxima_ptr=maxima, **smem)
    common |= _lanes(problem, block, config.warps)
    common |= {"chunks": problem.chunks(config.chunk), "CHUNK": config.chunk, "CHOSEN": chosen}
    limit = _prune_registers(problem, config, smem["WIDTH"])
    group = None if config.split else min(config.group, block)
    step = launch(prune_kernel, problem.rows, config.warps, common, max_registers=limit, GROUP=group)
    return [maxima_step(problem, config, buffers, maxima), step] if maxima else [step]


class _Lists(NamedTuple):
    """Each row's candidates. See `kernels/threshold.py`."""

    columns_ptr: Buffer | None = None
    candidates_ptr: Buffer | None = None
    totals_ptr: Buffer | None = None
    capacity: int = 0


_WHOLE_ROWS = _Lists()


def sample_steps(problem: Selection, config: Sample, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    # Unless each thread loads a whole vector, Triton 3.6 may pick a layout whose reductions it gets wrong.
    config = replace(
        config, group=max(config.group, WARP * (COPY_WARPS if config.split else config.warps) * problem.vector)
    )
    rows, capacity = problem.rows, config.capacity(problem)
    column_dtype = torch.int32 if config.split else problem.column_dtype
    list_bytes = capacity * (problem.dtype.itemsize + column_dtype.itemsize) + 2 * ceil_pow2(problem.k)
    in_smem = gpu.HAS_INLINE_SMEM and not (config.split or problem.sorted) and list_bytes <= MOST_SHARED_BYTES
    vectors = not (config.split or in_smem) and (problem.sorted_width or 0) < capacity
    columns, candidates = (
        None if in_smem else scratch.take(dtype, rows * capacity, vectors) for dtype in (column_dtype, problem.dtype)
    )
    lists = _Lists(columns, candidates, scratch.take(torch.int32, rows) if config.split else None, capacity)
    # The launches of a split one load vectors from any row, so one compilation serves every alignment.
    reading = {"src": problem.src.as_unaligned(), "input_ptr": replace(buffers.input_ptr, alignment=0)}
    given = lists._asdict() | (reading if config.split else {})
    listing = _listing(problem, config, common_arguments(problem, buffers, **given), scratch) if config.split else []
    if config.ends_in_radix(problem):
        # More segments than a list needs, for the rare row that has none.
        radix = Radix(clamp(2 * problem.multiprocessors // rows, 1, 256), config.warps)
        return listing + radix_steps(problem, radix, buffers, scratch, lists)

    items = ceil_pow2(problem.k) if in_smem else capacity  # see `_append`
    smem = smem_arguments(problem, problem.sorted_width or WARP, config.warps, scratch, least=2 * items)
    listed = packed_rows(rows, capacity, problem.vector if vectors else 1)
    layout = ListLayout(capacity, TRITON_DTYPES[problem.dtype], tl.uint16 if column_dtype.itemsize == 2 else tl.uint32)
    common = common_arguments(problem, buffers, **given, **smem, lists=listed, LIST=layout, RUN=config.run)
    common["SAMPLE"] = None if config.split else config.size
    group = config.group
    if config.split:  # if it were the capacity, Triton would lay the list out as a row's vectors, at great cost
        group = WARP * config.warps * (8 if capacity == 16 * WARP * config.warps else 16)
    limit = _sample_registers(problem, config)
    selecting = launch(sample_kernel, rows, config.warps, common, max_registers=limit, GROUP=group)
    return [*listing, selecting]


def _sample_registers(problem: Selection, config: Sample) -> int | None:
    """ptxas may spend 240 on the paths for a bad threshold."""
    threads = WARP * config.warps
    if config.split or problem.dtype.itemsize == 8 or config.warps < 4:
        return None
    is_light = max(config.capacity(problem), config.group) <= 32 * threads
    return 80 if is_light and not problem.sorted and config.warps < MAX_WARPS else 128


def _listing(problem: Selection, config: Sample, common: dict[str, Any], scratch: Scratch) -> list[Step]:
    rows, extent, superblock = problem.rows, problem.n + problem.max_skew, SUPERBLOCK.value
    # Short segments fill the GPU and share out a sorted row's candidates. Long ones add up fewer counts.
    segment = max(
        clamp(ceil_pow2(rows * problem.n) // 2048, 4096, 16384), ceil_pow2(extent) // superblock**2, config.group
    )
    segments = ceil_div(extent, segment)
    superblocks, per_segment = ceil_div(segments, superblock), segment // 32
    thresholds = scratch.take(problem.key_dtype, rows)
    bitmasks = scratch.take(torch.uint32, rows * segments * per_segment)
    cuts, counts, superblock_counts = (scratch.take(torch.int32, rows * each) for each in (1, segments, superblocks))
    common |= {"thresholds_ptr": thresholds, "cuts_ptr": cuts, "bitmasks_ptr": bitmasks}
    common |= {"counts_ptr": counts, "superblock_counts_ptr": superblock_counts, "segments": segments}
    warps = clamp(config.size // (32 * WARP), 1, MAX_WARPS)
    listing_programs = rows * superblocks * min(segments, superblock)
    guessing = launch(
        threshold_kernel, rows, warps, common, superblocks=superblocks, SAMPLE=config.size, RUN=config.run
    )
    return [
        guessing,
        launch(mark_kernel, rows * segments, COPY_WARPS, common, groups=segment // config.group, GROUP=config.group),
        launch(list_kernel, listing_programs, COPY_WARPS, common, BITMASKS=per_segment, STEP=2 * per_segment),
    ]


def radix_steps(
    problem: Selection, config: Radix, buffers: TopkBuffers, scratch: Scratch, lists: _Lists = _WHOLE_ROWS
) -> list[Step]:
    steps, common = tallying_steps(problem, config, buffers, scratch, lists)
    programs, threads = problem.rows * common["segments"], WARP * config.warps
    return [*steps, launch(radix_collect_kernel, programs, config.warps, common, STEP=8 * threads)]


def tallying_steps(
    problem: Selection,
    config: Radix,
    buffers: TopkBuffers,
    scratch: Scratch,
    lists: _Lists = _WHOLE_ROWS,
    ranks: Buffer | None = None,
    notes_nans: bool = False,
) -> tuple[list[Step], dict[str, Any]]:
    """The launches that find the k-th key, or that of each row's own rank, and the arguments for what follows them."""
    threads, width = WARP * config.warps, problem.dtype.itemsize
    block = threads * (16 if lists.totals_ptr or width == 8 or not problem.src.is_aligned else 32)
    segments = min(
        config.segments, ceil_div(problem.n, 32768 if problem.has_scratch_limit and not ranks else GRAIN.value)
    )
    programs, counters = problem.rows * segments, problem.rows * width * BUCKETS.value
    own = scratch.take(torch.uint64 if width == 8 else torch.uint32, programs * OWN_KEYS.value)
    tallies = scratch.take(torch.int32, programs * TALLY_SIZE.value)
    row_tallies = scratch.take(torch.int32 if problem.n < 2**31 else torch.int64, counters + problem.rows * notes_nans)
    common = common_arguments(problem, buffers, **lists._asdict(), own_ptr=own, tallies_ptr=tallies, segments=segments)
    common |= {"row_tallies_ptr": row_tallies, "SEGMENTS": max(ceil_pow2(config.segments), 128), "BLOCK": block}
    common |= {"ranks_ptr": ranks, "nans_ptr": row_tallies.after(counters) if notes_nans else None}
    first, *others = reversed(range(width))
    return [
        clear_step(row_tallies, row_tallies.numel),
        launch(radix_count_kernel, programs, config.warps, common, byte=first),
        *(launch(radix_count_kernel, programs, config.warps, common, byte=byte, nans_ptr=None) for byte in others),
    ], common
