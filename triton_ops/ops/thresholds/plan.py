"""Turns a problem of ranks or of top-p, and a config, into launches."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from triton_ops.core.gpu import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import COPY_BLOCK, COPY_WARPS, Buffer, Scratch, Step, launch
from triton_ops.core.tensors import VECTOR_BYTES, packed_rows
from triton_ops.ops.thresholds import configs
from triton_ops.ops.thresholds.configs import Band, Banded, Nucleus, Planes, Ranks, RanksConfig, TopPConfig
from triton_ops.ops.thresholds.kernels import mass_band
from triton_ops.ops.thresholds.kernels.band import agree_kernel, band_kernel, bounds_kernel, draw_kernel, pick_kernel
from triton_ops.ops.thresholds.kernels.bit_planes import MOST_KEYS, bit_planes_kernel
from triton_ops.ops.thresholds.kernels.listing import RECORD
from triton_ops.ops.thresholds.kernels.locate import locate_kernel
from triton_ops.ops.thresholds.kernels.ranks import every_rank_kernel
from triton_ops.ops.thresholds.kernels.top_p import top_p_kernel
from triton_ops.ops.topk.algorithms import tallying_steps
from triton_ops.ops.topk.arguments import TopkBuffers
from triton_ops.ops.topk.configs import Radix
from triton_ops.ops.topk.problem import Selection


class RankBuffers(NamedTuple):
    """The pointers of a search for ranks, under the names of the kernels' parameters."""

    input_ptr: Buffer
    ks_ptr: Buffer | None
    values_ptr: Buffer | None
    indices_ptr: Buffer


def rank_steps(
    problem: Ranks, config: RanksConfig, buffers: RankBuffers, scratch: Scratch, unset: int = 0
) -> list[Step]:
    """Returns launches that may follow each other with PDL, but not a launch that writes the input.

    A row whose own rank is 0 or less takes the rank `unset`, which is clamped to the row as any other is.
    """
    common = {**buffers._asdict(), "k": problem.k or unset, "src": problem.src, "ks": problem.ks, "dst": problem.dst}
    common |= {"ORDER": problem.order, "PAIR": problem.pair, "NAN_WINS": problem.nan_wins}
    if isinstance(config, Planes):
        return [_planes(problem, config, common)]
    if isinstance(config, Band):
        return _band(problem, config, common, scratch)
    return _radix(problem, config, common, scratch)


def scratch_bytes(problem: Ranks, config: RanksConfig) -> int:
    unplaced, scratch = Buffer(problem.dtype), Scratch()
    rank_steps(problem, config, RankBuffers(unplaced, unplaced, unplaced, unplaced), scratch)
    return scratch.nbytes


def _planes(problem: Ranks, config: Planes, common: dict[str, Any]) -> Step:
    row_tiles = ceil_div(problem.rows, config.rows)
    grid = row_tiles, clamp(16 * problem.multiprocessors // (row_tiles * config.warps), 1, problem.groups)
    sizes = {"ROWS": config.rows, "BITMASKS": config.bitmasks(problem), "ACROSS": problem.src.lie_across}
    is_alone = config.rows == 1 and config.bitmasks(problem) == MOST_KEYS // 32 and problem.src.is_aligned
    return launch(bit_planes_kernel, grid, config.warps, common | sizes, AHEAD=is_alone * problem.multiprocessors)


def _band(problem: Ranks, first: Band, common: dict[str, Any], scratch: Scratch) -> list[Step]:
    reading, steps = common | {"source_ptr": common["input_ptr"], "earlier_ptr": None}, list[Step]()
    for config, rows, groups, blocks, capacity, records, proposals, lists in first.passes(problem, scratch):
        bands, sampled = rows * groups, rows * config.samples * config.sample
        reading |= {"samples_ptr": lists, "proposals_ptr": proposals, "records_ptr": records, "lists_ptr": lists}
        reading |= {"groups": groups, "capacity": capacity, "blocks": blocks}
        reading |= {"SAMPLES": config.samples, "SAMPLE": config.sample, "RUN": config.run, "SHARED": groups > 1}
        steps += [
            launch(draw_kernel, sampled // COPY_BLOCK, COPY_WARPS, reading, BLOCK=COPY_BLOCK),
            launch(bounds_kernel, bands * config.samples, configs.warps_for(config.sample), reading),
            *[launch(agree_kernel, bands, COPY_WARPS, reading)] * (config.samples > 1),
            launch(band_kernel, rows * blocks, config.warps, reading, BLOCK=config.block),
        ]
        common, listed = {"first_records_ptr": records} | common, packed_rows(bands, capacity, vector=2)
        reading |= {"source_ptr": lists, "earlier_ptr": records, "src": listed, "NAN_WINS": False}
    block = max(ceil_pow2(capacity), 1024 if problem.n < 2**18 else 4096)  # a long row that is read again needs warps
    last = {"records_ptr": records, "lists_ptr": lists, "lists": listed, "BLOCK": block}
    return [*steps, launch(pick_kernel, bands, configs.warps_for(block), common | last)]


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


_BYTES_PER_THREAD = 128
_WIDENING = 1.5  # where the masses in a sample differ, its band is wider than that of a rank


def cut_steps(problem: Nucleus, config: TopPConfig, given: dict[str, Any], scratch: Scratch) -> list[Step]:
    """Returns the launches that find the cuts of a top-p in contiguous rows. The first must run without PDL.

    `given` has the kernels' arguments that come from the call.
    """
    rows = problem.src.total
    narrow = {"logits_ptr": replace(given["logits_ptr"], alignment=0)}  # see `by_thread`
    if not isinstance(config, Banded):
        unbanded = {"records_ptr": None, "lists_ptr": None, "capacity": 0, "BLOCK": config.held}
        return [launch(top_p_kernel, rows, config.warps, given | unbanded | narrow)]
    extent = problem.n + (not given["src"].is_aligned) * VECTOR_BYTES
    capacity = configs.band_capacity(int(problem.n * _WIDENING), config.sample, config.run)
    peak_block = COPY_WARPS * WARP * _BYTES_PER_THREAD // problem.dtype.itemsize // (1 + problem.is_latency_bound)
    peak_blocks, blocks = ceil_div(extent, peak_block), ceil_div(extent, config.block)
    common = given | {
        "samples_ptr": scratch.take(torch.uint64, rows * config.sample // mass_band.STRIDE.value, vectors=False),
        "peaks_ptr": scratch.take(torch.uint32, rows * peak_blocks, vectors=False),
        "sums_ptr": scratch.take(torch.float32, rows * peak_blocks, vectors=False),
        "records_ptr": scratch.take(torch.int64, rows * RECORD.value),
        "lists_ptr": scratch.take(torch.uint64, rows * capacity, vectors=False),
        "capacity": capacity,
    }
    common |= {"BLOCKS": max(ceil_pow2(peak_blocks), 128), "SAMPLE": config.sample, "RUN": config.run}
    sorting_warps = clamp(config.sample // (WARP * (4 if problem.is_latency_bound else 16)), 1, MAX_WARPS)
    listing = {"blocks": blocks, "BLOCK": config.block}
    registers = 64 if config.block == 32 * WARP * config.warps else None  # ptxas would take 96, which costs a fifth
    return [
        launch(mass_band.sorted_sample_kernel, rows, sorting_warps, common),
        launch(mass_band.peaks_kernel, rows * peak_blocks, COPY_WARPS, common, blocks=peak_blocks, BLOCK=peak_block),
        launch(mass_band.mass_bounds_kernel, rows, COPY_WARPS, common, blocks=peak_blocks),
        launch(mass_band.mass_band_kernel, rows * blocks, config.warps, common | listing, max_registers=registers),
        launch(top_p_kernel, rows, config.search_warps, common | narrow, BLOCK=config.held),
    ]
