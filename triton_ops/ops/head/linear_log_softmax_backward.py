"""The gradients of the linear log-softmax ops. This has no public function, but can be tuned and timed as the others.

The logits' gradient is made for all rows that count and a slice of the classes at a time. Each slice of the weight's
gradient is then one matmul, rounded once. Only the input's gradient adds up over the slices, and it does so in float32.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Output, optional_runtime, per_row, rows, runtime, table
from triton_ops.core.plan import Plan, Scratch, Step, View, launch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, in_order, in_vectors, one_for_each_row, packed_rows
from triton_ops.ops.common.matrices import Factors, Packer, check_matmul_count, narrowed, result_matrix, take_matrix
from triton_ops.ops.head.base import Head, with_last_axis
from triton_ops.ops.head.configs import TILE_COLUMNS, Gradients, choose_gradients_config, tiles_for
from triton_ops.ops.head.counted import CountedRows
from triton_ops.ops.head.kernels.logit_grads import softmax_tiles_kernel
from triton_ops.ops.head.log_softmax_backward import SoftmaxBackward
from triton_ops.ops.head.matmuls import GradientMatmuls, softmax_rows_step
from triton_ops.ops.head.plan import at_indices
from triton_ops.ops.head.reference import Scale, counted_rows, logit_gradients
from triton_ops.ops.head.space import GRADIENTS_SPACE
from triton_ops.ops.sparse.configs import Scoring


@register
class LinearLogSoftmaxBackward(SoftmaxBackward, Head):
    input: TensorSpec = rows()
    weight: TensorSpec = table()
    bias: TensorSpec | None = table()
    indices: TensorSpec = rows()
    scores: TensorSpec = rows()
    normalisers: TensorSpec = rows()
    grad: TensorSpec = rows()
    grad_entropy: TensorSpec | None = per_row(default=None)
    grad_logsumexp: TensorSpec | None = per_row(default=None)
    temperature: Any = runtime()
    temperatures: TensorSpec | None = per_row(default=None)
    softcap: Any = optional_runtime()
    ignore_index: Any = optional_runtime()
    distinct: bool = False
    is_part: bool = False
    of_input: bool = True
    of_weight: bool = True
    of_bias: bool = False
    autocast: torch.dtype | None = None
    round_logits: bool = True
    skips_rows: bool = False  # whether a row with only ignored indices is left out even if the stats have gradients
    grad_logit_sum: TensorSpec | None = per_row(default=None)
    class_weights: TensorSpec | None = table(default=None)

    name = "linear_log_softmax_backward"
    schema = (
        "(Tensor input, Tensor weight, Tensor? bias, Tensor indices, Tensor scores, Tensor normalisers, Tensor grad,"
        " Tensor? grad_entropy, Tensor? grad_logsumexp, Scalar temperature, Tensor? temperatures, Scalar? softcap,"
        " Scalar? ignore_index, bool distinct, bool is_part, bool of_input, bool of_weight, bool of_bias,"
        " ScalarType? autocast, bool round_logits=True, bool skips_rows=False, Tensor? grad_logit_sum=None,"
        " Tensor? class_weights=None) -> (Tensor, Tensor, Tensor)"
    )
    space, result_names = GRADIENTS_SPACE, ("input_grad", "weight_grad", "bias_grad")
    # A second derivative is thus refused, and not silently zero.
    differentiable = (
        "input",
        "weight",
        "bias",
        "grad",
        "grad_entropy",
        "grad_logsumexp",
        "temperatures",
        "grad_logit_sum",
    )

    @property
    def k(self) -> int:  # type: ignore[override]
        return with_last_axis(self.indices, len(self.input.shape)).shape[-1]

    @property
    def all_rows_count(self) -> bool:
        return self.distinct or (bool(self.grad_entropy or self.grad_logsumexp) and not self.skips_rows)

    def outputs(self) -> list[Output]:
        wanted = zip((self.input, self.weight, self.bias), (self.of_input, self.of_weight, self.of_bias), strict=True)
        return [contiguous(x.shape, x.dtype) if x and is_wanted else self.dtype for x, is_wanted in wanted]

    def summed_results(self) -> Sequence[str]:
        return [name for name in ("weight_grad", "bias_grad") if self.spec(name)]

    def is_vacuous(self) -> bool:
        has_no_gradient = self.k == 0 and not (self.grad_entropy or self.grad_logsumexp)
        return 0 in (*self.leading, self.weight.shape[0]) or has_no_gradient

    def reference(self, *operands: Any) -> Sequence[Tensor | None]:
        x = self.by_name(operands)
        input, weight, bias = self.as_float32([each if each is None else each.detach() for each in x[:3]])
        of_stats = [
            each if each is None else each.expand(self.leading)
            for each in (x.grad_entropy, x.grad_logsumexp, x.grad_logit_sum)
        ]
        outputs: Sequence[Any] = self.outputs()
        sums = [weight.new_zeros(each.shape) if isinstance(each, TensorSpec) else None for each in outputs]
        scale, class_weights = Scale.of(x.temperature, x.temperatures, x.softcap), x.class_weights
        for own, chunk, of_rows, indices, normalisers, grad, *stats, of_sum in self.row_chunks(
            scale, input, sums[0], x.indices, x.normalisers, x.grad, *of_stats
        ):
            grads = (grad, *(each if each is None else each[:, 0] for each in stats))
            of_each = of_sum if class_weights is None else of_sum * class_weights.float()
            logits = self.logits_of(chunk, weight, bias)
            of_logits = logit_gradients(logits, indices, normalisers, grads, own, x.ignore_index, self.is_part, of_each)
            counts = counted_rows(indices, x.ignore_index, self.is_part) | self.all_rows_count
            self.multiplied_out(of_logits.where(counts, 0), chunk.where(counts, 0), weight, (of_rows, *sums[1:]))
        return tuple(
            total if total is None else total.to(spec.dtype) for total, spec in zip(sums, outputs, strict=True)
        )

    def plan(self, problem: Scoring, config: Gradients | None) -> Plan:
        config, scratch = config or choose_gradients_config(problem), Scratch()
        check_matmul_count(self.name, ceil_div(problem.n, config.width(problem)), problem.rows, problem.n)
        steps, common = self.factors(problem.n, scratch)
        indices = None if self.all_rows_count else common["indices_ptr"]
        counted = CountedRows.find(indices, common["chosen"], common["ignore_index"], scratch, steps, -self.is_part)
        # torch's matmuls are a little faster, so ours are for the calls that may have rows to skip.
        matmuls = GradientMatmuls(problem, counted, config.tiles and bool(indices and self.ignore_index), scratch)
        common |= self._smoothing_arguments() | counted._asdict() | {"SKIPS": matmuls.by_tiles}
        listing, listed = self._listed_gradients(problem, common, scratch)
        input = self._packed_input(problem, scratch)
        steps += listing + counted.packing(self.buffer("input", src := in_vectors(self.input)), src, input)
        logit_grads = take_matrix(scratch, problem.dtype, problem.rows, config.width(problem))
        sums = matmuls.take_sums(problem.rows, config.width(problem)) if self.of_input else None
        packer = Packer(problem.dtype, config.tiles, scratch, steps)
        whole_weight, whole_bias = (self.ref(name, wide=True) for name in ("weight", "bias"))
        for first, last in pairwise(config.edges(problem)):
            with scratch.borrowed():
                weight = packer.matrix(narrowed(whole_weight, first, last - first))
                factors = Factors(input, weight, packer.bias(whole_bias and narrowed(whole_bias, first, last - first)))
                part = logit_grads.columns(0, factors.n)
                with scratch.borrowed():
                    steps += _softmax_term(problem, config, factors, part, common | {"first_class": first}, scratch)
                steps += at_indices(part, first, scatters=True, positions_ptr=counted.positions_ptr, **listed)
                if sums:
                    steps += matmuls.of_input(part, weight, sums, adds=first > 0)
                if self.of_weight:
                    steps += matmuls.of_weight(part, input, result_matrix(self, "weight_grad").narrow(first, factors.n))
                if self.of_bias:
                    steps += matmuls.of_bias(part, self.buffer("bias_grad").after(first))
        if sums:
            steps += matmuls.to_rows(sums, problem.rows, result_matrix(self, "input_grad").buffer)
        return Plan(config, tuple(steps), scratch.nbytes)

    def _smoothing_arguments(self) -> dict[str, Any]:
        column = contiguous((*self.leading, 1), torch.float32)
        return self.pointers("grad_logit_sum", "class_weights") | {
            "logit_sum_grads": self.grad_logit_sum and one_for_each_row(self.grad_logit_sum, column),
            "class_weights": self.class_weights and in_order(self.class_weights),
        }

    def _packed_input(self, problem: Scoring, scratch: Scratch) -> View:
        """The input's gradient is written last, so until then its memory can hold the rows that count."""
        if self.of_input and self.input.dtype == problem.dtype and problem.width and problem.width % 8 == 0:
            return result_matrix(self, "input_grad")
        return take_matrix(scratch, problem.dtype, problem.rows, problem.width)

    def _listed_gradients(
        self, problem: Scoring, common: dict[str, Any], scratch: Scratch
    ) -> tuple[list[Step], dict[str, Any]]:
        """The whole gradients of the logits at the indices, and the arguments with which each slice takes its own."""
        dst, slots = packed_rows(problem.rows, problem.k), problem.rows * problem.k
        gradients, columns = (scratch.take(dtype, slots, vectors=False) for dtype in (problem.dtype, torch.int64))
        given = {"logits_ptr": self.buffer("scores"), "src": self.rows_in_order(self.scores), "dst": dst}
        with scratch.borrowed():
            steps = self.chosen_gradients(common | given | {"result_ptr": gradients, "columns_ptr": columns}, scratch)
        return steps, {"chosen": dst, "list_ptr": gradients, "indices_ptr": columns}


def _softmax_term(
    problem: Scoring, config: Gradients, factors: Factors, part: View, common: dict[str, Any], scratch: Scratch
) -> list[Step]:
    if not config.tiles:
        matmul, logits = factors.into(part if problem.rounds else take_matrix(scratch, torch.float32, *part.shape))
        return [matmul, softmax_rows_step(logits, part, common | {"labels_ptr": None, "log_prob_grads_ptr": None})]
    tiles = tiles_for(problem)
    programs, given = factors.tiled(
        tiles.rows, TILE_COLUMNS, ceil_div(factors.n, TILE_COLUMNS), problem.multiprocessors
    )
    given |= {"result_desc": replace(part, tile=(tiles.rows, TILE_COLUMNS)), "ROUNDS": problem.rounds}
    return [launch(softmax_tiles_kernel, programs, tiles.warps, common | given, stages=tiles.stages)]
