"""Turns a problem and a config into launches."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch

from triton_ops.core.integers import ceil_div, ceil_pow2
from triton_ops.core.plan import Buffer, Launch, Plan, Scratch, Step, TorchCall, launch
from triton_ops.core.rows import Rows, packed_rows, places_grid
from triton_ops.core.tensors import as_bits, buffer_of, signed_like
from triton_ops.kernels.topk.listing import threshold_kernel
from triton_ops.kernels.topk.nested import gather_kernel, renumber_kernel
from triton_ops.kernels.topk.pack import pack_kernel
from triton_ops.kernels.topk.padding import padding_kernel, windows_kernel
from triton_ops.kernels.topk.reorder import permute_kernel, sort_keys_kernel
from triton_ops.ops.topk.configs import Block, Config, Nested, PerRow, Prune, Radix, Sample, Selection, Tile, can_sort
from triton_ops.ops.topk.heuristic import choose_config
from triton_ops.ops.topk.in_registers import block_steps, maxima_step, prune_steps, take_maxima, tile_steps
from triton_ops.ops.topk.large_k import radix_steps, sample_steps
from triton_ops.ops.topk.operands import COPY_BLOCK, COPY_WARPS, TopkBuffers, common_arguments
from triton_ops.ops.topk.reference import unfilled_value

_WIDE_BLOCK = 4 * COPY_BLOCK


def plan_topk(problem: Selection, config: Config | None = None) -> Plan:
    """The plan for the operands (input, lengths, starts, values, indices), by `config` or else by the heuristic."""
    config, scratch = config or choose_config(problem), Scratch()
    input, lengths = buffer_of(problem.dtype, 0, problem.src), problem.lengths and Buffer(problem.lengths.dtype, 1)
    buffers = TopkBuffers(input, Buffer(problem.dtype, 3), Buffer(problem.index_dtype, 4), lengths)
    steps = []
    if problem.starts:
        clamping, problem, buffers = _clamp_windows(problem, problem.starts, buffers, scratch)
        steps.append(clamping)
    return Plan(config, tuple(overlapping([*steps, *topk_steps(problem, config, buffers, scratch)])), scratch.nbytes)


def _clamp_windows(
    problem: Selection, given: PerRow, buffers: TopkBuffers, scratch: Scratch
) -> tuple[Step, Selection, TopkBuffers]:
    """From then on, the rows of `src` begin at their starts."""
    starts, lengths = (scratch.take(torch.int64, problem.rows, vectors=False) for _ in range(2))
    pointers = {"starts_ptr": Buffer(given.dtype, 2), "clamped_starts_ptr": starts, "clamped_lengths_ptr": lengths}
    common = common_arguments(problem, buffers, **pointers, starts=given.rows, n=problem.n, BLOCK=COPY_BLOCK)
    clamped = PerRow(torch.int64, packed_rows(problem.rows, 1))
    return (
        launch(windows_kernel, ceil_div(problem.rows, COPY_BLOCK), COPY_WARPS, common),
        replace(problem, src=problem.src._replace(starts=starts), lengths=clamped, starts=None),
        buffers._replace(lengths_ptr=lengths),
    )


def topk_steps(problem: Selection, config: Config, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    if not config.fits(problem):
        raise ValueError(f"config {config} cannot take k = {problem.k} of n = {problem.n} {problem.dtype} elements")
    steps = _steps(problem, config, buffers, scratch)
    if problem.lengths:
        steps.append(_padding(problem, buffers))
    return overlapping(steps)


def overlapping(steps: Sequence[Step]) -> list[Step]:
    """Each launch may start before the previous one ends, so all their kernels must wait for it."""
    return [steps[0], *(_overlapping(step) if isinstance(before, Launch) else step for before, step in pairwise(steps))]


def _overlapping(step: Step) -> Step:
    """`threshold_kernel` waits in full, so that the input is complete for `mark_kernel`, which reads it early."""
    return replace(step, overlaps=True) if isinstance(step, Launch) and step.kernel is not threshold_kernel else step


def takes_partials(problem: Selection, config: Config) -> bool:
    """Whether the algorithm can take a softmax's partials as it reads a row. A `Prune` must be split."""
    return isinstance(config, Tile | Block) or not (isinstance(config, Sample | Radix) or problem.src.lie_across)


def _padding(problem: Selection, buffers: TopkBuffers) -> Step:
    worst = unfilled_value(problem.dtype, problem.order.largest, "abs" if problem.order.by_abs else "value")
    bits = as_bits(torch.tensor(worst, dtype=problem.dtype, device="cpu")).item() % 256**problem.dtype.itemsize
    dst = problem.dst._replace(length=problem.k + problem.spare_places)
    programs, sizes = places_grid(dst, places=2048)  # most programs have nothing to write
    common = common_arguments(problem, buffers, **sizes)
    return launch(padding_kernel, programs, COPY_WARPS, common, dst=dst, VALUE_BITS=bits)


def _steps(problem: Selection, config: Config, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    if isinstance(config, Tile):
        return tile_steps(problem, config, buffers)
    if isinstance(config, Nested):
        return _nested(problem, config, buffers, scratch)
    if _packs(problem, config):
        return _pack_then_select(problem, config, buffers, scratch)
    if problem.sorted and not can_sort(config, problem):
        return _select_then_sort(problem, config, buffers, scratch)
    if isinstance(config, Block):
        return block_steps(problem, config, buffers, scratch)
    if isinstance(config, Prune):
        return prune_steps(problem, config, buffers, scratch)
    if isinstance(config, Sample):
        return sample_steps(problem, config, buffers, scratch)
    return radix_steps(problem, config, buffers, scratch)


def _packs(problem: Selection, config: Config) -> bool:
    """Whether strided rows are first copied to contiguous ones. `Sample` reads no others."""
    if isinstance(config, Sample):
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
    rows = 1 if not problem.src.lie_across else 8 if problem.rows <= 16 else 64
    width = _WIDE_BLOCK // rows
    programs = ceil_div(problem.rows, rows) * ceil_div(problem.n, width)
    common = common_arguments(problem, buffers)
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
    final, gathering = (
        TopkBuffers(candidates, buffers.values_ptr, buffers.indices_ptr),
        rows * ceil_div(width, COPY_BLOCK),
    )
    return [
        maxima_step(problem, config, buffers, maxima),
        *_steps(among_maxima, choose_config(among_maxima), TopkBuffers(maxima, best_maxima, chosen), scratch),
        launch(gather_kernel, gathering, COPY_WARPS, common, candidates_ptr=candidates, candidates=width),
        *_steps(among_candidates, choose_config(among_candidates), final, scratch),
        launch(renumber_kernel, rows * ceil_div(k, COPY_BLOCK), COPY_WARPS, common),
    ]


def _select_then_sort(problem: Selection, config: Config, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    """Selects in index order, so that a stable sort sends ties to the lowest index."""
    rows, k = problem.rows, problem.k
    if k >= 2**31:
        raise RuntimeError(f"topk: k = {k} is too many to sort: the limit is 2**31 - 1, unless sorted=False")
    total, key_type = rows * k, signed_like(problem.dtype)
    winners, columns, keys, sorted_keys, order = (
        scratch.take(dtype, total) for dtype in (problem.dtype, problem.column_dtype, key_type, key_type, torch.int64)
    )
    unsorted = replace(problem, dst=packed_rows(rows, k), sorted=False)
    common = common_arguments(
        problem, buffers, winners_ptr=winners, columns_ptr=columns, keys_ptr=keys, order_ptr=order
    )
    is_whole = k <= 4096 and not problem.is_latency_bound
    block = max(ceil_pow2(k), COPY_BLOCK) if is_whole else COPY_BLOCK
    warps = max(block // 256, COPY_WARPS)
    return [
        *_steps(unsorted, config, buffers._replace(values_ptr=winners, indices_ptr=columns), scratch),
        launch(sort_keys_kernel, ceil_div(total, _WIDE_BLOCK), COPY_WARPS, common, total=total, BLOCK=_WIDE_BLOCK),
        TorchCall(_sort_rows, (keys, sorted_keys, order, k)),
        launch(permute_kernel, rows * ceil_div(k, block), warps, common, BLOCK=block, WHOLE=is_whole),
    ]


def _sort_rows(keys: torch.Tensor, sorted_keys: torch.Tensor, order: torch.Tensor, k: int) -> None:
    torch.sort(keys.view(-1, k), dim=1, stable=True, out=(sorted_keys.view(-1, k), order.view(-1, k)))
