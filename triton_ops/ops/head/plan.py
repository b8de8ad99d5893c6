"""The forward steps of the linear log-softmax ops. A row chunk at a time gets its partials, and then its results."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from triton_ops.core.integers import ceil_div
from triton_ops.core.plan import COPY_WARPS, Buffer, Launch, Plan, Scratch, Step, View, launch
from triton_ops.core.tensors import Rows, contiguous, in_order, packed_rows, positions_grid
from triton_ops.ops.common.matrices import Factors, Packer, as_matrix, check_matmul_count, rows_in, take_matrix
from triton_ops.ops.common.softmax import Partials, parts_for
from triton_ops.ops.common.streaming import Pass
from triton_ops.ops.head.base import Head, with_last_axis
from triton_ops.ops.head.configs import TILE_COLUMNS, Tiles
from triton_ops.ops.head.counted import CountedRows
from triton_ops.ops.head.kernels.linear import at_indices_kernel, chosen_scores_kernel
from triton_ops.ops.sparse.configs import RESCORED_ROWS, Chunks, Scoring, Slices
from triton_ops.ops.sparse.plan import RowChunk, row_chunk_steps

Config = Tiles | Chunks | Slices


def plan_gather(op: Head, problem: Scoring, config: Tiles | Slices, skips_rows: bool) -> Plan:
    """If it `skips_rows`, tiles leave out those whose indices are all ignored."""
    scratch, steps, scores = Scratch(), list[Step](), op.buffer("scores")
    indices_ptr, indices = op.ref("indices", wide=True)
    indices = with_last_axis(indices, len(op.input.shape))
    is_matrix = len(in_order(indices).sizes) == 1 and problem.k > 0
    labels = as_matrix((indices_ptr, indices), indices.dtype, is_matrix, scratch, steps)
    for start, factors, partials in _row_chunks(op, problem, config, scratch, steps):
        own = labels.narrow(start, config.band)
        chosen: dict[str, Any] = {"indices_ptr": replace(own.buffer, alignment=0), "chosen": rows_in(own, wide=False)}
        own_scores = scores.after(start * problem.k)
        order: dict[str, Any] = {}
        if isinstance(config, Tiles):
            steps += score_steps(problem, config, factors, chosen | {"scores_ptr": own_scores})
            packed, packed_partials = factors, partials
            if skips_rows:
                counted = CountedRows.find(
                    chosen["indices_ptr"], chosen["chosen"], op.number("ignore_index", int), scratch, steps
                )
                packed, packed_partials = pack_row_chunk(counted, factors, partials, factors.rows, scratch, steps)
                order = counted._asdict()
            steps += tile_steps(problem, config, packed, packed_partials, order)
        else:
            steps += _by_slices(problem, config, factors, partials, chosen | {"list_ptr": own_scores}, scratch)
        steps.append(_finish(op, partials, start, own_scores, **chosen, **order))
    return Plan(config, tuple(steps), scratch.nbytes)


def plan_topk(op: Head, problem: Scoring, config: Chunks | Slices) -> Plan:
    scratch, steps, scores, indices = Scratch(), list[Step](), op.buffer("scores"), op.buffer("indices")
    for start, factors, partials in _row_chunks(op, problem, config, scratch, steps):
        row_chunk = RowChunk(factors, scores.after(start * problem.k), indices.after(start * problem.k), partials)
        steps += row_chunk_steps(problem, config, row_chunk, scratch)
        steps.append(
            _finish(op, partials, start, row_chunk.values, row_chunk.indices, packed_rows(factors.rows, problem.k))
        )
    return Plan(config, tuple(steps), scratch.nbytes)


def _row_chunks(
    op: Head, problem: Scoring, config: Config, scratch: Scratch, steps: list[Step]
) -> Iterator[tuple[int, Factors, Partials]]:
    """Yields each row chunk's first row, factors and partials. `steps` gains the launches that serve all chunks."""
    check_matmul_count(op.name, config.matmul_count(problem), problem.rows, problem.n)
    factors = Packer(problem.dtype, not isinstance(config, Slices), scratch, steps).factors(op)
    inverting, scaling = op.scaling(contiguous(op.input.shape, problem.dtype), scratch)
    steps += inverting
    for start in range(0, problem.rows, config.band):
        with scratch.borrowed():
            row_chunk, parts = factors.row_chunk(start, config.band), _parts(problem, config)
            yield start, row_chunk, op.take_partials(scratch, row_chunk.rows, parts, scaling.after(start))


def _parts(problem: Scoring, config: Config) -> int:
    if isinstance(config, Slices):
        slices, rest = divmod(problem.n, config.width(problem))
        return slices * parts_for(config.width(problem)) + parts_for(rest)
    return config.column_tiles(problem) if isinstance(config, Chunks) else ceil_div(problem.n, TILE_COLUMNS)


def pack_row_chunk(
    counted: CountedRows, factors: Factors, partials: Partials, rows: int, scratch: Scratch, steps: list[Step]
) -> tuple[Factors, Partials]:
    """Copies the input and the temperatures of so many positions, and returns the factors and partials with those."""
    packed = take_matrix(scratch, factors.input.buffer.dtype, rows, factors.input.shape[1])
    steps += counted.packing(factors.input.buffer, factors.arguments["src"], packed)
    inverses = counted.packed(partials.scaling.inverse_temperature, rows, scratch, steps)
    scaling = partials.scaling._replace(inverse_temperature=inverses)
    return factors._replace(input=packed), partials._replace(scaling=scaling)


def tile_steps(
    problem: Scoring, config: Tiles, factors: Factors, partials: Partials, given: dict[str, Any]
) -> list[Step]:
    """The GEMM that gives the partials. `given` has any optional arguments of `reduce_scores_kernel`."""
    common = partials.arguments | {"maxima_ptr": None, "CHUNK": None, "ORDER": problem.order, "ROUNDS": problem.rounds}
    return factors.reducing(config, partials.parts, problem.resident(config), common | given)


def score_steps(problem: Scoring, config: Tiles, factors: Factors, chosen: dict[str, Any]) -> list[Step]:
    """The small GEMM that gives the logits at the indices."""
    programs, stages = ceil_div(factors.rows * problem.k, RESCORED_ROWS), problem.rescoring_stages(config)
    common = factors.arguments | chosen
    return [launch(chosen_scores_kernel, programs, 4, common, stages=stages, SLOTS=RESCORED_ROWS)] if programs else []


def _by_slices(
    problem: Scoring, config: Slices, factors: Factors, partials: Partials, chosen: dict[str, Any], scratch: Scratch
) -> list[Step]:
    width = config.width(problem)
    logits, steps = take_matrix(scratch, problem.score_dtype, factors.rows, width), list[Step]()
    for number, first in enumerate(range(0, problem.n, width)):
        matmul, part = factors.slice(first, width).into(logits)
        whole = Pass(problem.score_dtype, rows_in(part), problem.multiprocessors)
        steps += [matmul, partials.from_logits(part.buffer, whole, first=number * parts_for(width))]
        steps += at_indices(part, first, scatters=False, **chosen)
    return steps


def at_indices(part: View, first: int, scatters: bool, chosen: Rows, **pointers: Buffer) -> list[Launch]:
    if not chosen.length:
        return []
    programs, sizes = positions_grid(chosen)
    given = {"slice_ptr": part.buffer, "part": rows_in(part, wide=False), "chosen": chosen, "first": first}
    given["positions_ptr"] = None
    return [launch(at_indices_kernel, programs, COPY_WARPS, given | pointers | sizes, SCATTERS=scatters)]


def _finish(
    op: Head, partials: Partials, start: int, scores: Buffer, indices_ptr: Buffer, chosen: Rows, **order: Any
) -> Launch:
    listed, stats = packed_rows(chosen.total, chosen.length), packed_rows(chosen.total, 1)
    given: dict[str, Any] = {
        "logits_ptr": scores,
        "src": listed,
        "indices_ptr": indices_ptr,
        "chosen": chosen,
        "stats": stats,
    }
    given |= {name: order.get(name) for name in ("positions_ptr", "count_ptr")}
    return op.log_probs_step(partials, listed, start, **given, classes=op.weight.shape[0], IS_GATHERED=True)
