"""Turns a problem of ranks, and a config, into launches."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from triton_ops.core.gpu import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import COPY_BLOCK, COPY_WARPS, Buffer, Scratch, Step, launch
from triton_ops.core.scalars import Encoder
from triton_ops.core.tensors import packed_rows
from triton_ops.device.bucket_search import TABLE_BYTES
from triton_ops.ops.common.clear import clear_step
from triton_ops.ops.common.smem import smem_of
from triton_ops.ops.thresholds import configs
from triton_ops.ops.thresholds.configs import Band, Planes, Ranks, RanksConfig, Sample
from triton_ops.ops.thresholds.kernels import band, sample
from triton_ops.ops.thresholds.kernels.bit_planes import MOST_KEYS, bit_planes_kernel
from triton_ops.ops.thresholds.kernels.cluster_list import HEADER_BYTES
from triton_ops.ops.thresholds.kernels.locate import locate_kernel
from triton_ops.ops.thresholds.kernels.ranks import count_numbers_kernel, every_rank_kernel
from triton_ops.ops.topk.algorithms import tallying_steps
from triton_ops.ops.topk.arguments import TopkBuffers
from triton_ops.ops.topk.configs import Radix
from triton_ops.ops.topk.plan import pack_step
from triton_ops.ops.topk.problem import Selection

float64_bits = Encoder("quantile", torch.float64)


class RankBuffers(NamedTuple):
    """The pointers of a search for ranks, under the names of the kernels' parameters."""

    input_ptr: Buffer
    ks_ptr: Buffer | None
    values_ptr: Buffer | None
    indices_ptr: Buffer
    numbers_ptr: Buffer | None = None


def rank_steps(
    problem: Ranks, config: RanksConfig, buffers: RankBuffers, scratch: Scratch, unset: int = 0
) -> list[Step]:
    """Returns launches that may follow each other with PDL.

    A row whose own rank is 0 or less takes the rank `unset`, which is clamped to the row as any other is.
    """
    steps = []
    if problem.strided:
        layout = (problem.dtype, problem.strided, problem.dst, problem.order, False, problem.multiprocessors)
        selection = Selection(*layout, is_input_aligned=bool(buffers.input_ptr.alignment))
        packing, _, copy = pack_step(
            selection, TopkBuffers(buffers.input_ptr, buffers.indices_ptr, buffers.indices_ptr), scratch
        )
        steps, buffers = [packing], buffers._replace(input_ptr=copy)
    common = buffers._replace(input_ptr=buffers.input_ptr.aligned_for(problem.src))._asdict()
    common |= {"k": (problem.k or unset) if problem.q is None else float64_bits(problem.q)}
    common |= {"src": problem.src, "ks": problem.ks, "dst": problem.dst}
    common |= {"ORDER": problem.order, "PAIR": problem.pair, "NANS": problem.nans, "METHOD": problem.method}
    if isinstance(config, Planes):
        return [*steps, _planes(problem, config, common)]
    if isinstance(config, Sample):
        return [*steps, _sample(problem, config, common, scratch)]
    if isinstance(config, Band):
        return steps + _band(problem, config, common, scratch)
    return steps + _radix(problem, config, common, scratch)


def cluster_arguments(config: Any, clusters: int, tables: int, capacity: int, scratch: Scratch) -> dict[str, Any]:
    """Returns the sizes and the shared memory of a kernel that lists a band as `kernels/cluster_list.py` does."""
    smem = smem_of(tables * TABLE_BYTES.value + HEADER_BYTES.value + 8 * capacity, clusters, scratch)
    return smem | {"BLOCK": config.block, "CLUSTER": config.members}


def _sample(problem: Ranks, config: Sample, common: dict[str, Any], scratch: Scratch) -> Step:
    clusters = problem.rows * problem.groups
    common = common | cluster_arguments(config, clusters, sample.TABLES.value, config.capacity(problem), scratch)
    # ptxas would spend more registers on the paths for a miss. Aligned 16-bit elements stay two to a register.
    fewest = 64 if problem.dtype.itemsize <= 2 and problem.src.is_aligned else 80
    registers = fewest if config.block == 32 * WARP * config.warps else None
    common |= {"SAMPLE": config.sample, "RUN": config.run}
    return launch(sample.sample_rank_kernel, clusters, config.warps, common, max_registers=registers)


def scratch_bytes(problem: Ranks, config: RanksConfig) -> int:
    """Leaves out any copy of the input."""
    unplaced, scratch = Buffer(problem.dtype), Scratch()
    rank_steps(replace(problem, strided=None), config, RankBuffers(unplaced, unplaced, unplaced, unplaced), scratch)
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
            launch(band.draw_kernel, sampled // COPY_BLOCK, COPY_WARPS, reading, BLOCK=COPY_BLOCK),
            launch(band.bounds_kernel, bands * config.samples, configs.warps_for(config.sample), reading),
            *[launch(band.agree_kernel, bands, COPY_WARPS, reading)] * (config.samples > 1),
            launch(band.band_kernel, rows * blocks, config.warps, reading, BLOCK=config.block),
            *[launch(band.rank_among_numbers_kernel, bands, 1, reading)] * (reading["NANS"] == "skip"),
        ]
        common, listed = {"first_records_ptr": records} | common, packed_rows(bands, capacity, vector=2)
        reading |= {"source_ptr": lists, "earlier_ptr": records, "src": listed, "NANS": "last"}
    block = max(ceil_pow2(capacity), 1024 if problem.n < 2**18 else 4096)  # a long row that is read again needs warps
    last = {"records_ptr": records, "lists_ptr": lists, "lists": listed, "BLOCK": block}
    return [*steps, launch(band.pick_kernel, bands, configs.warps_for(block), common | last)]


def _radix(problem: Ranks, config: Radix, common: dict[str, Any], scratch: Scratch) -> list[Step]:
    """Each result counts as a row of its own. Those of one row run side by side, and share its reads in the cache."""
    src, results = problem.src, problem.results
    repeated = src._replace(total=results, sizes=(problem.dst.length, *src.sizes), strides=(0, *src.strides))
    selection = Selection(
        problem.dtype, repeated, packed_rows(results, 1), problem.order, False, problem.multiprocessors
    )
    ranks = scratch.take(torch.int32 if problem.n < 2**31 else torch.int64, results, vectors=False)
    buffers = TopkBuffers(common["input_ptr"], common["values_ptr"], common["indices_ptr"])
    steps, tallies = tallying_steps(selection, config, buffers, scratch, ranks=ranks, notes_nans=problem.nans == "win")
    counting = []
    if problem.nans == "skip":
        common = common | {"numbers_ptr": (numbers := common["numbers_ptr"] or scratch.take(torch.int64, problem.rows))}
        blocks = problem.rows * ceil_div(problem.n, 8 * COPY_BLOCK)
        counting = [
            clear_step(numbers, problem.rows),
            launch(count_numbers_kernel, blocks, COPY_WARPS, common, BLOCK=8 * COPY_BLOCK),
        ]
    return [
        *counting,
        launch(every_rank_kernel, ceil_div(results, COPY_BLOCK), COPY_WARPS, common, ranks_ptr=ranks, BLOCK=COPY_BLOCK),
        *steps,
        launch(locate_kernel, results, MAX_WARPS if selection.is_latency_bound else config.warps, tallies | common),
    ]
