"""The steps of `linear_topk`. Its operands are the input, the weight and the bias, and then the values and indices."""

from dataclasses import replace
from typing import NamedTuple

import torch

from triton_ops.core.integers import ceil_div
from triton_ops.core.plan import Buffer, Plan, Scratch, Step, launch
from triton_ops.core.rows import Rows, make_rows, packed_rows, places_grid
from triton_ops.core.tensors import TensorSpec
from triton_ops.kernels.linear_topk import join_chunks_kernel, join_slices_kernel, rescore_kernel
from triton_ops.ops.dense_product import Factors, Placing, check_products, rows_in, take_matrix
from triton_ops.ops.linear_topk.space import RESCORED_ROWS, Chunks, Config, Scoring, Slices
from triton_ops.ops.log_softmax.partials import NO_PARTIALS, Partials, spans_in
from triton_ops.ops.products import matrix_rows
from triton_ops.ops.runs import run_steps
from triton_ops.ops.streaming import Pass
from triton_ops.ops.topk.heuristic import choose_config
from triton_ops.ops.topk.operands import COPY_WARPS, TopkBuffers
from triton_ops.ops.topk.planning import topk_steps


class Band(NamedTuple):
    """Some rows of the input, with all that they are scored against and the places of their results."""

    factors: Factors
    values: Buffer
    indices: Buffer
    partials: Partials | None = None  # a softmax's, to be taken on the way


def plan_linear_topk(
    problem: Scoring, config: Config, input: TensorSpec, weight: TensorSpec, bias: TensorSpec | None
) -> Plan:
    check_products("linear_topk", config.products(problem), problem.rows, problem.n)
    scratch, steps = Scratch(), list[Step]()
    factors = Placing(problem.dtype, isinstance(config, Chunks), scratch, steps).factors(input, weight, bias)
    for start in range(0, problem.rows, config.band):
        results = (Buffer(dtype, at).after(start * problem.k) for at, dtype in ((3, problem.dtype), (4, torch.int64)))
        steps += band_steps(
            problem, config, Band(factors.band(start, config.band), next(results), next(results)), scratch
        )
    return Plan(config, tuple(steps), scratch.nbytes)


def band_steps(problem: Scoring, config: Config, band: Band, scratch: Scratch) -> list[Step]:
    with scratch.borrowed():
        if isinstance(config, Chunks):
            return _by_chunks(problem, config, band, scratch)
        return _by_slices(problem, config, band, scratch)


def _choosing(
    problem: Scoring, src: Rows, dst: Rows, buffers: tuple[Buffer, Buffer, Buffer], scratch: Scratch, is_final: bool
) -> list[Step]:
    selection, (scores, *results) = problem.among(src, dst, is_final), buffers
    values, indices = (replace(each, alignment=0) for each in results)  # see `Scratch.take`
    with scratch.borrowed():
        return topk_steps(selection, choose_config(selection), TopkBuffers(scores, values, indices), scratch)


def _by_slices(problem: Scoring, config: Slices, band: Band, scratch: Scratch) -> list[Step]:
    """Each slice's winners are laid side by side, and a last top-k chooses among them."""
    rows, k, width = band.factors.rows, problem.k, config.width(problem)
    dst, slices = packed_rows(rows, k), ceil_div(problem.n, width)
    count = (slices - 1) * k + min(k, problem.n - (slices - 1) * width)
    scores, steps = take_matrix(scratch, problem.dtype, rows, width), list[Step]()
    winners, columns = (
        (scratch.take(problem.dtype, rows * count), scratch.take(torch.int64, rows * count))
        if slices > 1
        else (band.values, band.indices)
    )
    for number in range(slices):
        product, part = band.factors.slice(number * width, width).into(scores)
        src, places = rows_in(part), make_rows(min(k, part.shape[1]), 1, [rows], [count])
        buffers = (scores.buffer, winners.after(number * k), columns.after(number * k))
        steps += [product, *_choosing(problem, src, places, buffers, scratch, is_final=slices == 1)]
        if band.partials:
            whole = Pass(problem.dtype, src, problem.multiprocessors)
            steps.append(band.partials.from_logits(scores.buffer, whole, first=number * spans_in(width)))
    if slices > 1:
        buffers = (winners, band.values, band.indices)
        steps += _choosing(problem, matrix_rows(rows, count, problem.dtype), dst, buffers, scratch, is_final=True)
        programs, sizes = places_grid(dst)
        joining = {"indices_ptr": band.indices, "columns_ptr": columns, "dst": dst, "winners": count, "width": width}
        steps.append(launch(join_slices_kernel, programs, COPY_WARPS, joining | sizes))
    return steps


def _by_chunks(problem: Scoring, config: Chunks, band: Band, scratch: Scratch) -> list[Step]:
    """See `kernels/linear_topk.py`."""
    rows, k, chunk, stripes = band.factors.rows, problem.k, config.chunk, config.stripes(problem)
    of_chunks, dst = matrix_rows(rows, stripes * config.columns // chunk, problem.dtype), packed_rows(rows, k)
    best, chosen = scratch.take(problem.dtype, rows * k), scratch.take(torch.int64, rows * k)
    common = band.factors.arguments | {"ORDER": problem.order, "CHUNK": chunk}
    common |= band.partials.arguments if band.partials else NO_PARTIALS

    with scratch.borrowed():
        maxima = scratch.take(problem.dtype, rows * of_chunks.length)
        steps = band.factors.reducing(config, stripes, problem.resident(config), common | {"maxima_ptr": maxima})
        steps += _choosing(problem, of_chunks, dst, (maxima, best, chosen), scratch, is_final=False)

    grouping, runs = run_steps(chosen, dst, ceil_div(problem.n, chunk), scratch)
    candidates = scratch.take(problem.dtype, rows * k * chunk)
    of_candidates, (joining, sizes) = matrix_rows(rows, k * chunk, problem.dtype), places_grid(dst)
    common |= {
        **runs._asdict(),
        "k": k,
        "candidates_ptr": candidates,
        "IS_RAGGED": stripes * config.columns > problem.n,
    }
    common |= {"indices_ptr": band.indices, "chunks_ptr": chosen, "dst": dst}
    programs = runs.n + ceil_div(runs.slots, RESCORED_ROWS)
    return [
        *steps,
        *grouping,
        launch(rescore_kernel, programs, 4, common, stages=problem.rescoring_stages(config), ROWS=RESCORED_ROWS),
        *_choosing(problem, of_candidates, dst, (candidates, band.values, band.indices), scratch, is_final=True),
        launch(join_chunks_kernel, joining, COPY_WARPS, common | sizes),
    ]
