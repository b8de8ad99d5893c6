"""The gradients of the linear log-softmax ops. This has no public function, but can be tuned and timed as the others.

The logits' gradient is made for all rows and a slice of the classes at a time. Each slice of the weight's gradient is
then one matmul, rounded once. Only the input's gradient adds up over the slices, and it does so in float32.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Output, optional_runtime, per_row, rows, runtime, table
from triton_ops.core.plan import Plan, Scratch, Step, TorchCall, View, launch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, packed_rows
from triton_ops.ops.common.elementwise_steps import copy_step
from triton_ops.ops.common.matrices import Factors, Packer, check_matmul_count, narrowed, take_matrix, with_leading
from triton_ops.ops.head.base import Head, with_last_axis
from triton_ops.ops.head.configs import TILE_COLUMNS, Gradients, choose_gradients_config, tiles_for
from triton_ops.ops.head.kernels.linear import softmax_tiles_kernel
from triton_ops.ops.head.log_softmax_backward import SoftmaxBackward
from triton_ops.ops.head.plan import at_indices
from triton_ops.ops.head.reference import Scale, logit_gradients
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

    name = "linear_log_softmax_backward"
    schema = (
        "(Tensor input, Tensor weight, Tensor? bias, Tensor indices, Tensor scores, Tensor normalisers, Tensor grad,"
        " Tensor? grad_entropy, Tensor? grad_logsumexp, Scalar temperature, Tensor? temperatures, Scalar? softcap,"
        " Scalar? ignore_index, bool distinct, bool is_part, bool of_input, bool of_weight, bool of_bias,"
        " ScalarType? autocast) -> (Tensor, Tensor, Tensor)"
    )
    space, result_names = GRADIENTS_SPACE, ("input_grad", "weight_grad", "bias_grad")
    # A second derivative is thus refused, and not silently zero.
    differentiable = ("input", "weight", "bias", "grad", "grad_entropy", "grad_logsumexp", "temperatures")

    @property
    def k(self) -> int:  # type: ignore[override]
        return with_last_axis(self.indices, len(self.input.shape)).shape[-1]

    def outputs(self) -> list[Output]:
        wanted = zip((self.input, self.weight, self.bias), (self.of_input, self.of_weight, self.of_bias), strict=True)
        return [contiguous(x.shape, x.dtype) if x and is_wanted else self.dtype for x, is_wanted in wanted]

    def summed_results(self) -> Sequence[str]:
        return [name for name in ("weight_grad", "bias_grad") if self.spec(name)]

    def is_vacuous(self) -> bool:
        has_no_gradient = self.k == 0 and not (self.grad_entropy or self.grad_logsumexp)
        return 0 in (*self.leading, self.weight.shape[0]) or has_no_gradient

    def reference(self, input: Any, weight: Any, bias: Any, *others: Any) -> Sequence[Tensor | None]:
        input, weight, bias = self.as_float32([x if x is None else x.detach() for x in (input, weight, bias)])
        indices, _, normalisers, grad, *of_stats, temperature, temperatures, softcap, ignore_index = others
        of_stats = [x if x is None else x.expand(self.leading) for x in of_stats]
        row_chunks = self.row_chunks(
            Scale.of(temperature, temperatures, softcap), input, indices, normalisers, grad, *of_stats
        )
        of_input, of_weight, of_bias = [], torch.zeros_like(weight) if self.of_weight else weight, 0
        for scale, x, indices, normalisers, grad, *of_stats in row_chunks:
            grads = (grad, *(each if each is None else each[:, 0] for each in of_stats))
            logits = self.logits_of(x, weight, bias)
            of_logits = logit_gradients(logits, indices, normalisers, grads, scale, ignore_index, self.is_part).float()
            with torch.autocast(x.device.type, enabled=False):
                of_input += [of_logits @ weight] if self.of_input else []
                of_weight = of_weight.addmm_(of_logits.T, x) if self.of_weight else of_weight
            of_bias = of_bias + of_logits.sum(0)  # type: ignore[assignment]
        sums: list[Any] = [torch.cat(of_input) if self.of_input else None, of_weight, of_bias]
        return tuple(
            x.reshape(spec.shape).to(spec.dtype, memory_format=torch.contiguous_format, copy=True)
            if isinstance(spec, TensorSpec)
            else None
            for x, spec in zip(sums, self.outputs(), strict=True)
        )

    def plan(self, problem: Scoring, config: Gradients | None) -> Plan:
        config, scratch = config or choose_gradients_config(problem), Scratch()
        width, (of_input, of_weight, of_bias) = config.width(problem), map(self.buffer, self.result_names)
        check_matmul_count(self.name, ceil_div(problem.n, width), problem.rows, problem.n)
        steps, common = self.factors(problem.n, scratch)
        listing, listed = self._listed_gradients(problem, common, scratch)
        steps += listing
        packer = Packer(problem.dtype, config.tiles, scratch, steps)
        whole_input, whole_weight, whole_bias = (self.ref(name, wide=True) for name in Factors._fields)
        input, of_logits = packer.matrix(whole_input), take_matrix(scratch, problem.dtype, problem.rows, width)
        sums = of_input
        if of_input and of_input.dtype != torch.float32:
            sums = scratch.take(torch.float32, problem.rows * problem.width)
        for first, last in pairwise(config.edges(problem)):
            with scratch.borrowed():
                weight = packer.matrix(narrowed(whole_weight, first, last - first))
                factors = Factors(input, weight, packer.bias(whole_bias and narrowed(whole_bias, first, last - first)))
                part = replace(of_logits, shape=(problem.rows, factors.n))
                steps += self._softmax_term(problem, config, factors, part, common, scratch)
                steps += at_indices(part, first, scatters=True, **listed)
            of_classes = (_rows_from(of_weight, first, weight.shape), _rows_from(of_bias, first, weight.shape[:1]))
            results = (_rows_from(sums, 0, input.shape), *of_classes)
            steps.append(TorchCall(_multiply_out, (part, input, weight, *results, first > 0)))
        if sums != of_input and problem.width:
            steps.append(copy_step(*((x, contiguous(input.shape, x.dtype)) for x in (sums, of_input))))
        return Plan(config, tuple(steps), scratch.nbytes)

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
        self,
        problem: Scoring,
        config: Gradients,
        factors: Factors,
        part: View,
        common: dict[str, Any],
        scratch: Scratch,
    ) -> list[Step]:
        if not config.tiles:
            matmul, logits = factors.into(take_matrix(scratch, problem.dtype, *part.shape))
            return [
                matmul,
                self.softmax_term(with_leading(logits, self.leading), with_leading(part, self.leading), common),
            ]
        tiles = tiles_for(problem)
        programs, given = factors.tiled(
            tiles.rows, TILE_COLUMNS, ceil_div(factors.n, TILE_COLUMNS), problem.multiprocessors
        )
        given["result_desc"] = replace(part, tile=(tiles.rows, TILE_COLUMNS))
        return [launch(softmax_tiles_kernel, programs, tiles.warps, common | given, stages=tiles.stages)]


def _rows_from(result: Any, first: int, shape: tuple[int, ...]) -> View | None:
    """Views a contiguous result from its row `first` on."""
    strides = (max(shape[1], 1), 1) if len(shape) > 1 else (1,)
    return result and View(result.after(first * (shape[1] if len(shape) > 1 else 1)), shape, strides)


def _multiply_out(
    of_logits: Tensor, input: Tensor, weight: Tensor, of_input: Any, of_weight: Any, of_bias: Any, adds: bool
) -> None:
    """Computes one slice's part of each gradient that is wanted."""
    if of_input is not None:
        _multiply(of_logits, weight, of_input, adds)
    if of_weight is not None:
        _multiply(of_logits.T, input, of_weight, adds=False)
    if of_bias is not None:
        of_bias.copy_(of_logits.sum(0, dtype=torch.float32))


def _multiply(a: Tensor, b: Tensor, result: Tensor, adds: bool) -> None:
    """torch gives a float32 matmul of 16-bit factors only on a GPU, and not where it may add up in float16."""
    sums_in_half = a.is_cuda and a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    if result.dtype == a.dtype:
        torch.addmm(result, a, b, beta=int(adds), out=result)
    elif result.dtype == torch.float32 and result.is_cuda and not sums_in_half:
        torch.addmm(result, a, b, out_dtype=torch.float32, beta=int(adds), out=result)
    else:
        dtype = a.dtype if sums_in_half else torch.float32
        matmul = torch.mm(a.to(dtype), b.to(dtype), out=a.new_empty(result.shape, dtype=dtype))
        (result.add_ if adds else result.copy_)(matmul)
