"""The launches that find the cuts of a top-p."""

from dataclasses import replace
from typing import Any

import torch

from triton_ops.core.device import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import Scratch, Step, launch
from triton_ops.core.rows import VECTOR_BYTES
from triton_ops.kernels.thresholds.listing import RECORD
from triton_ops.kernels.thresholds.mass_band import (
    STRIDE,
    mass_band_kernel,
    mass_bounds_kernel,
    peaks_kernel,
    sorted_sample_kernel,
)
from triton_ops.kernels.thresholds.top_p import top_p_kernel
from triton_ops.ops.thresholds.configs import band_capacity
from triton_ops.ops.top_p_mask.space import Banded, Config, Nucleus
from triton_ops.ops.topk.operands import COPY_WARPS

_BYTES_PER_THREAD = 128
_WIDENING = 1.5  # where the masses in a sample differ, its band is wider than that of a rank


def cut_steps(problem: Nucleus, config: Config, given: dict[str, Any], scratch: Scratch) -> list[Step]:
    """The rows must be contiguous. `given` has the kernels' arguments that come from the call.

    The first launch must not overlap an earlier one.
    """
    rows = problem.src.total
    narrow = {"logits_ptr": replace(given["logits_ptr"], alignment=0)}  # see `by_thread`
    if not isinstance(config, Banded):
        unbanded = {"records_ptr": None, "lists_ptr": None, "capacity": 0, "BLOCK": config.held}
        return [launch(top_p_kernel, rows, config.warps, given | unbanded | narrow)]
    extent = problem.n + (not given["src"].is_aligned) * VECTOR_BYTES
    capacity = band_capacity(int(problem.n * _WIDENING), config.sample, config.run)
    span = COPY_WARPS * WARP * _BYTES_PER_THREAD // problem.dtype.itemsize // (1 + problem.is_latency_bound)
    spans, blocks = ceil_div(extent, span), ceil_div(extent, config.block)
    common = given | {
        "samples_ptr": scratch.take(torch.uint64, rows * config.sample // STRIDE.value, vectors=False),
        "peaks_ptr": scratch.take(torch.uint32, rows * spans, vectors=False),
        "sums_ptr": scratch.take(torch.float32, rows * spans, vectors=False),
        "records_ptr": scratch.take(torch.int64, rows * RECORD.value),
        "lists_ptr": scratch.take(torch.uint64, rows * capacity, vectors=False),
        "capacity": capacity,
    }
    common |= {"BLOCKS": max(ceil_pow2(spans), 128), "SAMPLE": config.sample, "RUN": config.run}
    sorting_warps = clamp(config.sample // (WARP * (4 if problem.is_latency_bound else 16)), 1, MAX_WARPS)
    listing = {"blocks": blocks, "BLOCK": config.block}
    registers = 64 if config.block == 32 * WARP * config.warps else None  # ptxas would take 96, which costs a fifth
    return [
        launch(sorted_sample_kernel, rows, sorting_warps, common),
        launch(peaks_kernel, rows * spans, COPY_WARPS, common, blocks=spans, BLOCK=span),
        launch(mass_bounds_kernel, rows, COPY_WARPS, common, blocks=spans),
        launch(mass_band_kernel, rows * blocks, config.warps, common | listing, max_registers=registers),
        launch(top_p_kernel, rows, config.search_warps, common | narrow, BLOCK=config.held),
    ]
