"""Turns a problem and a config into launches."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from triton_ops import reference
from triton_ops.kernels.topk.block import block_kernel
from triton_ops.kernels.topk.maxima import maxima_across_kernel, maxima_along_kernel
from triton_ops.kernels.topk.nested import gather_kernel, renumber_kernel
from triton_ops.kernels.topk.padding import padding_kernel
from triton_ops.kernels.topk.prune import prune_kernel
from triton_ops.kernels.topk.radix import DIGIT_BITS, TALLY_SIZE, radix_collect_kernel, radix_count_kernel
from triton_ops.kernels.topk.reorder import permute_kernel, sort_keys_kernel
from triton_ops.kernels.topk.tile import tile_kernel
from triton_ops.ops.tensors import buffer_of
from triton_ops.ops.topk.configs import Block, Config, Nested, Problem, Prune, Radix, Tile
from triton_ops.ops.topk.heuristic import choose_config
from triton_ops.runtime.device import MAX_WARPS, WARP
from triton_ops.runtime.integers import ceil_div, ceil_pow2, clamp
from triton_ops.runtime.plan import Buffer, Number, Plan, Scratch, Step, TorchCall, launch
from triton_ops.runtime.rows import Rows, packed_rows, places_grid

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WORD = 32  # slots in a word of the shortlist's bit mask, and so the least that a block may hold

# For the kernels that only stream or move data.
_COPY_BLOCK = 512
COPY_WARPS = 4


class Operands(NamedTuple):
    input: Buffer
    values: Buffer
    indices: Buffer
    lengths: Buffer | None = None
    # For a softmax, where `partials_per_row` allows. See `kernels/exponentials.py`.
    partials: Buffer | None = None
    sharpness: Number | None = None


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
    return [*steps, _padding(problem, operands)] if problem.lengths else steps


def partials_per_row(problem: Problem, config: Config) -> int | None:
    """How many partials of a softmax the algorithm can take from each row as it reads it, if any."""
    if isinstance(config, Tile | Block):
        return 1
    if isinstance(config, Radix) or problem.src.lie_across or (isinstance(config, Prune) and not config.split):
        return None
    return ceil_div(problem.chunks(config.chunk), config.group)


def _reading(problem: Problem, operands: Operands) -> tuple[Any, ...]:
    """The arguments from `lengths_ptr` to `lengths` of a kernel that reads every element once."""
    return operands.lengths, operands.partials, operands.sharpness, problem.src, _lengths(problem)


def _lengths(problem: Problem) -> Rows | None:
    return problem.lengths.rows if problem.lengths else None


def _padding(problem: Problem, operands: Operands) -> Step:
    worst = reference.unfilled_value(problem.dtype, problem.order.largest, "abs" if problem.order.by_abs else "value")
    bits = (
        reference.as_bits(torch.tensor(worst, dtype=problem.dtype, device="cpu")).item() % 256**problem.dtype.itemsize
    )
    programs, sizes = places_grid(problem.dst, places=2048)  # most programs have nothing to write
    pointers = (operands.values, operands.indices, operands.lengths)
    return launch(
        padding_kernel, programs, COPY_WARPS, *pointers, problem.dst, _lengths(problem), VALUE_BITS=bits, **sizes
    )


def _steps(problem: Problem, config: Config, operands: Operands, scratch: Scratch) -> list[Step]:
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


def _tile(problem: Problem, config: Tile, operands: Operands) -> list[Step]:
    step = launch(
        tile_kernel,
        ceil_div(problem.rows, config.rows),
        config.warps,
        *operands[:3],
        *_reading(problem, operands),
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


def _shortlist(problem: Problem, keys: int, warps: int, scratch: Scratch) -> tuple[Buffer, int]:
    """The buffer and the `WIDTH` that `finish` needs."""
    if problem.network is None:
        return scratch.take(torch.uint16, problem.rows * problem.k), 2 * WARP * warps
    width = min(problem.network, keys)
    return scratch.take(torch.uint16, problem.rows * width), width


def _block(problem: Problem, config: Block, operands: Operands, scratch: Scratch) -> list[Step]:
    block = max(ceil_pow2(problem.n), _WORD)
    slots, width = _shortlist(problem, block, config.warps, scratch)
    step = launch(
        block_kernel,
        problem.rows,
        config.warps,
        *operands[:3],
        slots,
        *_reading(problem, operands),
        problem.dst,
        ORDER=problem.order,
        SORTED=problem.sorted,
        WIDTH=width,
        **_lanes(problem, block, config.warps, problem.src.align.value),
    )
    return [step]


def _take_maxima(problem: Problem, chunk: int, scratch: Scratch) -> Buffer:
    return scratch.take(problem.key_dtype, problem.rows * problem.chunks(chunk))


def _maxima(problem: Problem, config: Prune | Nested, operands: Operands, maxima: Buffer) -> Step:
    chunks, constants = problem.chunks(config.chunk), {"ORDER": problem.order, "CHUNK": config.chunk}
    if not problem.src.lie_across:
        programs = problem.rows * ceil_div(chunks, config.group)
        along = (operands.input, maxima, *_reading(problem, operands), chunks)
        return launch(maxima_along_kernel, programs, COPY_WARPS, *along, GROUP=config.group, **constants)
    rows = min(ceil_pow2(problem.rows), 2 * WARP)
    group = COPY_WARPS * WARP // rows
    programs = ceil_div(problem.rows, rows) * ceil_div(chunks, group)
    across = (operands.input, maxima, operands.lengths, problem.src, _lengths(problem), chunks)
    return launch(maxima_across_kernel, programs, COPY_WARPS, *across, GROUP=group, ROWS=rows, **constants)


def _prune(problem: Problem, config: Prune, operands: Operands, scratch: Scratch) -> list[Step]:
    chunks = problem.chunks(config.chunk)
    chosen = max(ceil_pow2(problem.k), _WORD // config.chunk)
    maxima = _take_maxima(problem, config.chunk, scratch)
    slots, width = _shortlist(problem, chosen * config.chunk, config.warps, scratch)
    step = launch(
        prune_kernel,
        problem.rows,
        config.warps,
        *operands[:3],
        maxima,
        scratch.take(torch.uint16, problem.rows * chosen),
        slots,
        operands.lengths,
        problem.src,
        _lengths(problem),
        problem.dst,
        chunks,
        ORDER=problem.order,
        SORTED=problem.sorted,
        CHUNK=config.chunk,
        GROUP=None if config.split else config.group,
        CHOSEN=chosen,
        WIDTH=width,
        **_lanes(problem, max(config.block(problem), _WORD), config.warps, problem.vector),
    )
    if problem.lengths and config.warps == MAX_WARPS and problem.dtype.itemsize <= 4:
        step = replace(step, max_registers=64)  # or it takes so many that only one program fits, which costs a third
    return [_maxima(problem, config, operands, maxima), step] if config.split else [step]


def _nested(problem: Problem, config: Nested, operands: Operands, scratch: Scratch) -> list[Step]:
    rows, k, src = problem.rows, problem.k, problem.src
    maxima = _take_maxima(problem, config.chunk, scratch)
    best_maxima, chosen = scratch.take(maxima.dtype, rows * k), scratch.take(torch.int64, rows * k)
    among_maxima, among_candidates = problem.among_maxima(config.chunk), problem.among_candidates(config.chunk)
    width = among_candidates.n
    candidates = scratch.take(problem.dtype, rows * width)
    sizes = {"CHUNK": config.chunk, "BLOCK": _COPY_BLOCK}
    gather = (operands.input, chosen, candidates, operands.lengths, src, _lengths(problem), k, width)
    renumber = (operands.input, chosen, operands.indices, src, problem.dst)
    return [
        _maxima(problem, config, operands, maxima),
        *_steps(among_maxima, choose_config(among_maxima), Operands(maxima, best_maxima, chosen), scratch),
        launch(gather_kernel, rows * ceil_div(width, _COPY_BLOCK), COPY_WARPS, *gather, ORDER=problem.order, **sizes),
        *_steps(among_candidates, choose_config(among_candidates), Operands(candidates, *operands[1:3]), scratch),
        launch(renumber_kernel, rows * ceil_div(k, _COPY_BLOCK), COPY_WARPS, *renumber, **sizes),
    ]


def _radix(problem: Problem, config: Radix, operands: Operands, scratch: Scratch) -> list[Step]:
    run = min(problem.src.align.value, 4)
    block = 8 * run * WARP * config.warps
    blocks = ceil_div(problem.n, block * config.segments)
    segments = ceil_div(problem.n, block * blocks)
    programs = problem.rows * segments
    tops = scratch.take(torch.uint64 if problem.dtype.itemsize == 8 else torch.uint32, programs)
    # Two sets in turn, because a program writes its tally while others may still be reading the last ones.
    tallies, spare = (scratch.take(torch.int32, programs * TALLY_SIZE.value) for _ in range(2))
    constants = {"ORDER": problem.order, "SEGMENTS": max(ceil_pow2(config.segments), 16), "BLOCK": block}
    source = (operands.lengths, problem.src, _lengths(problem))
    steps: list[Step] = []
    for shift in reversed(range(0, 8 * problem.dtype.itemsize, DIGIT_BITS)):
        count = (operands.input, tops, tallies, spare, *source, problem.k, segments, blocks, shift)
        steps.append(launch(radix_count_kernel, programs, config.warps, *count, RUN=run, **constants))
        tallies, spare = spare, tallies
    collect = (*operands[:3], tops, tallies, *source, problem.dst, segments, blocks)
    step = clamp(block // 4, 8 * WARP * config.warps, block)
    return [*steps, launch(radix_collect_kernel, programs, config.warps, *collect, STEP=step, **constants)]


def _select_then_sort(problem: Problem, config: Config, operands: Operands, scratch: Scratch) -> list[Step]:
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
    constants = {"ORDER": problem.order, "BLOCK": _COPY_BLOCK}
    return [
        *_steps(unsorted, config, operands._replace(values=winners, indices=columns), scratch),
        launch(sort_keys_kernel, ceil_div(total, _COPY_BLOCK), COPY_WARPS, winners, keys, total, **constants),
        TorchCall(_sort_rows, (keys, sorted_keys, order), (k,)),
        launch(permute_kernel, rows * ceil_div(k, _COPY_BLOCK), COPY_WARPS, *permute, BLOCK=_COPY_BLOCK),
    ]


def _sort_rows(keys: torch.Tensor, sorted_keys: torch.Tensor, order: torch.Tensor, k: int) -> None:
    torch.sort(keys.view(-1, k), dim=1, stable=True, out=(sorted_keys.view(-1, k), order.view(-1, k)))
