"""Turns a problem of top-p, and a config, into launches."""

from dataclasses import replace
from typing import Any

import torch

from triton_ops.core.gpu import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import COPY_WARPS, Scratch, Step, launch
from triton_ops.core.tensors import VECTOR_BYTES
from triton_ops.ops.thresholds import configs
from triton_ops.ops.thresholds.kernels import mass_band, mass_histogram
from triton_ops.ops.thresholds.kernels.listing import RECORD
from triton_ops.ops.thresholds.kernels.top_p import top_p_kernel
from triton_ops.ops.thresholds.plan import cluster_arguments
from triton_ops.ops.thresholds.top_p_configs import Banded, Histogram, Nucleus, TopPConfig

_BYTES_PER_THREAD = 128
_WIDENING = 1.5  # where the masses in a sample differ, its band is wider than that of a rank


def cut_steps(problem: Nucleus, config: TopPConfig, given: dict[str, Any], scratch: Scratch) -> list[Step]:
    """Returns the launches that find the cuts of a top-p in contiguous rows. A `Histogram` writes the mask too.

    `given` has the kernels' arguments that come from the call.
    """
    rows = problem.src.total
    if isinstance(config, Histogram):
        return [_histogram(problem, config, given, scratch)]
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


def _histogram(problem: Nucleus, config: Histogram, given: dict[str, Any], scratch: Scratch) -> Step:
    rows = problem.src.total
    given = given | cluster_arguments(config, rows, mass_histogram.TABLES.value, config.capacity(problem), scratch)
    # Below 96 registers it spills. That pays only on long 16-bit rows, where one more program then fits.
    fewest = 80 if problem.dtype.itemsize == 2 and config.warps == 8 else 96
    registers = fewest if config.block == 32 * WARP * config.warps else None
    return launch(mass_histogram.mass_histogram_kernel, rows, config.warps, given, max_registers=registers)
