"""The forward steps of the linear log-softmax ops. A band of rows at a time gets its partials, and then its results."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from triton_ops.core.integers import ceil_div
from triton_ops.core.plan import Buffer, Launch, Plan, Scratch, Step, View, launch
from triton_ops.core.rows import Rows, packed_rows, places_grid
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.kernels.log_softmax.linear import at_indices_kernel, chosen_scores_kernel
from triton_ops.ops.dense_product import Factors, Placing, as_matrix, check_products, operand, rows_in, take_matrix
from triton_ops.ops.linear_log_softmax.head import Head
from triton_ops.ops.linear_log_softmax.space import STRIPE, Tiles
from triton_ops.ops.linear_topk.planning import Band, band_steps
from triton_ops.ops.linear_topk.space import RESCORED_ROWS, Chunks, Scoring, Slices
from triton_ops.ops.log_softmax.partials import Partials, spans_in
from triton_ops.ops.log_softmax.softmax import partial_fields, with_last_axis
from triton_ops.ops.products import in_order
from triton_ops.ops.streaming import Pass
from triton_ops.ops.topk.operands import COPY_WARPS

Config = Tiles | Chunks | Slices


def plan_gather(op: Head, indices: TensorSpec, problem: Scoring, config: Tiles | Slices) -> Plan:
    scratch, steps, (*results, scores) = Scratch(), list[Step](), op.result_buffers()
    indices = with_last_axis(indices, len(op.input.shape))
    is_matrix = len(in_order(indices).sizes) == 1 and problem.k > 0
    labels = as_matrix(operand(indices, op.position("indices")), indices.dtype, is_matrix, scratch, steps)
    for start, factors, partials in _bands(op, problem, config, scratch, steps):
        own = labels.narrow(start, config.band)
        chosen: dict[str, Any] = {"indices_ptr": replace(own.buffer, alignment=0), "chosen": rows_in(own, wide=False)}
        own_scores = scores.after(start * problem.k)
        if isinstance(config, Tiles):
            steps += _by_tiles(problem, config, factors, partials, chosen | {"scores_ptr": own_scores})
        else:
            steps += _by_slices(problem, config, factors, partials, chosen | {"list_ptr": own_scores}, scratch)
        steps.append(_finish(op, partials, start, own_scores, results, **chosen))
    return Plan(config, tuple(steps), scratch.nbytes)


def plan_topk(op: Head, problem: Scoring, config: Chunks | Slices) -> Plan:
    scratch, steps, (log_probs, indices, normalisers, scores) = Scratch(), list[Step](), op.result_buffers()
    for start, factors, partials in _bands(op, problem, config, scratch, steps):
        band = Band(factors, scores.after(start * problem.k), indices.after(start * problem.k), partials)
        steps += band_steps(problem, config, band, scratch)
        chosen, results = packed_rows(factors.rows, problem.k), (log_probs, normalisers, None, None)
        steps.append(_finish(op, partials, start, band.values, results, band.indices, chosen))
    return Plan(config, tuple(steps), scratch.nbytes)


def _bands(
    op: Head, problem: Scoring, config: Config, scratch: Scratch, steps: list[Step]
) -> Iterator[tuple[int, Factors, Partials]]:
    """Each band's first row, its factors and the place for its partials. `steps` gets those that serve all bands."""
    check_products(op.name, config.products(problem), problem.rows, problem.n)
    factors = Placing(problem.dtype, not isinstance(config, Slices), scratch, steps).factors(
        op.input, op.weight, op.bias
    )
    inverting, scaling = op.scaling(contiguous(op.input.shape, problem.dtype), scratch)
    steps += inverting
    for start in range(0, problem.rows, config.band):
        with scratch.borrowed():
            band, parts = factors.band(start, config.band), _parts(problem, config)
            yield start, band, Partials.take(scratch, op, band.rows, parts, scaling.after(start))


def _parts(problem: Scoring, config: Config) -> int:
    if isinstance(config, Slices):
        slices, rest = divmod(problem.n, config.width(problem))
        return slices * spans_in(config.width(problem)) + spans_in(rest)
    return config.stripes(problem) if isinstance(config, Chunks) else ceil_div(problem.n, STRIPE)


def _by_tiles(
    problem: Scoring, config: Tiles, factors: Factors, partials: Partials, chosen: dict[str, Any]
) -> list[Step]:
    common = (
        factors.arguments | partials.arguments | chosen | {"maxima_ptr": None, "CHUNK": None, "ORDER": problem.order}
    )
    steps = factors.reducing(config, partials.parts, problem.resident(config), common)
    if problem.k:
        programs, stages = ceil_div(factors.rows * problem.k, RESCORED_ROWS), problem.rescoring_stages(config)
        steps.append(launch(chosen_scores_kernel, programs, 4, common, stages=stages, SLOTS=RESCORED_ROWS))
    return steps


def _by_slices(
    problem: Scoring, config: Slices, factors: Factors, partials: Partials, chosen: dict[str, Any], scratch: Scratch
) -> list[Step]:
    width = config.width(problem)
    logits, steps = take_matrix(scratch, problem.dtype, factors.rows, width), list[Step]()
    for number, first in enumerate(range(0, problem.n, width)):
        product, part = factors.slice(first, width).into(logits)
        whole = Pass(problem.dtype, rows_in(part), problem.multiprocessors)
        steps += [product, partials.from_logits(part.buffer, whole, first=number * spans_in(width))]
        steps += at_indices(part, first, scatters=False, **chosen)
    return steps


def at_indices(part: View, first: int, scatters: bool, chosen: Rows, **pointers: Buffer) -> list[Launch]:
    if not chosen.length:
        return []
    programs, sizes = places_grid(chosen)
    given = {"slice_ptr": part.buffer, "part": rows_in(part, wide=False), "chosen": chosen, "first": first}
    return [launch(at_indices_kernel, programs, COPY_WARPS, given | pointers | sizes, SCATTERS=scatters)]


def _finish(
    op: Head, partials: Partials, start: int, scores: Buffer, results: Sequence[Any], indices_ptr: Buffer, chosen: Rows
) -> Launch:
    widths = {
        "log_probs_ptr": chosen.length,
        "normalisers_ptr": partial_fields(op.moments),
        "entropy_ptr": 1,
        "logsumexp_ptr": 1,
    }
    pointers = {name: x and x.after(start * width) for (name, width), x in zip(widths.items(), results, strict=True)}
    listed = packed_rows(chosen.total, chosen.length)
    return partials.to_log_probs(
        dst=listed,
        logits_ptr=scores,
        src=listed,
        indices_ptr=indices_ptr,
        chosen=chosen,
        stats=packed_rows(chosen.total, 1),
        ignore_index=op.number("ignore_index", int),
        classes=op.weight.shape[0],
        IS_GATHERED=True,
        **pointers,
    )
