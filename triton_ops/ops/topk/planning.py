"""Turns a problem and a config into launches."""

from dataclasses import replace
from typing import NamedTuple

import torch

from triton_ops.kernels.topk.block import block_kernel
from triton_ops.kernels.topk.maxima import maxima_across_kernel, maxima_along_kernel
from triton_ops.kernels.topk.nested import gather_kernel, renumber_kernel
from triton_ops.kernels.topk.prune import prune_kernel
from triton_ops.kernels.topk.radix import DIGIT_BITS, TALLY_SIZE, radix_collect_kernel, radix_count_kernel
from triton_ops.kernels.topk.reorder import permute_kernel, sort_keys_kernel
from triton_ops.kernels.topk.tile import tile_kernel
from triton_ops.ops.topk.configs import Block, Config, Nested, Problem, Prune, Radix, Tile
from triton_ops.ops.topk.heuristic import choose_config
from triton_ops.runtime.device import WARP
from triton_ops.runtime.integers import ceil_div, ceil_pow2, clamp
from triton_ops.runtime.plan import Buffer, Plan, Scratch, Step, TorchCall, launch
from triton_ops.runtime.rows import VECTOR_BYTES, packed_rows

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WORD = 32  # slots in a word of the shortlist's bit mask, and so the least that a block may hold

# For the kernels that only stream or move data.
_COPY_BLOCK = 512
COPY_WARPS = 4


class _Operands(NamedTuple):
    input: Buffer
    values: Buffer
    indices: Buffer


def plan_topk(problem: Problem, config: Config | None = None) -> Plan:
    """The plan for the tensors (input, values, indices), by `config` or else by the heuristic."""
    config = config or choose_config(problem)
    if not config.fits(problem):
        raise ValueError(f"config {config} cannot take k = {problem.k} of n = {problem.n} {problem.dtype} elements")
    scratch = Scratch()
    operands = _Operands(
        Buffer(problem.dtype, operand=0, alignment=VECTOR_BYTES if problem.src.is_aligned else 0),
        Buffer(problem.dtype, operand=1),
        Buffer(torch.int64, operand=2),
    )
    steps = _steps(problem, config, operands, scratch)
    return Plan(config, tuple(steps), scratch.nbytes)


def _steps(problem: Problem, config: Config, operands: _Operands, scratch: Scratch) -> list[Step]:
    if isinstance(config, Tile):
        return _tile(problem, config, operands)
    if isinstance(config, Nested):
        return _nested(problem, config, operands, scratch)
    if problem.sorted and (isinstance(config, Radix) or problem.network is None):
        return _select_then_sort(problem, config, operands, scratch)
    if isinstance(config, Block):
        return _block(problem, config, operands, scratch)
    if isinstance(config, Prune):
        return _prune(problem, config, operands, scratch)
    return _radix(problem, config, operands, scratch)


def _tile(problem: Problem, config: Tile, operands: _Operands) -> list[Step]:
    step = launch(
        tile_kernel,
        ceil_div(problem.rows, config.rows),
        config.warps,
        *operands,
        problem.src,
        problem.dst,
        LARGEST=problem.largest,
        SORTED=problem.sorted,
        ROWS=config.rows,
        BLOCK=ceil_pow2(problem.n),
        SPAN=config.span,
        PLACES=ceil_pow2(problem.k),
    )
    return [step]


def _lanes(problem: Problem, block: int, warps: int, vector: int) -> dict[str, int]:
    """Four lanes a winner make the bound tight; one a thread costs no more than fewer."""
    lanes = min(max(4 * ceil_pow2(problem.k), WARP * warps), block)
    return {"BLOCK": block, "LANES": lanes, "RUN": max(min(WARP * warps * vector, block) // lanes, 1)}


def _shortlist(problem: Problem, keys: int, warps: int, scratch: Scratch) -> tuple[Buffer, int]:
    """The buffer and the `WIDTH` that `finish` needs."""
    if problem.network is None:
        return scratch.take(torch.uint16, problem.rows * problem.k), 2 * WARP * warps
    width = min(problem.network, keys)
    return scratch.take(torch.uint16, problem.rows * width), width


def _block(problem: Problem, config: Block, operands: _Operands, scratch: Scratch) -> list[Step]:
    block = max(ceil_pow2(problem.n), _WORD)
    slots, width = _shortlist(problem, block, config.warps, scratch)
    step = launch(
        block_kernel,
        problem.rows,
        config.warps,
        *operands,
        slots,
        problem.src,
        problem.dst,
        LARGEST=problem.largest,
        SORTED=problem.sorted,
        WIDTH=width,
        **_lanes(problem, block, config.warps, problem.src.align.value),
    )
    return [step]


def _take_maxima(problem: Problem, chunk: int, scratch: Scratch) -> Buffer:
    return scratch.take(problem.key_dtype, problem.rows * problem.chunks(chunk))


def _maxima(problem: Problem, config: Prune | Nested, input: Buffer, maxima: Buffer) -> Step:
    src, chunks = problem.src, problem.chunks(config.chunk)
    arguments = (input, maxima, src, chunks)
    constants = {"LARGEST": problem.largest, "CHUNK": config.chunk}
    if src.is_contiguous or problem.rows == 1 or src.strides[0] >= src.step:
        programs = problem.rows * ceil_div(chunks, config.group)
        return launch(maxima_along_kernel, programs, COPY_WARPS, *arguments, GROUP=config.group, **constants)
    rows = min(ceil_pow2(problem.rows), 2 * WARP)
    group = COPY_WARPS * WARP // rows
    programs = ceil_div(problem.rows, rows) * ceil_div(chunks, group)
    return launch(maxima_across_kernel, programs, COPY_WARPS, *arguments, GROUP=group, ROWS=rows, **constants)


def _prune(problem: Problem, config: Prune, operands: _Operands, scratch: Scratch) -> list[Step]:
    chunks = problem.chunks(config.chunk)
    chosen = max(ceil_pow2(problem.k), _WORD // config.chunk)
    maxima = _take_maxima(problem, config.chunk, scratch)
    slots, width = _shortlist(problem, chosen * config.chunk, config.warps, scratch)
    step = launch(
        prune_kernel,
        problem.rows,
        config.warps,
        *operands,
        maxima,
        scratch.take(torch.uint16, problem.rows * chosen),
        slots,
        problem.src,
        problem.dst,
        chunks,
        LARGEST=problem.largest,
        SORTED=problem.sorted,
        CHUNK=config.chunk,
        GROUP=None if config.split else config.group,
        CHOSEN=chosen,
        WIDTH=width,
        **_lanes(problem, max(config.block(problem), _WORD), config.warps, problem.vector),
    )
    return [_maxima(problem, config, operands.input, maxima), step] if config.split else [step]


def _nested(problem: Problem, config: Nested, operands: _Operands, scratch: Scratch) -> list[Step]:
    rows, k, src = problem.rows, problem.k, problem.src
    maxima = _take_maxima(problem, config.chunk, scratch)
    best_maxima, chosen = scratch.take(maxima.dtype, rows * k), scratch.take(torch.int64, rows * k)
    among_maxima, among_candidates = problem.among_maxima(config.chunk), problem.among_candidates(config.chunk)
    width = among_candidates.n
    candidates = scratch.take(problem.dtype, rows * width)
    sizes = {"CHUNK": config.chunk, "BLOCK": _COPY_BLOCK}
    gather = (operands.input, chosen, candidates, src, k, width)
    renumber = (operands.input, chosen, operands.indices, src, problem.dst)
    return [
        _maxima(problem, config, operands.input, maxima),
        *_steps(among_maxima, choose_config(among_maxima), _Operands(maxima, best_maxima, chosen), scratch),
        launch(
            gather_kernel, rows * ceil_div(width, _COPY_BLOCK), COPY_WARPS, *gather, LARGEST=problem.largest, **sizes
        ),
        *_steps(among_candidates, choose_config(among_candidates), operands._replace(input=candidates), scratch),
        launch(renumber_kernel, rows * ceil_div(k, _COPY_BLOCK), COPY_WARPS, *renumber, **sizes),
    ]


def _radix(problem: Problem, config: Radix, operands: _Operands, scratch: Scratch) -> list[Step]:
    run = min(problem.src.align.value, 4)
    block = 8 * run * WARP * config.warps
    blocks = ceil_div(problem.n, block * config.segments)
    segments = ceil_div(problem.n, block * blocks)
    programs = problem.rows * segments
    tops = scratch.take(torch.uint64 if problem.dtype.itemsize == 8 else torch.uint32, programs)
    # Two sets in turn, because a program writes its tally while others may still be reading the last ones.
    tallies, spare = (scratch.take(torch.int32, programs * TALLY_SIZE.value) for _ in range(2))
    constants = {"LARGEST": problem.largest, "SEGMENTS": max(ceil_pow2(config.segments), 16), "BLOCK": block}
    steps: list[Step] = []
    for shift in reversed(range(0, 8 * problem.dtype.itemsize, DIGIT_BITS)):
        count = (operands.input, tops, tallies, spare, problem.src, problem.k, segments, blocks, shift)
        steps.append(launch(radix_count_kernel, programs, config.warps, *count, RUN=run, **constants))
        tallies, spare = spare, tallies
    collect = (*operands, tops, tallies, problem.src, problem.dst, segments, blocks)
    step = clamp(block // 4, 8 * WARP * config.warps, block)
    return [*steps, launch(radix_collect_kernel, programs, config.warps, *collect, STEP=step, **constants)]


def _select_then_sort(problem: Problem, config: Config, operands: _Operands, scratch: Scratch) -> list[Step]:
    """Selects in index order, so that a stable sort sends ties to the lowest index."""
    rows, k = problem.rows, problem.k
    if k >= 2**31:
        raise RuntimeError(f"topk: k = {k} is too many to sort: the limit is 2**31 - 1, unless sorted=False")
    total, key_type = rows * k, _SIGNED[problem.dtype.itemsize]
    winners, columns, keys, sorted_keys, order = (
        scratch.take(dtype, total) for dtype in (problem.dtype, torch.int64, key_type, key_type, torch.int64)
    )
    unsorted = replace(problem, dst=packed_rows(rows, k), sorted=False)
    permute = (winners, columns, order, operands.values, operands.indices, problem.dst)
    constants = {"LARGEST": problem.largest, "BLOCK": _COPY_BLOCK}
    return [
        *_steps(unsorted, config, _Operands(operands.input, winners, columns), scratch),
        launch(sort_keys_kernel, ceil_div(total, _COPY_BLOCK), COPY_WARPS, winners, keys, total, **constants),
        TorchCall(_sort_rows, (keys, sorted_keys, order), (k,)),
        launch(permute_kernel, rows * ceil_div(k, _COPY_BLOCK), COPY_WARPS, *permute, BLOCK=_COPY_BLOCK),
    ]


def _sort_rows(keys: torch.Tensor, sorted_keys: torch.Tensor, order: torch.Tensor, k: int) -> None:
    torch.sort(keys.view(-1, k), dim=1, stable=True, out=(sorted_keys.view(-1, k), order.view(-1, k)))
