"""The steps of `linear_topk`. Its operands are the input, the weight and the bias, and then the values and indices."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core.integers import ceil_div, round_up
from triton_ops.core.plan import Buffer, Plan, Scratch, Step, TorchCall, View, launch
from triton_ops.core.rows import VECTOR_BYTES, Rows, make_rows, packed_rows, places_grid
from triton_ops.core.strides import row_major
from triton_ops.core.tensors import TensorSpec
from triton_ops.kernels.linear_topk import (
    STEP,
    chunk_scores_kernel,
    join_chunks_kernel,
    join_slices_kernel,
    rescore_kernel,
)
from triton_ops.ops.elementwise.embedded import copy_step
from triton_ops.ops.linear_topk.space import Chunks, Config, Scoring, Slices
from triton_ops.ops.products import in_order, in_vectors, matrix_rows
from triton_ops.ops.runs import run_steps
from triton_ops.ops.topk.heuristic import choose_config
from triton_ops.ops.topk.operands import COPY_WARPS, TopkBuffers
from triton_ops.ops.topk.planning import topk_steps

_RESCORED_ROWS = 64  # the fewest for which Triton uses the first product's instruction
_MOST_PRODUCTS = 2**15  # in one plan, which lists the steps of each


class _Band(NamedTuple):
    """Some rows of the input, with all that they are scored against and the places of their results."""

    input: View
    weight: View
    bias: View | None
    values: Buffer
    indices: Buffer

    @property
    def rows(self) -> int:
        return self.input.shape[0]


def suits_tiles(tensor: TensorSpec) -> bool:
    """Whether a descriptor can take it as one matrix."""
    rows, vector = in_order(tensor), VECTOR_BYTES // tensor.dtype.itemsize
    steps_well = rows.total == 1 or (rows.strides[0] % vector == 0 and rows.strides[0] >= rows.length)
    return len(rows.sizes) == 1 and rows.is_contiguous and not tensor.offset and steps_well


def plan_linear_topk(
    problem: Scoring, config: Config, input: TensorSpec, weight: TensorSpec, bias: TensorSpec | None
) -> Plan:
    slices = ceil_div(problem.n, config.width(problem)) if isinstance(config, Slices) else 1
    if slices * ceil_div(problem.rows, config.band) > _MOST_PRODUCTS:
        raise RuntimeError(
            f"linear_topk: input is too large: its {problem.rows} rows against the {problem.n} of weight need more "
            f"than {_MOST_PRODUCTS} products. Pass fewer rows in a call"
        )
    scratch, steps = Scratch(), list[Step]()

    def matrix(tensor: TensorSpec, operand: int, is_usable: bool, may_round_later: bool = False) -> View:
        """In the product's dtype. A copy's rows start on 16-byte boundaries."""
        rows, buffer = in_order(tensor), Buffer(tensor.dtype, operand, 0 if tensor.offset else VECTOR_BYTES)
        shape, padded = (rows.total, rows.length), round_up(rows.length, VECTOR_BYTES // problem.dtype.itemsize)
        if is_usable and (tensor.dtype == problem.dtype or may_round_later):
            return View(buffer, shape, (rows.strides[0] if rows.total > 1 else padded, rows.step))
        copy = scratch.take(problem.dtype, rows.total * padded)
        if rows.length:
            layout = TensorSpec(tensor.shape, row_major((*tensor.shape[:-1], padded)), problem.dtype)
            steps.append(copy_step((buffer, tensor), (copy, layout)))
        return View(copy, shape, (padded, 1))

    is_usable = suits_tiles if isinstance(config, Chunks) else _suits_torch
    inputs, weights = matrix(input, 0, is_usable(input)), matrix(weight, 1, is_usable(weight))
    biases = bias and matrix(bias, 2, True, may_round_later=isinstance(config, Chunks))
    biases = biases and View(biases.buffer, biases.shape[1:], biases.strides[1:])
    for start in range(0, problem.rows, config.band):
        results = (Buffer(dtype, at).after(start * problem.k) for at, dtype in ((3, problem.dtype), (4, torch.int64)))
        band = _Band(inputs.narrow(start, config.band), weights, biases, *results)
        with scratch.borrowed():
            if isinstance(config, Chunks):
                steps += _by_chunks(problem, config, band, scratch)
            else:
                steps += _by_slices(problem, config, band, scratch)
    return Plan(config, tuple(steps), scratch.nbytes)


def _suits_torch(tensor: TensorSpec) -> bool:
    """Or torch would copy it, and again for every slice."""
    rows = in_order(tensor)
    return len(rows.sizes) == 1 and (rows.is_contiguous or rows.strides[0] == 1)


def _choosing(
    problem: Scoring, src: Rows, dst: Rows, buffers: tuple[Buffer, Buffer, Buffer], scratch: Scratch, is_final: bool
) -> list[Step]:
    selection, (scores, *results) = problem.among(src, dst, is_final), buffers
    values, indices = (replace(each, alignment=0) for each in results)  # see `Scratch.take`
    with scratch.borrowed():
        return topk_steps(selection, choose_config(selection), TopkBuffers(scores, values, indices), scratch)


def _rows_of(matrix: View) -> Rows:
    (total, length), (stride, step) = matrix.shape, matrix.strides
    return make_rows(length, step, [total], [stride], VECTOR_BYTES // matrix.buffer.dtype.itemsize)


def _in_vectors(matrix: View) -> Rows:
    return in_vectors(TensorSpec(matrix.shape, matrix.strides, matrix.buffer.dtype))


def _by_slices(problem: Scoring, config: Slices, band: _Band, scratch: Scratch) -> list[Step]:
    """Each slice's winners are laid side by side, and a last top-k chooses among them."""
    rows, k, width = band.rows, problem.k, config.width(problem)
    padded, dst = round_up(width, VECTOR_BYTES // problem.dtype.itemsize), packed_rows(rows, k)
    slices = ceil_div(problem.n, width)
    count = (slices - 1) * k + min(k, problem.n - (slices - 1) * width)
    scores, steps = scratch.take(problem.dtype, rows * padded), list[Step]()
    winners, columns = (
        (scratch.take(problem.dtype, rows * count), scratch.take(torch.int64, rows * count))
        if slices > 1
        else (band.values, band.indices)
    )
    for number in range(slices):
        weight = band.weight.narrow(number * width, width)
        part, bias = (
            View(scores, (rows, weight.shape[0]), (padded, 1)),
            band.bias and band.bias.narrow(number * width, width),
        )
        places = make_rows(min(k, weight.shape[0]), 1, [rows], [count])
        buffers = (scores, winners.after(number * k), columns.after(number * k))
        steps.append(TorchCall(_multiply, (band.input, weight, bias, part)))
        steps += _choosing(problem, _rows_of(part), places, buffers, scratch, is_final=slices == 1)
    if slices > 1:
        buffers = (winners, band.values, band.indices)
        steps += _choosing(problem, matrix_rows(rows, count, problem.dtype), dst, buffers, scratch, is_final=True)
        programs, sizes = places_grid(dst)
        joining = {"indices_ptr": band.indices, "columns_ptr": columns, "dst": dst, "winners": count, "width": width}
        steps.append(launch(join_slices_kernel, programs, COPY_WARPS, joining | sizes))
    return steps


def _multiply(input: Tensor, weight: Tensor, bias: Tensor | None, scores: Tensor) -> None:
    if bias is None:
        torch.mm(input, weight.T, out=scores)
    else:
        torch.addmm(bias, input, weight.T, out=scores)


def _by_chunks(problem: Scoring, config: Chunks, band: _Band, scratch: Scratch) -> list[Step]:
    """See `kernels/linear_topk.py`."""
    rows, k, chunk, stripes = band.rows, problem.k, config.chunk, config.stripes(problem)
    of_chunks, dst = matrix_rows(rows, stripes * config.columns // chunk, problem.dtype), packed_rows(rows, k)
    best, chosen = scratch.take(problem.dtype, rows * k), scratch.take(torch.int64, rows * k)
    common = {
        "bias_ptr": band.bias and band.bias.buffer,
        "biases": make_rows(problem.n, band.bias.strides[0] if band.bias else 1, [1], [0]),
        "ORDER": problem.order,
        "IS_RAGGED": stripes * config.columns > problem.n,
        "STEPS": ceil_div(problem.width, STEP.value),
        "CHUNK": chunk,
    }

    with scratch.borrowed():
        maxima = scratch.take(problem.dtype, rows * of_chunks.length)
        tiles: dict[str, Any] = {
            "input_tiles": replace(band.input, tile=(config.rows, STEP.value)),
            "weight_tiles": replace(band.weight, tile=(config.columns, STEP.value)),
        }
        tiles |= {
            "maxima_ptr": maxima,
            "rows": rows,
            "stripes": stripes,
            "ROWS": config.rows,
            "COLUMNS": config.columns,
        }
        resident = 2 if 2 * config.shared_memory(problem) <= problem.shared_memory else 1
        programs = min(ceil_div(rows, config.rows) * stripes, resident * problem.multiprocessors)
        steps: list[Step] = [launch(chunk_scores_kernel, programs, config.warps, common | tiles, stages=config.stages)]
        steps += _choosing(problem, of_chunks, dst, (maxima, best, chosen), scratch, is_final=False)

    grouping, runs = run_steps(chosen, dst, ceil_div(problem.n, chunk), scratch)
    candidates, of_candidates = (
        scratch.take(problem.dtype, rows * k * chunk),
        matrix_rows(rows, k * chunk, problem.dtype),
    )
    common |= {"input_ptr": band.input.buffer, "src": _in_vectors(band.input), **runs._asdict(), "k": k}
    common |= {"table_ptr": band.weight.buffer, "table": _in_vectors(band.weight), "candidates_ptr": candidates}
    programs, (joining, sizes) = runs.n + ceil_div(runs.slots, _RESCORED_ROWS), places_grid(dst)
    stages = min(config.stages, ceil_div(problem.width, STEP.value), 3)  # so it fits wherever the first product does
    return [
        *steps,
        *grouping,
        launch(rescore_kernel, programs, 4, common, stages=stages, ROWS=_RESCORED_ROWS),
        *_choosing(problem, of_candidates, dst, (candidates, band.values, band.indices), scratch, is_final=True),
        launch(
            join_chunks_kernel,
            joining,
            COPY_WARPS,
            common | sizes,
            indices_ptr=band.indices,
            chunks_ptr=chosen,
            dst=dst,
        ),
    ]
