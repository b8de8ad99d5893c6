"""Turns a problem and a config into launches."""

from dataclasses import replace
from itertools import pairwise

import torch

from triton_ops import reference
from triton_ops.kernels.topk.listing import bar_kernel
from triton_ops.kernels.topk.nested import gather_kernel, renumber_kernel
from triton_ops.kernels.topk.pack import pack_kernel
from triton_ops.kernels.topk.padding import padding_kernel
from triton_ops.kernels.topk.reorder import permute_kernel, sort_keys_kernel
from triton_ops.ops.tensors import buffer_of
from triton_ops.ops.topk.configs import Block, Config, Nested, Problem, Prune, Radix, Sample, Tile, can_sort
from triton_ops.ops.topk.heuristic import choose_config
from triton_ops.ops.topk.in_registers import block_steps, maxima_step, prune_steps, take_maxima, tile_steps
from triton_ops.ops.topk.large_k import radix_steps, sample_steps
from triton_ops.ops.topk.operands import COPY_BLOCK, COPY_WARPS, Operands, lengths_of
from triton_ops.runtime.integers import ceil_div, ceil_pow2
from triton_ops.runtime.plan import Buffer, Launch, Plan, Scratch, Step, TorchCall, launch
from triton_ops.runtime.rows import packed_rows, places_grid

_WIDE_BLOCK = 4 * COPY_BLOCK


def plan_topk(problem: Problem, config: Config | None = None) -> Plan:
    """The plan for the tensors (input, lengths if any, values, indices), by `config` or else by the heuristic."""
    config, scratch = config or choose_config(problem), Scratch()
    input, first_result = buffer_of(problem.dtype, 0, problem.src), 2 if problem.lengths else 1
    operands = Operands(input, Buffer(problem.dtype, first_result), Buffer(torch.int64, first_result + 1))
    if problem.lengths:
        operands = operands._replace(lengths=Buffer(problem.lengths.dtype, 1))
    return Plan(config, tuple(topk_steps(problem, config, operands, scratch)), scratch.nbytes)


def topk_steps(problem: Problem, config: Config, operands: Operands, scratch: Scratch) -> list[Step]:
    if not config.fits(problem):
        raise ValueError(f"config {config} cannot take k = {problem.k} of n = {problem.n} {problem.dtype} elements")
    steps = _steps(problem, config, operands, scratch)
    if problem.lengths:
        steps.append(_padding(problem, operands))
    return [steps[0], *(_overlapping(step) if isinstance(before, Launch) else step for before, step in pairwise(steps))]


def _overlapping(step: Step) -> Step:
    """`bar_kernel` waits in full, so that the input is complete for `mark_kernel`, which reads it early."""
    return replace(step, overlaps=True) if isinstance(step, Launch) and step.kernel is not bar_kernel else step


def partials_per_row(problem: Problem, config: Config) -> int | None:
    """How many partials of a softmax the algorithm takes as it reads a row, if any. A `Prune` must be split."""
    if isinstance(config, Tile | Block):
        return 1
    if isinstance(config, Sample | Radix) or problem.src.lie_across:
        return None
    return ceil_div(problem.chunks(config.chunk), config.group)


def _padding(problem: Problem, operands: Operands) -> Step:
    worst = reference.unfilled_value(problem.dtype, problem.order.largest, "abs" if problem.order.by_abs else "value")
    bits = (
        reference.as_bits(torch.tensor(worst, dtype=problem.dtype, device="cpu")).item() % 256**problem.dtype.itemsize
    )
    programs, sizes = places_grid(problem.dst, places=2048)  # most programs have nothing to write
    pointers = (operands.values, operands.indices, operands.lengths)
    return launch(
        padding_kernel, programs, COPY_WARPS, *pointers, problem.dst, lengths_of(problem), VALUE_BITS=bits, **sizes
    )


def _steps(problem: Problem, config: Config, operands: Operands, scratch: Scratch) -> list[Step]:
    if isinstance(config, Tile):
        return tile_steps(problem, config, operands)
    if isinstance(config, Nested):
        return _nested(problem, config, operands, scratch)
    if _packs(problem, config):
        return _pack_then_select(problem, config, operands, scratch)
    if problem.sorted and not can_sort(config, problem):
        return _select_then_sort(problem, config, operands, scratch)
    if isinstance(config, Block):
        return block_steps(problem, config, operands, scratch)
    if isinstance(config, Prune):
        return prune_steps(problem, config, operands, scratch)
    if isinstance(config, Sample):
        return sample_steps(problem, config, operands, scratch)
    return radix_steps(problem, config, operands, scratch)


def _packs(problem: Problem, config: Config) -> bool:
    """Whether strided rows are first copied to contiguous ones. `Sample` reads no others."""
    if isinstance(config, Sample):
        return not problem.src.is_contiguous
    pays = problem.src.lie_across and problem.rows * problem.n >= 2**20
    return pays and isinstance(config, Block | Radix) and not problem.has_scratch_limit


def _pack_then_select(problem: Problem, config: Config, operands: Operands, scratch: Scratch) -> list[Step]:
    copy = scratch.take(problem.dtype, problem.rows * problem.n)
    packed = packed_rows(problem.rows, problem.n, problem.vector)
    rows = 1 if not problem.src.lie_across else 8 if problem.rows <= 16 else 64
    width = _WIDE_BLOCK // rows
    programs = ceil_div(problem.rows, rows) * ceil_div(problem.n, width)
    packing = (operands.input, copy, operands.lengths, problem.src, lengths_of(problem), packed)
    return [
        launch(pack_kernel, programs, COPY_WARPS, *packing, ROWS=rows, WIDTH=width),
        *_steps(replace(problem, src=packed), config, operands._replace(input=copy), scratch),
    ]


def _nested(problem: Problem, config: Nested, operands: Operands, scratch: Scratch) -> list[Step]:
    rows, k, src = problem.rows, problem.k, problem.src
    maxima = take_maxima(problem, config.chunk, scratch)
    best_maxima, chosen = scratch.take(maxima.dtype, rows * k), scratch.take(torch.int64, rows * k)
    among_maxima, among_candidates = problem.among_maxima(config.chunk), problem.among_candidates(config.chunk)
    width = among_candidates.n
    candidates = scratch.take(problem.dtype, rows * width)
    sizes = {"CHUNK": config.chunk, "BLOCK": COPY_BLOCK}
    gather = (operands.input, chosen, candidates, operands.lengths, src, lengths_of(problem), k, width)
    renumber = (operands.input, chosen, operands.indices, src, problem.dst)
    return [
        maxima_step(problem, config, operands, maxima),
        *_steps(among_maxima, choose_config(among_maxima), Operands(maxima, best_maxima, chosen), scratch),
        launch(gather_kernel, rows * ceil_div(width, COPY_BLOCK), COPY_WARPS, *gather, ORDER=problem.order, **sizes),
        *_steps(among_candidates, choose_config(among_candidates), Operands(candidates, *operands[1:3]), scratch),
        launch(renumber_kernel, rows * ceil_div(k, COPY_BLOCK), COPY_WARPS, *renumber, **sizes),
    ]


def _select_then_sort(problem: Problem, config: Config, operands: Operands, scratch: Scratch) -> list[Step]:
    """Selects in index order, so that a stable sort sends ties to the lowest index."""
    rows, k = problem.rows, problem.k
    if k >= 2**31:
        raise RuntimeError(f"topk: k = {k} is too many to sort: the limit is 2**31 - 1, unless sorted=False")
    total, key_type = rows * k, reference.signed_like(problem.dtype)
    winners, columns, keys, sorted_keys, order = (
        scratch.take(dtype, total) for dtype in (problem.dtype, problem.column_dtype, key_type, key_type, torch.int64)
    )
    unsorted = replace(problem, dst=packed_rows(rows, k), sorted=False)
    permute = (winners, columns, order, operands.values, operands.indices, problem.dst)
    constants = {"ORDER": problem.order, "BLOCK": _WIDE_BLOCK}
    is_whole = k <= 4096 and not problem.is_latency_bound
    block = max(ceil_pow2(k), COPY_BLOCK) if is_whole else COPY_BLOCK
    warps = max(block // 256, COPY_WARPS)
    return [
        *_steps(unsorted, config, operands._replace(values=winners, indices=columns), scratch),
        launch(sort_keys_kernel, ceil_div(total, _WIDE_BLOCK), COPY_WARPS, winners, keys, total, **constants),
        TorchCall(_sort_rows, (keys, sorted_keys, order), (k,)),
        launch(permute_kernel, rows * ceil_div(k, block), warps, *permute, BLOCK=block, WHOLE=is_whole),
    ]


def _sort_rows(keys: torch.Tensor, sorted_keys: torch.Tensor, order: torch.Tensor, k: int) -> None:
    torch.sort(keys.view(-1, k), dim=1, stable=True, out=(sorted_keys.view(-1, k), order.view(-1, k)))
