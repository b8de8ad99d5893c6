"""The launches of the algorithms whose rows, or whose rows' maxima, fit in one program."""

from dataclasses import replace
from typing import Any

from triton_ops.core.device import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2
from triton_ops.core.plan import Buffer, Scratch, Step, launch
from triton_ops.kernels.topk.block import block_kernel
from triton_ops.kernels.topk.maxima import maxima_across_kernel, maxima_along_kernel
from triton_ops.kernels.topk.prune import prune_kernel
from triton_ops.kernels.topk.tile import tile_kernel
from triton_ops.ops.topk.configs import Block, Nested, Prune, Selection, Tile
from triton_ops.ops.topk.operands import COPY_WARPS, TopkBuffers, common_arguments, room_arguments

_WORD = 32  # slots in a word of the shortlist's bit mask, and so the least that a block may hold


def tile_steps(problem: Selection, config: Tile, buffers: TopkBuffers) -> list[Step]:
    common = common_arguments(problem, buffers, BLOCK=ceil_pow2(problem.n), PLACES=ceil_pow2(problem.k))
    programs = ceil_div(problem.rows, config.rows)
    side = problem.side_by_side if config.rows >= problem.side_by_side and not buffers.partials_ptr else 1
    common |= {"ROWS": config.rows, "SPAN": config.span, "SIDE": side, "CHUNK": min(Tile.chunk(problem), config.span)}
    return [launch(tile_kernel, programs, config.warps, common)]


def _lanes(problem: Selection, block: int, warps: int) -> dict[str, int]:
    """Four lanes a winner make the bound tight, and two do for a list of 2 k. One a thread costs no more than fewer."""
    k, threads = ceil_pow2(problem.k), WARP * warps
    lanes = 2 * k if problem.shortlist > k > threads else 4 * k
    return {"BLOCK": block, "LANES": min(max(lanes, threads), block)}


def _block_registers(problem: Selection, per_thread: int, warps: int) -> int | None:
    """ptxas would take up to half as many again, so that fewer programs fit, which costs 10 to 35%."""
    if problem.dtype.itemsize == 2 and not problem.sorted and warps >= 4:
        return {64: 64, 128: 96 if problem.compares_pairs else None}.get(per_thread)
    if problem.dtype.itemsize != 4 or warps == MAX_WARPS or problem.shortlist > 4 * WARP * warps:
        return None
    return {64: 128, 128: 168}.get(per_thread)


def block_steps(problem: Selection, config: Block, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    block, threads = max(ceil_pow2(problem.n), _WORD), WARP * config.warps
    room: dict[str, Any] = {"rooms_ptr": None, "ROOM": None, "BUCKETS": None, "WIDTH": block}
    if problem.lists_only_winners:
        room = room_arguments(problem, WARP, config.warps, scratch, least=2 * ceil_pow2(problem.k))
        room["WIDTH"] = max(ceil_pow2(problem.k), threads)
    elif not (problem.sorts_by_network and problem.shortlist >= block):
        room = room_arguments(problem, problem.shortlist, config.warps, scratch)
    is_listed = bool(room["ROOM"]) and room["WIDTH"] < block
    if problem.sorted and not is_listed:
        buffers = buffers._replace(input_ptr=replace(buffers.input_ptr, alignment=0))  # see `Scratch.take`
    common = common_arguments(problem, buffers, **_lanes(problem, block, config.warps), **room)
    common["ONLY_WINNERS"] = problem.lists_only_winners
    limit = None if problem.lists_only_winners else _block_registers(problem, block // threads, config.warps)
    return [launch(block_kernel, problem.rows, config.warps, common, max_registers=limit)]


def take_maxima(problem: Selection, chunk: int, scratch: Scratch) -> Buffer:
    return scratch.take(problem.key_dtype, problem.rows * problem.chunks(chunk))


def maxima_step(problem: Selection, config: Prune | Nested, buffers: TopkBuffers, maxima: Buffer) -> Step:
    chunks = problem.chunks(config.chunk)
    common = common_arguments(problem, buffers, maxima_ptr=maxima, chunks=chunks, CHUNK=config.chunk)
    if not problem.src.lie_across:
        programs = problem.rows * ceil_div(chunks, config.group)
        return launch(maxima_along_kernel, programs, COPY_WARPS, common, GROUP=config.group)
    rows = min(ceil_pow2(problem.rows), 2 * WARP)
    group = COPY_WARPS * WARP * problem.side_by_side // rows
    programs = ceil_div(problem.rows, rows) * ceil_div(chunks, group)
    return launch(maxima_across_kernel, programs, COPY_WARPS, common, GROUP=group, ROWS=rows, SIDE=problem.side_by_side)


def _prune_registers(problem: Selection, config: Prune, width: int) -> int | None:
    """Unless enough programs fit on a multiprocessor, no other row's loads hide one's selection."""
    threads = WARP * config.warps
    if problem.dtype.itemsize == 8:
        return None
    if problem.lengths and config.warps == MAX_WARPS:
        return 64
    if config.split or config.keys(problem) > 64 * threads:
        return None
    if problem.is_latency_bound:
        return 128
    return 64 if config.keys(problem) <= 32 * threads and width <= 2 * threads else None


def prune_steps(problem: Selection, config: Prune, buffers: TopkBuffers, scratch: Scratch) -> list[Step]:
    chosen = max(ceil_pow2(problem.k), _WORD // config.chunk, 8)
    maxima = take_maxima(problem, config.chunk, scratch) if config.split else None
    block = max(config.block(problem), _WORD)
    room = room_arguments(problem, problem.shortlist, config.warps, scratch, reserved=2 * chosen)
    common = common_arguments(problem, buffers, maxima_ptr=maxima, **room)
    common |= _lanes(problem, block, config.warps)
    common |= {"chunks": problem.chunks(config.chunk), "CHUNK": config.chunk, "CHOSEN": chosen}
    limit = _prune_registers(problem, config, room["WIDTH"])
    group = None if config.split else min(config.group, block)
    step = launch(prune_kernel, problem.rows, config.warps, common, max_registers=limit, GROUP=group)
    return [maxima_step(problem, config, buffers, maxima), step] if maxima else [step]
