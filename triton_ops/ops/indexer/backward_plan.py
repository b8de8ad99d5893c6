"""The launches of the indexer's backward pass. See `kernels/indexer_backward.py`."""

import math
from dataclasses import replace
from typing import Any

import torch

from triton_ops.core.integers import ceil_div, clamp
from triton_ops.core.plan import COPY_BLOCK, Plan, Scratch, Step, launch
from triton_ops.core.tensors import Rows, contiguous, in_order, packed_rows
from triton_ops.ops.common.clear import clear_step
from triton_ops.ops.common.matrices import result_matrix, rows_in, take_matrix
from triton_ops.ops.common.queries import batch_rows, in_whole_waves
from triton_ops.ops.indexer.base import Indexer
from triton_ops.ops.indexer.configs import FEWEST_KEYS, MOST_SCRATCH, Indexing, Tiles
from triton_ops.ops.indexer.kernels.best_keys import best_keys_kernel
from triton_ops.ops.indexer.kernels.indexer_backward import GATES, query_gradient_kernel, slot_gradients_kernel
from triton_ops.ops.indexer.plan import operand_arguments, tile_arguments
from triton_ops.ops.sparse.plan import accumulating_steps

_BYTES_TO_SORT = 24  # for each slot: its target, its gates, and two copies of its key and its position in the order
_WARPS, _SLOTS = 4, 64  # a warp group, and the rows of its instruction


def plan_indexer_backward(op: Indexer, problem: Indexing) -> Plan:
    problem, scratch = replace(problem, k=min(problem.k, problem.blocks)), Scratch()  # the other slots are padding
    has_key_grad, k = bool(op.spec("key_grad")), problem.k
    slot_bytes = (problem.d * _term_dtype(problem).itemsize + _BYTES_TO_SORT) * has_key_grad + 4 * (problem.block > 1)
    height = clamp(MOST_SCRATCH // max(k * slot_bytes, 1), 1, problem.rows)
    height = in_whole_waves(height, problem.rows, problem.gpu)
    common = operand_arguments(op, problem) | op.pointers("grad", "indices", "weights_grad")
    common |= {"grads": in_order(op.spec("grad")), "chosen": in_order(op.spec("indices"))._replace(length=k)}
    common |= {"query_grad_ptr": op.buffer("query_grad", common["queries"]), "gates_ptr": None}
    best = scratch.take(torch.int32, height * k, vectors=False) if problem.block > 1 else None
    steps: list[Step] = []
    if has_key_grad:
        groups, total = ceil_div(problem.heads, GATES.value), math.prod(op.key.shape)
        common["gates_ptr"] = scratch.take(torch.uint32, height * groups * k, vectors=False)
        steps.append(clear_step(op.buffer("key_grad"), total, 4 * COPY_BLOCK))
    for first in op.chunk_starts(problem.rows, height):
        rows = range(first, min(first + height, problem.rows))
        given = common | {"first_row": first, "first_chosen": first}
        if best:
            steps.append(_best_keys(problem, len(rows), given | {"best_ptr": best}))
            given |= {"indices_ptr": best, "chosen": packed_rows(len(rows), k), "first_chosen": 0}
        steps.append(_query_gradient(problem, len(rows), given))
        with scratch.borrowed():
            steps += _key_gradient(op, problem, rows, given, scratch) if has_key_grad else ()
    return Plan(None, tuple(steps), scratch.nbytes)


def _term_dtype(problem: Indexing) -> torch.dtype:
    """A slot's term of a float16 gradient could overflow or underflow in float16."""
    return torch.bfloat16 if problem.dtype == torch.bfloat16 else torch.float32


def _best_keys(problem: Indexing, rows: int, common: dict[str, Any]) -> Step:
    config = Tiles(rows, problem.fewest_queries, FEWEST_KEYS, programs=1, stages=3, warps=_WARPS)
    return launch(best_keys_kernel, rows, config.warps, common | tile_arguments(problem, config), stages=config.stages)


def _query_gradient(problem: Indexing, rows: int, common: dict[str, Any]) -> Step:
    group, width = clamp(problem.padded_heads, 16, GATES.value), problem.padded_d
    if problem.dtype == torch.float32:
        slots, stages = 32 if width <= 128 else 16, 1
    else:  # a gather by loaded indices is pipelined only from 3 stages
        slots, stages = _SLOTS, 3 if problem.gpu.has_tma or width <= 128 else 1
    grid, sizes = (rows, ceil_div(problem.heads, group)), {"GROUP": group, "SLOTS": slots, "WIDTH": width}
    return launch(query_gradient_kernel, grid, _WARPS, common | sizes, stages=stages)


def _key_gradient(op: Indexer, problem: Indexing, rows: range, common: dict[str, Any], scratch: Scratch) -> list[Step]:
    """Adds a chunk's terms to the keys of the batches that it touches."""
    totals = batch_rows(contiguous((*op.key.shape[:-1], 1), torch.float32), 2, op.leading)
    batches = range(rows[0] // problem.q_len, rows[-1] // problem.q_len + 1)
    first_keys = [_offset(totals, batch) for batch in batches]
    first, count = min(first_keys), max(first_keys) - min(first_keys) + problem.n
    terms = take_matrix(scratch, _term_dtype(problem), len(rows) * problem.k, problem.d)
    targets = scratch.take(torch.int32 if count < 2**31 else torch.int64, terms.shape[0], vectors=False)
    padded = max(problem.padded_heads, 16)
    width = min(problem.padded_d, 128 if problem.dtype.itemsize == 2 and padded <= 64 else 64)
    given = {"terms_ptr": terms.buffer, "terms": rows_in(terms), "targets_ptr": targets, "totals": totals}
    given |= {"first_target": first, "PADDED": padded, "SLOTS": _SLOTS, "WIDTH": width}
    step = launch(slot_gradients_kernel, (len(rows), ceil_div(problem.d, width)), _WARPS, common | given, stages=2)
    of_keys = result_matrix(op, "key_grad").narrow(first, count)
    return [step, *accumulating_steps(terms, targets, of_keys, len(rows), problem.gpu.multiprocessors, scratch)]


def _offset(rows: Rows, row: int) -> int:
    """Is `row_offset` on the host."""
    offset = 0
    for size, stride in zip(rows.sizes, rows.strides, strict=True):
        row, offset = row // size, offset + row % size * stride
    return offset
