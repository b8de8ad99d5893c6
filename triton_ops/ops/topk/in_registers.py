"""The launches of the algorithms whose rows, or whose rows' maxima, fit in one program."""

from dataclasses import replace

import torch

from triton_ops.kernels.topk.block import block_kernel
from triton_ops.kernels.topk.maxima import maxima_across_kernel, maxima_along_kernel
from triton_ops.kernels.topk.prune import prune_kernel
from triton_ops.kernels.topk.tile import tile_kernel
from triton_ops.ops.topk.configs import Block, Nested, Problem, Prune, Tile
from triton_ops.ops.topk.operands import COPY_WARPS, Operands, lengths_of, reading
from triton_ops.runtime.device import MAX_WARPS, WARP
from triton_ops.runtime.integers import ceil_div, ceil_pow2
from triton_ops.runtime.plan import Buffer, Scratch, Step, launch

_WORD = 32  # slots in a word of the shortlist's bit mask, and so the least that a block may hold


def tile_steps(problem: Problem, config: Tile, operands: Operands) -> list[Step]:
    step = launch(
        tile_kernel,
        ceil_div(problem.rows, config.rows),
        config.warps,
        *operands[:3],
        *reading(problem, operands),
        problem.dst,
        ORDER=problem.order,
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


def _shortlist(problem: Problem, keys: int, scratch: Scratch) -> tuple[Buffer, int]:
    """The buffer and the `WIDTH` that `finish` needs."""
    width = min(problem.shortlist, keys)
    return scratch.take(torch.uint16, problem.rows * width, vectors=False), width


def block_steps(problem: Problem, config: Block, operands: Operands, scratch: Scratch) -> list[Step]:
    block = max(ceil_pow2(problem.n), _WORD)
    if problem.copies_from_row:
        slots, width = None, min(4 * WARP * config.warps, block)
    elif problem.shortlist >= block:
        slots, width = None, block
        operands = operands._replace(input=replace(operands.input, alignment=0))  # see `Scratch.take`
    else:
        slots, width = _shortlist(problem, block, scratch)
    step = launch(
        block_kernel,
        problem.rows,
        config.warps,
        *operands[:3],
        slots,
        *reading(problem, operands),
        problem.dst,
        ORDER=problem.order,
        SORTED=problem.sorted,
        WIDTH=width,
        **_lanes(problem, block, config.warps, problem.src.align.value),
    )
    per_thread = block // (WARP * config.warps)
    if problem.dtype.itemsize == 2 and not problem.sorted and config.warps >= 4 and per_thread >= 64:
        # Left alone, ptxas takes up to half as many again, which costs 10 to 35%.
        step = replace(step, max_registers=per_thread)
    return [step]


def take_maxima(problem: Problem, chunk: int, scratch: Scratch) -> Buffer:
    return scratch.take(problem.key_dtype, problem.rows * problem.chunks(chunk))


def maxima_step(problem: Problem, config: Prune | Nested, operands: Operands, maxima: Buffer) -> Step:
    chunks, constants = problem.chunks(config.chunk), {"ORDER": problem.order, "CHUNK": config.chunk}
    if not problem.src.lie_across:
        programs = problem.rows * ceil_div(chunks, config.group)
        along = (operands.input, maxima, *reading(problem, operands), chunks)
        return launch(maxima_along_kernel, programs, COPY_WARPS, *along, GROUP=config.group, **constants)
    rows = min(ceil_pow2(problem.rows), 2 * WARP)
    group = COPY_WARPS * WARP // rows
    programs = ceil_div(problem.rows, rows) * ceil_div(chunks, group)
    across = (operands.input, maxima, operands.lengths, problem.src, lengths_of(problem), chunks)
    return launch(maxima_across_kernel, programs, COPY_WARPS, *across, GROUP=group, ROWS=rows, **constants)


def prune_steps(problem: Problem, config: Prune, operands: Operands, scratch: Scratch) -> list[Step]:
    chosen = max(ceil_pow2(problem.k), _WORD // config.chunk)
    maxima = take_maxima(problem, config.chunk, scratch) if config.split else None
    block = max(config.block(problem), _WORD)
    slots, width = _shortlist(problem, chosen * config.chunk, scratch)
    step = launch(
        prune_kernel,
        problem.rows,
        config.warps,
        *operands[:3],
        maxima,
        scratch.take(torch.uint16, problem.rows * chosen, vectors=False),
        slots,
        operands.lengths,
        problem.src,
        lengths_of(problem),
        problem.dst,
        problem.chunks(config.chunk),
        ORDER=problem.order,
        SORTED=problem.sorted,
        CHUNK=config.chunk,
        GROUP=None if config.split else min(config.group, block),
        CHOSEN=chosen,
        WIDTH=width,
        **_lanes(problem, block, config.warps, problem.vector if config.split else 1),
    )
    if problem.lengths and config.warps == MAX_WARPS and problem.dtype.itemsize <= 4:
        step = replace(step, max_registers=64)  # or it takes so many that only one program fits, which costs a third
    return [maxima_step(problem, config, operands, maxima), step] if maxima else [step]
