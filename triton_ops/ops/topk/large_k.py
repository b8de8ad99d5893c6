"""The launches of the algorithms for a large k."""

from dataclasses import replace
from typing import NamedTuple

import torch

from triton_ops.kernels.histogram import BINS
from triton_ops.kernels.topk.listing import BAND, bar_kernel, list_kernel, mark_kernel
from triton_ops.kernels.topk.radix import (
    GRAIN,
    OWN_KEYS,
    TALLY_SIZE,
    clear_kernel,
    radix_collect_kernel,
    radix_count_kernel,
)
from triton_ops.kernels.topk.sample import sample_kernel
from triton_ops.ops.topk.configs import Problem, Radix, Sample
from triton_ops.ops.topk.operands import COPY_BLOCK, COPY_WARPS, Operands, lengths_of
from triton_ops.runtime.device import MAX_WARPS, WARP
from triton_ops.runtime.integers import ceil_div, ceil_pow2, clamp
from triton_ops.runtime.plan import Buffer, Scratch, Step, launch
from triton_ops.runtime.rows import packed_rows


class _Lists(NamedTuple):
    """Each row's candidates. See `kernels/topk/bar.py`."""

    columns: Buffer | None = None
    candidates: Buffer | None = None
    totals: Buffer | None = None
    capacity: int = 0


_WHOLE_ROWS = _Lists()


def sample_steps(problem: Problem, config: Sample, operands: Operands, scratch: Scratch) -> list[Step]:
    rows, capacity = problem.rows, config.capacity(problem)
    vectors = not config.split and (problem.network or 0) < capacity
    column_dtype = torch.int32 if config.split else problem.column_dtype
    columns, candidates = (scratch.take(dtype, rows * capacity, vectors) for dtype in (column_dtype, problem.dtype))
    lists = _Lists(columns, candidates, scratch.take(torch.int32, rows) if config.split else None, capacity)
    listing = _listing(problem, config, operands, lists, scratch) if config.split else []
    if config.ends_in_radix(problem):
        # More segments than a list needs, for the rare row that has none.
        radix = Radix(clamp(2 * problem.multiprocessors // rows, 1, 256), config.warps)
        return listing + radix_steps(problem, radix, operands, scratch, lists)

    threads, width = WARP * config.warps, problem.network and min(problem.network, capacity)
    slots = scratch.take(torch.uint16, rows * width, vectors=False) if width else None
    listed = packed_rows(rows, capacity, problem.vector if vectors else 1)
    selecting = launch(
        sample_kernel,
        rows,
        config.warps,
        *(*operands[:3], candidates, columns, lists.totals, slots, operands.lengths),
        *(problem.src, lengths_of(problem), listed, problem.dst),
        ORDER=problem.order,
        SAMPLE=None if config.split else config.size,
        RUN=config.run,
        GROUP=16 * threads if config.split else config.group,
        CAPACITY=capacity,
        STEP=min(capacity, (8 if config.split else 4) * threads),
        WIDTH=width,
    )
    if not config.split and problem.dtype.itemsize <= 4 and config.warps >= 4:
        selecting = replace(selecting, max_registers=128)  # ptxas may spend 240 on the paths for a bad bar
    return [*listing, selecting]


def _listing(problem: Problem, config: Sample, operands: Operands, lists: _Lists, scratch: Scratch) -> list[Step]:
    rows, extent, limits, band = problem.rows, problem.n + problem.max_skew, (problem.k, lists.capacity), BAND.value
    # Short segments fill the GPU and share out a sorted row's candidates. Long ones add up fewer counts.
    segment = max(clamp(ceil_pow2(rows * problem.n) // 2048, 4096, 16384), ceil_pow2(extent) // band**2, config.group)
    segments = ceil_div(extent, segment)
    bands, words_in_segment = ceil_div(segments, band), segment // 32
    bars, words = scratch.take(problem.key_dtype, rows), scratch.take(torch.uint32, rows * segments * words_in_segment)
    cuts, counts, band_counts = (scratch.take(torch.int32, rows * each) for each in (1, segments, bands))
    source, marks = (operands.lengths, problem.src, lengths_of(problem)), (words, counts, band_counts)
    guessing = (operands.input, bars, cuts, band_counts, *source, *limits, bands)
    marking = (operands.input, bars, cuts, *marks, *source, segments, segment // config.group)
    listing = (operands.input, *marks, lists.candidates, lists.columns, lists.totals, problem.src, *limits, segments)
    bar_warps = clamp(config.size // (32 * WARP), 1, MAX_WARPS)
    sizes = {"WORDS": words_in_segment, "STEP": 2 * words_in_segment}
    return [
        launch(bar_kernel, rows, bar_warps, *guessing, ORDER=problem.order, SAMPLE=config.size, RUN=config.run),
        launch(mark_kernel, rows * segments, COPY_WARPS, *marking, ORDER=problem.order, GROUP=config.group),
        launch(list_kernel, rows * bands * min(segments, band), COPY_WARPS, *listing, **sizes),
    ]


def radix_steps(
    problem: Problem, config: Radix, operands: Operands, scratch: Scratch, lists: _Lists = _WHOLE_ROWS
) -> list[Step]:
    threads, width = WARP * config.warps, problem.dtype.itemsize
    block = threads * (16 if lists.totals or width == 8 or not problem.src.is_aligned else 32)
    segments = min(config.segments, ceil_div(problem.n, 32768 if problem.has_scratch_limit else GRAIN.value))
    programs, counters = problem.rows * segments, problem.rows * width * BINS.value
    own = scratch.take(torch.uint64 if width == 8 else torch.uint32, programs * OWN_KEYS.value)
    tallies = scratch.take(torch.int32, programs * TALLY_SIZE.value)
    row_tallies = scratch.take(torch.int32 if problem.n < 2**31 else torch.int64, counters)
    source = (lists.candidates, lists.totals, operands.lengths, problem.src, lengths_of(problem))
    count = (operands.input, own, tallies, row_tallies, *source, problem.k, lists.capacity, segments)
    collect = (*operands[:3], own, tallies, row_tallies, lists.columns, *source, problem.dst, lists.capacity, segments)
    sizes = {"SEGMENTS": max(ceil_pow2(config.segments), 128), "STEP": 8 * threads}
    return [
        launch(clear_kernel, ceil_div(counters, COPY_BLOCK), COPY_WARPS, row_tallies, counters, BLOCK=COPY_BLOCK),
        *(
            launch(radix_count_kernel, programs, config.warps, *count, byte, ORDER=problem.order, BLOCK=block)
            for byte in reversed(range(width))
        ),
        launch(radix_collect_kernel, programs, config.warps, *collect, ORDER=problem.order, **sizes),
    ]
