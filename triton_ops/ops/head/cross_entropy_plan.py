"""The steps of `linear_cross_entropy`'s forward pass. It takes a chunk of the rows that count at a time:

1. A matmul gives the partials, and stores the logits if a later step needs them.
2. Each row gets its loss, and the coefficients of its gradient.
3. The logits become their gradient. For the usual loss in bfloat16, `kernels/exponentials.py` saves that pass.
4. Two more matmuls give the chunk's share of the gradients.
"""

from dataclasses import replace
from typing import Any

import torch

from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, round_up
from triton_ops.core.plan import COPY_WARPS, Buffer, Plan, Scratch, Step, View, launch
from triton_ops.core.scalars import float32_bits
from triton_ops.core.tensors import VECTOR_BYTES, Rows, contiguous, in_order, packed_rows
from triton_ops.ops.common.matrices import Factors, Packer, check_matmul_count, padded_rows, rows_in, take_matrix
from triton_ops.ops.common.softmax import Partials, parts_for
from triton_ops.ops.common.streaming import Pass
from triton_ops.ops.head.base import with_last_axis
from triton_ops.ops.head.configs import TILE_COLUMNS, CrossEntropyProblem, RowChunks, multiplies_by_tiles
from triton_ops.ops.head.counted import CountedRows
from triton_ops.ops.head.kernels.cross_entropy import losses_kernel, reduce_losses_kernel, unit_kernel
from triton_ops.ops.head.kernels.exponentials import exponentials_kernel
from triton_ops.ops.head.matmuls import GradientMatmuls, softmax_rows_step
from triton_ops.ops.head.plan import pack_row_chunk, score_steps, tile_steps
from triton_ops.ops.sparse.configs import Scoring
from triton_ops.ops.sparse.plan import accumulating_steps

_BLOCK = 1024


def target_rows(op: Any) -> Rows:
    return in_order(with_last_axis(op.target, len(op.input.shape)))


def kept_matrix(weight_sums: Buffer, problem: Scoring) -> View:
    """Views the result `weight_sums` as the logits' gradient."""
    stride = round_up(problem.n, VECTOR_BYTES // problem.dtype.itemsize)
    return View(replace(weight_sums, dtype=problem.dtype), (problem.rows, problem.n), (stride, 1))


def plan_cross_entropy(op: Any, problem: CrossEntropyProblem, config: RowChunks) -> Plan:
    check_matmul_count(op.name, config.matmul_count(problem), problem.rows, problem.n)
    return _Planner(op, problem, config).plan()


class _Planner:
    def __init__(self, op: Any, problem: CrossEntropyProblem, config: RowChunks) -> None:
        self.op, self.problem, self.config = op, problem, config
        self.scratch, self.steps = Scratch(), list[Step]()
        self.by_tiles, self.has_gradients = multiplies_by_tiles(problem), op.of_input or op.of_weight or op.of_bias
        is_usual = not (op.softcap or op.label_smoothing or op.of_bias or op.keeps_logit_grads)
        self.stores_exponentials = self.has_gradients and self.by_tiles and problem.dtype == torch.bfloat16 and is_usual
        self.factors = Packer(problem.dtype, self.by_tiles, self.scratch, self.steps).factors(op)
        inverting, self.scaling = op.scaling(contiguous(op.input.shape, problem.dtype), self.scratch)
        self.steps += inverting
        self.weight_sums = op.of_weight and op.ref("weight_sums", wide=True)[0]
        self.common = self._arguments()

    def _for_each_row(self, is_wanted: object = True, dtype: torch.dtype = torch.float32) -> Buffer | None:
        return self.scratch.take(dtype, self.problem.rows, vectors=False) if is_wanted else None

    def _arguments(self) -> dict[str, Any]:
        op, rows, has_gradients = self.op, self.problem.rows, self.has_gradients
        return {
            **op.pointers("target", "class_weights", "loss", "divisor", "scale", "normalisers", "scores", "logit_sums"),
            **self.scaling._asdict(),
            **{name: op.number(name, float32_bits) for name in ("label_smoothing", "z_loss")},
            "losses_ptr": op.buffer("loss") if op.reduction == "none" else self._for_each_row(),
            "label_weights_ptr": self._for_each_row(),
            "labels_ptr": self._for_each_row(has_gradients, torch.int64),
            "factors_ptr": self._for_each_row(has_gradients),
            "log_prob_grads_ptr": self._for_each_row(has_gradients),
            "grad_logit_sum_ptr": self._for_each_row(has_gradients and op.label_smoothing),
            "multiples_ptr": self._for_each_row(self.stores_exponentials),
            "label_grads_ptr": self._for_each_row(self.stores_exponentials),
            "unit_ptr": self.scratch.take(torch.float32, 1, vectors=False) if has_gradients else None,
            "slopes_ptr": None,
            "chosen": target_rows(op),
            "class_weights": op.class_weights and in_order(op.class_weights),
            "normalisers": packed_rows(rows, 2),
            "logit_sum_grads": packed_rows(rows, 1),
            "rows": rows,
            "chunk_rows": self.config.chunk_rows(self.problem),
            "classes": self.problem.n,
            "first_class": 0,
            "HAS_SCORES": self.by_tiles,
            "SKIPS": self.by_tiles,
            "REDUCTION": op.reduction,
            "BLOCK": _BLOCK,
        }

    def plan(self) -> Plan:
        problem, common, scratch, steps = self.problem, self.common, self.scratch, self.steps
        target, chunk_rows = common["target_ptr"], common["chunk_rows"]
        ignore_index = self.op.number("ignore_index", int)
        counted = CountedRows.find(target, common["chosen"], ignore_index, scratch, steps, chunk_rows=chunk_rows)
        common |= {"sources_ptr": counted.sources_ptr, "counts_ptr": counted.count_ptr}
        if common["unit_ptr"]:
            steps.append(launch(unit_kernel, 1, COPY_WARPS, common, IS_FLOAT16=problem.dtype == torch.float16))
        if self.by_tiles:
            steps += score_steps(problem, self.config.tiles(problem), self.factors, common | {"indices_ptr": target})
        for number, first in enumerate(range(0, problem.rows, chunk_rows)):
            with scratch.borrowed():
                self._add_chunk(counted.chunk(number, chunk_rows), first, min(chunk_rows, problem.rows - first))
        if self.stores_exponentials and self.op.of_weight:
            labels, scales, totals = common["labels_ptr"], common["label_grads_ptr"], self._weight_totals()
            steps += accumulating_steps(
                self.factors.input, labels, totals, problem.rows, problem.multiprocessors, scratch, scales
            )
        steps.append(launch(reduce_losses_kernel, 1, COPY_WARPS, common))
        return Plan(self.config, tuple(steps), scratch.nbytes)

    def _weight_totals(self) -> View:
        return View(self.weight_sums, (self.problem.n, self.problem.width), (self.problem.width, 1))

    def _take_matrices(self, first: int, rows: int) -> tuple[View | None, View | None]:
        """Returns where the first matmul stores its result, and where the logits' gradient goes. Often they are one."""
        problem, logit_grads = self.problem, None
        if self.op.keeps_logit_grads:
            logit_grads = kept_matrix(self.weight_sums, problem).narrow(first, rows)
        elif self.has_gradients:
            logit_grads = take_matrix(self.scratch, problem.dtype, rows, problem.n)
        if logit_grads and (problem.rounds or self.stores_exponentials):
            return logit_grads, logit_grads
        if logit_grads or self.op.label_smoothing or not self.by_tiles:
            return take_matrix(self.scratch, problem.score_dtype, rows, problem.n), logit_grads
        return None, None

    def _add_chunk(self, counted: CountedRows, first: int, rows: int) -> None:
        problem, scratch, steps = self.problem, self.scratch, self.steps
        stored, logit_grads = self._take_matrices(first, rows)
        parts = ceil_div(problem.n, TILE_COLUMNS) if self.by_tiles else parts_for(problem.n)
        partials = self.op.take_partials(scratch, rows, parts, self.scaling)
        factors, partials = pack_row_chunk(counted, self.factors, partials, rows, scratch, steps)
        self._add_first_matmul(counted, factors, partials, stored)
        common = self.common | counted._asdict() | {"partials_ptr": partials.buffer, "parts": parts}
        common |= {"logits_ptr": stored and stored.buffer, "src": stored and padded_rows(stored)}
        steps.append(launch(losses_kernel, rows, COPY_WARPS, common, BLOCK=clamp(ceil_pow2(problem.n), _BLOCK, 4096)))
        if not (stored and logit_grads):
            return
        if self.stores_exponentials:
            given = {"exponentials_ptr": stored.buffer, "packed": rows_in(factors.input), "COLUMNS": TILE_COLUMNS}
            given["packed_ptr"] = factors.input.buffer if self.op.of_weight else None
            steps.append(launch(exponentials_kernel, rows, COPY_WARPS, common | given))
        else:
            steps.append(softmax_rows_step(stored, logit_grads, common))
        self._add_gradients(GradientMatmuls(problem, counted, self.by_tiles, scratch), factors, logit_grads, first > 0)

    def _add_first_matmul(self, counted: CountedRows, factors: Factors, partials: Partials, stored: Any) -> None:
        problem = self.problem
        if not self.by_tiles:
            whole = Pass(problem.score_dtype, rows_in(stored), problem.multiprocessors)
            self.steps += [factors.into(stored)[0], partials.from_logits(stored.buffer, whole)]
            return
        scores = self.common["scores_ptr"] if self.stores_exponentials else None
        given = {"anchors_ptr": counted.packed(scores, factors.rows, self.scratch, self.steps), "stored_desc": stored}
        self.steps += tile_steps(problem, self.config.tiles(problem), factors, partials, given | counted._asdict())

    def _add_gradients(self, matmuls: GradientMatmuls, factors: Factors, logit_grads: View, adds: bool) -> None:
        op, common, rest = self.op, self.common, {}
        if self.stores_exponentials:
            rest = {name: common[name] for name in ("labels_ptr", "label_grads_ptr")}
            rest |= {name: factors.arguments[name] for name in ("table_ptr", "table")}
            rest |= {"row_scales_ptr": common["multiples_ptr"], "row_scales": packed_rows(self.problem.rows, 1)}
        if op.of_input:
            with self.scratch.borrowed():
                sums = matmuls.take_sums(*logit_grads.shape)
                self.steps += matmuls.of_input(logit_grads, factors.weight, sums, adds=False)
                self.steps += matmuls.to_rows(sums, factors.rows, op.ref("input_sums", wide=True)[0], **rest)
        if self.problem.adds_up_weight:
            self.steps += matmuls.of_weight(logit_grads, factors.input, self._weight_totals(), adds)
        if op.of_bias:
            self.steps += matmuls.of_bias(logit_grads, op.buffer("bias_sums"), adds)
