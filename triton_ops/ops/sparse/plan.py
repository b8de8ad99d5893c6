"""The launches of the gathering kernels and of `linear_topk`."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from triton_ops.core.compilation import TRITON_DTYPES
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Op
from triton_ops.core.plan import COPY_BLOCK, COPY_WARPS, Buffer, Plan, Scratch, Step, TensorRef, View, launch
from triton_ops.core.tensors import (
    VECTOR_BYTES,
    Rows,
    contiguous,
    in_order,
    in_vectors,
    make_rows,
    matrix_rows,
    packed_rows,
    positions_grid,
)
from triton_ops.ops.common.elementwise_steps import copy_step
from triton_ops.ops.common.matmul import Matmul
from triton_ops.ops.common.matrices import Factors, Packer, check_matmul_count, rows_in, take_matrix
from triton_ops.ops.common.runs import run_steps
from triton_ops.ops.common.softmax import NO_PARTIALS, Partials, parts_for
from triton_ops.ops.common.streaming import Pass
from triton_ops.ops.sparse.configs import RESCORED_ROWS, Chunks, Gather, Gathering, Scoring, ScoringConfig, Slices
from triton_ops.ops.sparse.kernels import table_gradient
from triton_ops.ops.sparse.kernels.gather import add_parts_kernel
from triton_ops.ops.sparse.kernels.linear_topk import join_chunks_kernel, join_slices_kernel, rescore_kernel
from triton_ops.ops.sparse.ragged_plan import slot_steps
from triton_ops.ops.topk.arguments import TopkBuffers
from triton_ops.ops.topk.heuristic import choose_config
from triton_ops.ops.topk.plan import topk_steps

_ONE_COLUMN = Gather(rows=128, slots=8, width=1, parts=1, warps=4)


def _reading(problem: Gathering, read: TensorRef, scratch: Scratch) -> tuple[list[Step], Buffer]:
    buffer, spec = read
    if not problem.packs:
        return [], replace(buffer, alignment=VECTOR_BYTES * problem.read.is_aligned)
    copy = scratch.take(problem.dtype, math.prod(spec.shape))
    return [copy_step(read, (copy, contiguous(spec.shape, problem.dtype)))], copy


def _matrix(height: int, width: int, dtype: torch.dtype) -> Rows:
    return in_vectors(contiguous((height, width), dtype))


def _tile(config: Gather) -> dict[str, int]:
    return {"ROWS": config.rows, "SLOTS": config.slots, "WIDTH": config.width}


def plan_gather_matmul(
    kernel: Any, problem: Gathering, config: Gather, table: TensorRef, result: Buffer, **given: Any
) -> Plan:
    steps = gather_matmul_steps(kernel, problem, config, table, result, scratch := Scratch(), **given)
    return Plan(config, tuple(steps), scratch.nbytes)


def gather_matmul_steps(
    kernel: Any,
    problem: Gathering,
    config: Gather,
    table: TensorRef,
    result: Buffer,
    scratch: Scratch,
    **arguments: Any,
) -> list[Step]:
    """Launches the kernel of `sparse_matmul` or `gather_linear`. It rounds its factors as the result, or to `DTYPE`."""
    column_tiles, steps = problem.tiles_and_steps(config)
    share = max(ceil_div(steps, config.parts), 1)
    parts, has_slots = max(ceil_div(steps, share), 1), problem.op == "gather_linear"
    width = problem.slots if has_slots else problem.read.length
    packing, table_ptr = _reading(problem, table, scratch)
    target = scratch.take(torch.float32, parts * problem.height * width) if parts > 1 else result
    height = parts * problem.height
    dst = packed_rows(height, width) if has_slots else _matrix(height, width, target.dtype)
    arguments |= {"table_ptr": table_ptr, "table": problem.read, "dst": dst, "share": share}
    arguments["result_ptr"] = target if parts > 1 else result.aligned_for(dst)
    arguments.setdefault("DTYPE", TRITON_DTYPES[result.dtype])
    grid = (ceil_div(problem.height, config.rows) * column_tiles, parts)
    registers = None if has_slots else problem.registers(config)
    launches = [launch(kernel, grid, config.warps, arguments | _tile(config), max_registers=registers)]
    if parts > 1:
        numel, block = problem.height * width, COPY_BLOCK // 4
        adding = {"parts_ptr": target, "result_ptr": result, "numel": numel, "parts": parts, "BLOCK": block}
        launches.append(launch(add_parts_kernel, ceil_div(numel, block), COPY_WARPS, adding))
    return [*packing, *launches]


def plan_table_gradient(op: Matmul, problem: Gathering, config: Gather) -> Plan:
    of_table, scratch = op.spec("table_grad"), Scratch()
    steps, indices, chosen, slot_rows = list[Step](), op.buffer("indices"), in_order(op.spec("indices")), None
    if op.spec("offsets"):
        steps, filled = slot_steps(op, scratch)
        indices, chosen, slot_rows = filled["sources_ptr"], packed_rows(1, chosen.length), filled["keys_ptr"]
    grouping, runs = run_steps(indices, chosen, problem.height, scratch)
    steps += grouping
    common = runs._asdict() | {"DTYPE": TRITON_DTYPES[op.dtype], "src": problem.read, "ACCUMULATES": False}
    common["sources_ptr"] = scratch.take(torch.int32, runs.slots)  # there are no more rows than slots
    common["scales_ptr"] = scratch.take(torch.float32, runs.slots)
    given = {"values_ptr": op.buffer("values"), "weights": in_order(op.spec("values")), "BLOCK": COPY_BLOCK}
    given["slot_rows_ptr"] = slot_rows
    steps.append(
        launch(table_gradient.terms_kernel, ceil_div(runs.slots, COPY_BLOCK), COPY_WARPS, common | given, pdl=True)
    )
    if of_table and problem.read.length:
        steps += _adding_rows(problem, config, op.ref("input"), op.buffer("table_grad"), common, scratch)
    if of_bias := op.buffer("bias_grad"):
        given = {"input_ptr": None, "dst": packed_rows(problem.height, 1), "result_ptr": of_bias}
        steps += _summing(common | given, _ONE_COLUMN, replace(_ONE_COLUMN, slots=16), scratch)
    return Plan(config, tuple(steps), scratch.nbytes)


def plan_ragged_matmul(op: Matmul, problem: Gathering, config: Gather) -> Plan:
    steps, filled = slot_steps(op, scratch := Scratch(), with_values=True)
    common = filled | {"slots": filled["keys_ptr"].numel, "n": problem.height, "src": problem.read}
    common |= {"DTYPE": TRITON_DTYPES[op.dtype], "ACCUMULATES": False}
    steps += _adding_rows(problem, config, op.ref("table"), op.buffer("result"), common, scratch)
    return Plan(config, tuple(steps), scratch.nbytes)


def _adding_rows(
    problem: Gathering, config: Gather, read: TensorRef, result: Buffer, common: dict[str, Any], scratch: Scratch
) -> list[Step]:
    """Adds up the rows that each run's slots name."""
    packing, input_ptr = _reading(problem, read, scratch)
    dst = _matrix(problem.height, problem.read.length, result.dtype)
    given = {"input_ptr": input_ptr, "dst": dst, "result_ptr": result.aligned_for(dst)}
    # A later piece is seldom short, and many windows have none: more slots at once, and few programs.
    for_pieces = replace(problem, height=common["slots"], slots=table_gradient.PIECE.value).tile(8, 2048, warps=4)
    return [*packing, *_summing(common | given, config, for_pieces, scratch)]


def accumulating_steps(
    terms: View,
    indices: Buffer,
    totals: View,
    longest: int,
    multiprocessors: int,
    scratch: Scratch,
    scales: Buffer | None = None,
) -> list[Step]:
    """Adds each row of `terms` to the row of the float32 `totals` that its index names, in a fixed order.

    No index occurs more often than `longest`. The rows may have float32 `scales`.
    """
    (slots, _), dtype, src = terms.shape, terms.buffer.dtype, rows_in(terms)
    steps, runs = run_steps(indices, packed_rows(1, slots), totals.shape[0], scratch)
    common = runs._asdict() | {"DTYPE": TRITON_DTYPES[dtype], "sources_ptr": runs.order_ptr, "scales_ptr": None}
    common |= {"input_ptr": terms.buffer, "src": src, "result_ptr": totals.buffer, "dst": rows_in(totals)}
    if scales:
        sorted_scales, sources = (scratch.take(each, slots, vectors=False) for each in (torch.float32, torch.int32))
        common |= {"scales_ptr": sorted_scales, "sources_ptr": sources}
        given = {"values_ptr": scales, "weights": packed_rows(slots, 1), "DTYPE": TRITON_DTYPES[torch.float32]}
        given["slot_rows_ptr"] = None
        programs = ceil_div(slots, COPY_BLOCK)
        steps.append(launch(table_gradient.terms_kernel, programs, COPY_WARPS, common | given, BLOCK=COPY_BLOCK))
    problem = Gathering("table_gradient", dtype, src, slots, table_gradient.PIECE.value, multiprocessors, packs=False)
    tile = problem.tile(8, 2048, warps=4)
    return steps + _summing(
        common | {"ACCUMULATES": True}, tile, tile, scratch, longest > table_gradient.PIECE.value**2
    )


def _summing(
    common: dict[str, Any], config: Gather, for_pieces: Gather, scratch: Scratch, has_branches: bool = True
) -> list[Step]:
    dst, windows = common["dst"], ceil_div(common["slots"], table_gradient.PIECE.value)
    sums_ptr = scratch.take(torch.float32, windows * dst.length) if windows > 1 else None
    common = common | {
        "sums": _matrix(windows, dst.length, torch.float32),
        "sums_ptr": sums_ptr,
        "HAS_BRANCHES": has_branches,
    }

    def step(kernel: Any, height: int, tile: Gather) -> Step:
        programs = ceil_div(height, tile.rows) * ceil_div(dst.length, tile.width)
        # More registers keep more loads in flight, but narrow loads would need more than these.
        registers = 96 if kernel is not table_gradient.table_gradient_kernel and dst.length % 4 == 0 else None
        return launch(kernel, programs, tile.warps, common | _tile(tile), max_registers=registers, pdl=True)

    tree = [
        step(kernel, windows, for_pieces)
        for kernel in (table_gradient.pieces_kernel, table_gradient.branches_kernel)[
            : min(windows - 1, 1 + has_branches)
        ]
    ]
    return [*tree, step(table_gradient.table_gradient_kernel, dst.total, config)]


class RowChunk(NamedTuple):
    """Some rows of the input, with all that they are scored against and the buffers for their results."""

    factors: Factors
    values: Buffer
    indices: Buffer
    partials: Partials | None = None  # a softmax's, to be taken on the way


def plan_linear_topk(op: Op, problem: Scoring, config: ScoringConfig) -> Plan:
    check_matmul_count(op.name, config.matmul_count(problem), problem.rows, problem.n)
    scratch, steps, results = Scratch(), list[Step](), (op.buffer("values"), op.buffer("indices"))
    factors = Packer(problem.dtype, isinstance(config, Chunks), scratch, steps).factors(op)
    for start in range(0, problem.rows, config.band):
        values, indices = (each.after(start * problem.k) for each in results)
        steps += row_chunk_steps(
            problem, config, RowChunk(factors.row_chunk(start, config.band), values, indices), scratch
        )
    return Plan(config, tuple(steps), scratch.nbytes)


def row_chunk_steps(problem: Scoring, config: ScoringConfig, row_chunk: RowChunk, scratch: Scratch) -> list[Step]:
    with scratch.borrowed():
        if isinstance(config, Chunks):
            return _by_chunks(problem, config, row_chunk, scratch)
        return _by_slices(problem, config, row_chunk, scratch)


def _choosing(
    problem: Scoring, src: Rows, dst: Rows, buffers: tuple[Buffer, Buffer, Buffer], scratch: Scratch, is_final: bool
) -> list[Step]:
    selection, (scores, *results) = problem.among(src, dst, is_final), buffers
    values, indices = (replace(each, alignment=0) for each in results)  # see `Scratch.take`
    with scratch.borrowed():
        return topk_steps(selection, choose_config(selection), TopkBuffers(scores, values, indices), scratch)


def _by_slices(problem: Scoring, config: Slices, row_chunk: RowChunk, scratch: Scratch) -> list[Step]:
    """Each slice's winners are laid side by side, and a last top-k chooses among them."""
    rows, k, width = row_chunk.factors.rows, problem.k, config.width(problem)
    dst, slices = packed_rows(rows, k), ceil_div(problem.n, width)
    count = (slices - 1) * k + min(k, problem.n - (slices - 1) * width)
    scores, steps = take_matrix(scratch, problem.score_dtype, rows, width), list[Step]()
    winners, columns = (
        (scratch.take(problem.score_dtype, rows * count), scratch.take(torch.int64, rows * count))
        if slices > 1
        else (row_chunk.values, row_chunk.indices)
    )
    for number in range(slices):
        matmul, part = row_chunk.factors.slice(number * width, width).into(scores)
        src, positions = rows_in(part), make_rows(min(k, part.shape[1]), 1, [rows], [count])
        buffers = (scores.buffer, winners.after(number * k), columns.after(number * k))
        steps += [matmul, *_choosing(problem, src, positions, buffers, scratch, is_final=slices == 1)]
        if row_chunk.partials:
            whole = Pass(problem.score_dtype, src, problem.multiprocessors)
            steps.append(row_chunk.partials.from_logits(scores.buffer, whole, first=number * parts_for(width)))
    if slices > 1:
        buffers = (winners, row_chunk.values, row_chunk.indices)
        steps += _choosing(problem, matrix_rows(rows, count, problem.score_dtype), dst, buffers, scratch, is_final=True)
        programs, sizes = positions_grid(dst)
        joining = {
            "indices_ptr": row_chunk.indices,
            "columns_ptr": columns,
            "dst": dst,
            "winners": count,
            "width": width,
        }
        steps.append(launch(join_slices_kernel, programs, COPY_WARPS, joining | sizes))
    return steps


def _by_chunks(problem: Scoring, config: Chunks, row_chunk: RowChunk, scratch: Scratch) -> list[Step]:
    """See `kernels/linear_topk.py`."""
    rows, k, chunk, column_tiles = row_chunk.factors.rows, problem.k, config.chunk, config.column_tiles(problem)
    of_chunks, dst = (
        matrix_rows(rows, column_tiles * config.columns // chunk, problem.score_dtype),
        packed_rows(rows, k),
    )
    best, chosen = scratch.take(problem.score_dtype, rows * k), scratch.take(torch.int64, rows * k)
    common = row_chunk.factors.arguments | {"ORDER": problem.order, "CHUNK": chunk, "ROUNDS": problem.rounds}
    common |= row_chunk.partials.arguments if row_chunk.partials else NO_PARTIALS

    with scratch.borrowed():
        maxima = scratch.take(problem.score_dtype, rows * of_chunks.length)
        steps = row_chunk.factors.reducing(
            config, column_tiles, problem.resident(config), common | {"maxima_ptr": maxima}
        )
        steps += _choosing(problem, of_chunks, dst, (maxima, best, chosen), scratch, is_final=False)

    grouping, runs = run_steps(chosen, dst, ceil_div(problem.n, chunk), scratch)
    candidates = scratch.take(problem.score_dtype, rows * k * chunk)
    of_candidates, (joining, sizes) = matrix_rows(rows, k * chunk, problem.score_dtype), positions_grid(dst)
    common |= {
        **runs._asdict(),
        "k": k,
        "candidates_ptr": candidates,
        "IS_RAGGED": column_tiles * config.columns > problem.n,
    }
    common |= {"indices_ptr": row_chunk.indices, "chunks_ptr": chosen, "dst": dst}
    programs = runs.n + ceil_div(runs.slots, RESCORED_ROWS)
    return [
        *steps,
        *grouping,
        launch(rescore_kernel, programs, 4, common, stages=problem.rescoring_stages(config), ROWS=RESCORED_ROWS),
        *_choosing(
            problem, of_candidates, dst, (candidates, row_chunk.values, row_chunk.indices), scratch, is_final=True
        ),
        launch(join_chunks_kernel, joining, COPY_WARPS, common | sizes),
    ]
