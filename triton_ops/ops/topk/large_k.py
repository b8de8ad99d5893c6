"""The launches of the algorithms for a large k."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from triton_ops.core.device import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import Buffer, Scratch, Step, launch
from triton_ops.core.rows import packed_rows
from triton_ops.kernels.histogram import BUCKETS
from triton_ops.kernels.topk.listing import BAND, list_kernel, mark_kernel, threshold_kernel
from triton_ops.kernels.topk.radix import (
    GRAIN,
    OWN_KEYS,
    TALLY_SIZE,
    clear_kernel,
    radix_collect_kernel,
    radix_count_kernel,
)
from triton_ops.kernels.topk.sample import sample_kernel
from triton_ops.ops.topk.configs import Radix, Sample, Selection
from triton_ops.ops.topk.operands import COPY_BLOCK, COPY_WARPS, TopkBuffers, common_arguments, room_arguments


class _Lists(NamedTuple):
    """Each row's candidates. See `kernels/topk/threshold.py`."""

    columns_ptr: Buffer | None = None
    candidates_ptr: Buffer | None = None
    totals_ptr: Buffer | None = None
    capacity: int = 0


_WHOLE_ROWS = _Lists()


def sample_steps(problem: Selection, config: Sample, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    rows, capacity = problem.rows, config.capacity(problem)
    vectors = not config.split and (problem.sorted_width or 0) < capacity
    column_dtype = torch.int32 if config.split else problem.column_dtype
    columns, candidates = (scratch.take(dtype, rows * capacity, vectors) for dtype in (column_dtype, problem.dtype))
    lists = _Lists(columns, candidates, scratch.take(torch.int32, rows) if config.split else None, capacity)
    # The launches of a split one load vectors from any row, so one compilation serves every alignment.
    reading = {"src": problem.src.as_unaligned(), "input_ptr": replace(buffers.input_ptr, alignment=0)}
    given = lists._asdict() | (reading if config.split else {})
    listing = _listing(problem, config, common_arguments(problem, buffers, **given), scratch) if config.split else []
    if config.ends_in_radix(problem):
        # More segments than a list needs, for the rare row that has none.
        radix = Radix(clamp(2 * problem.multiprocessors // rows, 1, 256), config.warps)
        return listing + radix_steps(problem, radix, buffers, scratch, lists)

    room = room_arguments(problem, problem.sorted_width or WARP, config.warps, scratch, least=2 * capacity)
    listed = packed_rows(rows, capacity, problem.vector if vectors else 1)
    common = common_arguments(problem, buffers, **given, **room, lists=listed)
    common |= {"SAMPLE": None if config.split else config.size, "RUN": config.run, "CAPACITY": capacity}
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
    rows, extent, band = problem.rows, problem.n + problem.max_skew, BAND.value
    # Short segments fill the GPU and share out a sorted row's candidates. Long ones add up fewer counts.
    segment = max(clamp(ceil_pow2(rows * problem.n) // 2048, 4096, 16384), ceil_pow2(extent) // band**2, config.group)
    segments = ceil_div(extent, segment)
    bands, words_in_segment = ceil_div(segments, band), segment // 32
    thresholds, words = (
        scratch.take(problem.key_dtype, rows),
        scratch.take(torch.uint32, rows * segments * words_in_segment),
    )
    cuts, counts, band_counts = (scratch.take(torch.int32, rows * each) for each in (1, segments, bands))
    common |= {"thresholds_ptr": thresholds, "cuts_ptr": cuts}
    common |= {"words_ptr": words, "counts_ptr": counts, "band_counts_ptr": band_counts, "segments": segments}
    guessing_warps, listing_programs = (
        clamp(config.size // (32 * WARP), 1, MAX_WARPS),
        rows * bands * min(segments, band),
    )
    return [
        launch(threshold_kernel, rows, guessing_warps, common, bands=bands, SAMPLE=config.size, RUN=config.run),
        launch(mark_kernel, rows * segments, COPY_WARPS, common, groups=segment // config.group, GROUP=config.group),
        launch(list_kernel, listing_programs, COPY_WARPS, common, WORDS=words_in_segment, STEP=2 * words_in_segment),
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
    cleared, (first, *others) = row_tallies.numel, reversed(range(width))
    clearing = {"counters_ptr": row_tallies, "total": cleared, "BLOCK": COPY_BLOCK}
    return [
        launch(clear_kernel, ceil_div(cleared, COPY_BLOCK), COPY_WARPS, clearing),
        launch(radix_count_kernel, programs, config.warps, common, byte=first),
        *(launch(radix_count_kernel, programs, config.warps, common, byte=byte, nans_ptr=None) for byte in others),
    ], common
