"""Puts top-k's plan together: the windows, any copy, an algorithm or a nested selection, and any sort."""

from dataclasses import replace

import torch

from triton_ops.core.gpu import WARP
from triton_ops.core.integers import ceil_div, ceil_pow2
from triton_ops.core.plan import COPY_BLOCK, COPY_WARPS, Buffer, Plan, Scratch, Step, launch, with_pdl
from triton_ops.core.tensors import VECTOR_BYTES, Rows, packed_rows, positions_grid
from triton_ops.ops.topk import configs, heuristic
from triton_ops.ops.topk.algorithms import (
    block_steps,
    cluster_steps,
    maxima_step,
    prune_steps,
    radix_steps,
    sample_steps,
    take_maxima,
    tile_steps,
)
from triton_ops.ops.topk.arguments import TopkBuffers, common_arguments, unfilled_bits
from triton_ops.ops.topk.configs import Block, Cluster, Config, Drop, Nested, Prune, Radix, Sample, Tile
from triton_ops.ops.topk.kernels.drop import drop_kernel
from triton_ops.ops.topk.kernels.nested import gather_kernel, renumber_kernel
from triton_ops.ops.topk.kernels.pack import pack_kernel
from triton_ops.ops.topk.kernels.windows import padding_kernel, windows_kernel
from triton_ops.ops.topk.problem import Selection
from triton_ops.ops.topk.sorting import merge_sort_steps, merges, take_winners, torch_sort_steps

_WIDE_BLOCK = 4 * COPY_BLOCK


def plan_topk(problem: Selection, config: Config, buffers: TopkBuffers, starts_ptr: Buffer | None) -> Plan:
    scratch, steps = Scratch(), []
    if problem.starts:
        clamping, problem, buffers = _clamp_windows(problem, problem.starts, starts_ptr, buffers, scratch)
        steps.append(clamping)
    steps += topk_steps(problem, config, buffers, scratch)
    return Plan(config, tuple(with_pdl(steps, first_too=problem.is_latency_bound)), scratch.nbytes)


def scratch_bytes(problem: Selection, config: Config) -> int:
    unplaced = Buffer(problem.dtype)
    buffers = TopkBuffers(unplaced, unplaced, unplaced, problem.lengths and unplaced)
    return plan_topk(problem, config, buffers, unplaced).scratch_bytes


def _clamp_windows(
    problem: Selection, given: Rows, starts_ptr: Buffer | None, buffers: TopkBuffers, scratch: Scratch
) -> tuple[Step, Selection, TopkBuffers]:
    """Adds the launch that clamps the windows. From then on, the rows of `src` begin at their starts."""
    starts, lengths = (scratch.take(torch.int64, problem.rows, vectors=False) for _ in range(2))
    pointers = {"starts_ptr": starts_ptr, "clamped_starts_ptr": starts, "clamped_lengths_ptr": lengths}
    common = common_arguments(problem, buffers, **pointers, starts=given, n=problem.n, BLOCK=COPY_BLOCK)
    clamped = packed_rows(problem.rows, 1)
    return (
        launch(windows_kernel, ceil_div(problem.rows, COPY_BLOCK), COPY_WARPS, common),
        replace(problem, src=problem.src._replace(starts=starts), lengths=clamped, starts=None),
        buffers._replace(lengths_ptr=lengths),
    )


def topk_steps(problem: Selection, config: Config, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    if not config.fits(problem):
        raise ValueError(f"config {config} cannot take k = {problem.k} of n = {problem.n} {problem.dtype} elements")
    if problem.side_by_side > 1:
        buffers = buffers._replace(input_ptr=replace(buffers.input_ptr, alignment=VECTOR_BYTES))
    if problem.lengths and not _ends_with_a_program_a_row(problem, config):
        return with_pdl([*_steps(problem, config, buffers, scratch), _padding(problem, buffers)])
    return with_pdl(_steps(replace(problem, finishes_windows=bool(problem.lengths)), config, buffers, scratch))


def _ends_with_a_program_a_row(problem: Selection, config: Config) -> bool:
    """Whether the last launch reads the rows where they are, and writes each one's result from one program."""
    if not isinstance(config, Block | Prune | Sample) or _packs(problem, config):
        return False
    if problem.sorted:
        return configs.can_sort(config, problem)
    return not (isinstance(config, Sample) and config.ends_in_radix(problem))


def takes_partials(problem: Selection, config: Config) -> bool:
    """Whether the algorithm can take a softmax's partials as it reads a row. A `Prune` must be split."""
    return isinstance(config, Tile | Block) or not (
        isinstance(config, Cluster | Sample | Radix | Drop) or problem.src.lie_across
    )


def _padding(problem: Selection, buffers: TopkBuffers) -> Step:
    dst = problem.dst._replace(length=problem.k + problem.spare_positions)
    programs, sizes = positions_grid(dst, positions=2048)  # most programs have nothing to write
    common = common_arguments(problem, buffers, **sizes)
    return launch(padding_kernel, programs, COPY_WARPS, common, dst=dst, UNFILLED_BITS=unfilled_bits(problem))


def _steps(problem: Selection, config: Config, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    if isinstance(config, Tile):
        return tile_steps(problem, config, buffers)
    if isinstance(config, Nested):
        return _nested(problem, config, buffers, scratch)
    if isinstance(config, Drop):
        return _drop(problem, config, buffers, scratch)
    if _packs(problem, config):
        return _pack_then_select(problem, config, buffers, scratch)
    if problem.sorted and not configs.can_sort(config, problem):
        return _select_then_sort(problem, config, buffers, scratch)
    if isinstance(config, Block):
        return block_steps(problem, config, buffers, scratch)
    if isinstance(config, Cluster):
        return cluster_steps(problem, config, buffers, scratch)
    if isinstance(config, Prune):
        return prune_steps(problem, config, buffers, scratch)
    if isinstance(config, Sample):
        return sample_steps(problem, config, buffers, scratch)
    return radix_steps(problem, config, buffers, scratch)


def _packs(problem: Selection, config: Config) -> bool:
    """Whether strided rows are first copied to contiguous ones. `Cluster` and `Sample` read no others."""
    if isinstance(config, Cluster | Sample):
        return not problem.src.is_contiguous
    pays = problem.src.lie_across and problem.rows * problem.n >= 2**20
    return pays and isinstance(config, Block | Radix) and not problem.has_scratch_limit


def _pack_then_select(problem: Selection, config: Config, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    packing, packed, copy = pack_step(problem, buffers, scratch)
    return [packing, *_steps(replace(problem, src=packed), config, buffers._replace(input_ptr=copy), scratch)]


def pack_step(problem: Selection, buffers: TopkBuffers, scratch: Scratch) -> tuple[Step, Rows, Buffer]:
    """The launch that copies the rows to contiguous ones, and where those are."""
    copy = scratch.take(problem.dtype, problem.rows * problem.n)
    packed = packed_rows(problem.rows, problem.n, problem.vector)
    rows = 1 if not problem.src.lie_across else max(8, problem.side_by_side) if problem.rows <= 16 else 64
    width = _WIDE_BLOCK * (2 if problem.dtype.itemsize < 4 and problem.side_by_side > 1 else 1) // rows
    programs = ceil_div(problem.rows, rows) * ceil_div(problem.n, width)
    common = common_arguments(problem, buffers, SIDE=problem.side_by_side)
    packing = launch(pack_kernel, programs, COPY_WARPS, common, packed_ptr=copy, packed=packed, ROWS=rows, WIDTH=width)
    return packing, packed, copy


def _nested(problem: Selection, config: Nested, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    rows, k = problem.rows, problem.k
    maxima = take_maxima(problem, config.chunk, scratch)
    best_maxima, chosen = scratch.take(maxima.dtype, rows * k), scratch.take(torch.int64, rows * k)
    among_maxima, among_candidates = problem.among_maxima(config.chunk), problem.among_candidates(config.chunk)
    width = among_candidates.n
    candidates = scratch.take(problem.dtype, rows * width)
    common = common_arguments(problem, buffers, chunks_ptr=chosen, CHUNK=config.chunk, BLOCK=COPY_BLOCK)
    final = TopkBuffers(candidates, buffers.values_ptr, buffers.indices_ptr)
    gathering = rows * ceil_div(width, COPY_BLOCK)
    return [
        maxima_step(problem, config, buffers, maxima),
        *_steps(among_maxima, heuristic.choose_config(among_maxima), TopkBuffers(maxima, best_maxima, chosen), scratch),
        launch(gather_kernel, gathering, COPY_WARPS, common, candidates_ptr=candidates, candidates=width),
        *_steps(among_candidates, heuristic.choose_config(among_candidates), final, scratch),
        launch(renumber_kernel, rows * ceil_div(k, COPY_BLOCK), COPY_WARPS, common),
    ]


def _drop(problem: Selection, config: Drop, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    rows, steps, losers = 1, [], None
    if problem.k < problem.n:
        worst = problem.among_losers()
        values, losers = (scratch.take(dtype, worst.rows * worst.k) for dtype in (problem.dtype, torch.int32))
        last_column = replace(buffers.input_ptr.after(problem.n - 1), alignment=0)
        steps = _steps(worst, heuristic.choose_config(worst), TopkBuffers(last_column, values, losers), scratch)
    elif problem.src.lie_across:
        rows = min(ceil_pow2(problem.rows), 2 * WARP, config.block)
    else:
        rows = max(config.block // ceil_pow2(problem.k), 1)
    width = config.block // rows
    programs = ceil_div(problem.rows, rows) * ceil_div(problem.k, width)
    common = common_arguments(problem, buffers, losers_ptr=losers, ROWS=rows, WIDTH=width)
    return [*steps, launch(drop_kernel, programs, COPY_WARPS, common, ACROSS=problem.src.lie_across)]


def _select_then_sort(problem: Selection, config: Config, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    """Selects in index order, so that a stable sort sends ties to the lowest index."""
    keeps_config = buffers.partials_ptr is not None  # whose kernel takes them
    if problem.k == problem.n and merges(problem) and not keeps_config:
        return merge_sort_steps(problem, None, buffers, scratch)
    values, columns = winners = take_winners(problem, scratch)
    unsorted = replace(problem, dst=packed_rows(problem.rows, problem.k), sorted=False)
    config = heuristic.choose_config(unsorted) if unsorted.has_few_losers and not keeps_config else config
    with scratch.borrowed():
        selecting = _steps(unsorted, config, buffers._replace(values_ptr=values, indices_ptr=columns), scratch)
    return selecting + (merge_sort_steps if merges(problem) else torch_sort_steps)(problem, winners, buffers, scratch)
