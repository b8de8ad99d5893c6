"""Turns a problem of ranks and a config into launches."""

from typing import Any, NamedTuple

import torch

from triton_ops.core.device import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import Buffer, Scratch, Step, launch
from triton_ops.core.rows import VECTOR_BYTES, packed_rows
from triton_ops.kernels.thresholds.band import agree_kernel, band_kernel, bounds_kernel, draw_kernel, pick_kernel
from triton_ops.kernels.thresholds.in_registers import planes_kernel
from triton_ops.kernels.thresholds.listing import RECORD
from triton_ops.kernels.thresholds.locate import locate_kernel
from triton_ops.kernels.thresholds.planes import MOST_KEYS
from triton_ops.kernels.thresholds.ranks import every_rank_kernel
from triton_ops.ops.thresholds.configs import MOST_ENTRIES, Band, Config, Planes, Ranks, warps_for
from triton_ops.ops.topk.configs import Radix, Selection
from triton_ops.ops.topk.large_k import tallying_steps
from triton_ops.ops.topk.operands import COPY_BLOCK, COPY_WARPS, TopkBuffers


class RankBuffers(NamedTuple):
    """Under the names of the kernels' parameters."""

    input_ptr: Buffer
    ks_ptr: Buffer | None
    values_ptr: Buffer | None
    indices_ptr: Buffer


def rank_steps(problem: Ranks, config: Config, buffers: RankBuffers, scratch: Scratch, unset: int = 0) -> list[Step]:
    """They may overlap each other, but not a launch that writes the input.

    A row whose own rank is 0 or less takes the rank `unset`, which is clamped to the row as any other is.
    """
    common = {**buffers._asdict(), "k": problem.k or unset, "src": problem.src, "ks": problem.ks, "dst": problem.dst}
    common |= {"ORDER": problem.order, "PAIR": problem.pair, "NAN_WINS": problem.nan_wins}
    if isinstance(config, Planes):
        return [_planes(problem, config, common)]
    if isinstance(config, Band):
        return _band(problem, config, common, scratch)
    return _radix(problem, config, common, scratch)


def scratch_bytes(problem: Ranks, config: Config) -> int:
    unplaced, scratch = Buffer(problem.dtype), Scratch()
    rank_steps(problem, config, RankBuffers(unplaced, unplaced, unplaced, unplaced), scratch)
    return scratch.nbytes


def _planes(problem: Ranks, config: Planes, common: dict[str, Any]) -> Step:
    bands = ceil_div(problem.rows, config.rows)
    grid = bands, clamp(16 * problem.multiprocessors // (bands * config.warps), 1, problem.groups)
    sizes = {"ROWS": config.rows, "WORDS": config.words(problem), "ACROSS": problem.src.lie_across}
    is_alone = config.rows == 1 and config.words(problem) == MOST_KEYS // 32 and problem.src.is_aligned
    return launch(planes_kernel, grid, config.warps, common | sizes, AHEAD=is_alone * problem.multiprocessors)


def _band(problem: Ranks, config: Band, common: dict[str, Any], scratch: Scratch) -> list[Step]:
    """Each step after the first narrows the list of the one before."""
    rows, groups, share = problem.rows, problem.groups, problem.share
    extent = problem.n + (problem.src.kind == "unaligned") * VECTOR_BYTES
    reading = common | {"source_ptr": common["input_ptr"], "earlier_ptr": None}
    steps: list[Step] = []
    while True:
        capacity, sampled, bands = config.capacity(extent, share), rows * config.samples * config.sample, rows * groups
        records = scratch.take(torch.int64, bands * RECORD.value)
        proposals = records if config.samples == 1 else scratch.take(torch.int64, records.numel * config.samples)
        lists = scratch.take(torch.uint64, max(bands * capacity, sampled))  # the samples are there until the pass
        reading |= {"samples_ptr": lists, "proposals_ptr": proposals, "records_ptr": records, "lists_ptr": lists}
        reading |= {"groups": groups, "capacity": capacity, "blocks": (blocks := ceil_div(extent, config.block))}
        reading |= {"SAMPLES": config.samples, "SAMPLE": config.sample, "RUN": config.run, "SHARED": groups > 1}
        steps += [
            launch(draw_kernel, sampled // COPY_BLOCK, COPY_WARPS, reading, BLOCK=COPY_BLOCK),
            launch(bounds_kernel, bands * config.samples, warps_for(config.sample), reading),
            *[launch(agree_kernel, bands, COPY_WARPS, reading)] * (config.samples > 1),
            launch(band_kernel, rows * blocks, config.warps, reading, BLOCK=config.block),
        ]
        common = {"first_records_ptr": records} | common
        listed = packed_rows(bands, capacity, vector=2)
        if capacity <= MOST_ENTRIES:
            least = 1024 if problem.n < 2**18 else 4096  # a long row that is read again needs the warps
            block = max(ceil_pow2(capacity), least)
            last = {"records_ptr": records, "lists_ptr": lists, "lists": listed, "BLOCK": block}
            return [*steps, launch(pick_kernel, bands, warps_for(block), common | last)]
        reading |= {"source_ptr": lists, "earlier_ptr": records, "src": listed, "NAN_WINS": False}
        config, rows, groups, share, extent = _for_a_list(capacity), bands, 1, 0.5, capacity


def _for_a_list(length: int) -> Band:
    """The smallest sample that leaves what one program holds, or else the largest."""
    bands = [Band(1, sample, 1, 32 * WARP * COPY_WARPS, COPY_WARPS) for sample in (4096, 8192, MOST_ENTRIES)]
    return next((each for each in bands if each.capacity(length) <= MOST_ENTRIES), bands[-1])


def _radix(problem: Ranks, config: Radix, common: dict[str, Any], scratch: Scratch) -> list[Step]:
    """Each result counts as a row of its own. Those of one row run side by side, and share its reads in the cache."""
    src, results = problem.src, problem.rows * problem.dst.length
    repeated = src._replace(total=results, sizes=(problem.dst.length, *src.sizes), strides=(0, *src.strides))
    selection = Selection(
        problem.dtype, repeated, packed_rows(results, 1), problem.order, False, problem.multiprocessors
    )
    ranks = scratch.take(torch.int32 if problem.n < 2**31 else torch.int64, results, vectors=False)
    buffers = TopkBuffers(common["input_ptr"], common["values_ptr"], common["indices_ptr"])
    steps, tallies = tallying_steps(selection, config, buffers, scratch, ranks=ranks, notes_nans=problem.nan_wins)
    return [
        launch(every_rank_kernel, ceil_div(results, COPY_BLOCK), COPY_WARPS, common, ranks_ptr=ranks, BLOCK=COPY_BLOCK),
        *steps,
        launch(locate_kernel, results, MAX_WARPS if selection.is_latency_bound else config.warps, tallies | common),
    ]
