"""The gradients of the linear log-softmax ops. This has no public function, but can be tuned and timed as the others.

The logits' gradient is made for all rows and a slice of the classes at a time. Each slice of the weight's gradient is
then one product, rounded once. Only the input's gradient adds up over the slices, and it does so in float32.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Operands, Options, Output, optional_runtime, per_row, rows, runtime, table
from triton_ops.core.plan import Plan, Scratch, Step, TorchCall, View, launch
from triton_ops.core.registration import register
from triton_ops.core.rows import packed_rows
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.kernels.log_softmax.linear import softmax_tiles_kernel
from triton_ops.ops.dense_product import Factors, Placing, check_products, narrowed, operand, take_matrix, with_leading
from triton_ops.ops.elementwise.embedded import copy_step
from triton_ops.ops.linear_log_softmax.head import Head
from triton_ops.ops.linear_log_softmax.planning import at_indices
from triton_ops.ops.linear_log_softmax.space import (
    GRADIENTS_SPACE,
    STRIPE,
    Gradients,
    choose_gradients_config,
    tiles_for,
)
from triton_ops.ops.linear_topk.space import Scoring
from triton_ops.ops.log_softmax.backward import SoftmaxBackward
from triton_ops.ops.log_softmax.reference import Scale, chosen_logits, logit_gradients
from triton_ops.ops.log_softmax.softmax import with_last_axis
from triton_ops.tuning import data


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
    space = GRADIENTS_SPACE
    differentiated = ()

    @property
    def k(self) -> int:  # type: ignore[override]
        return with_last_axis(self.indices, len(self.input.shape)).shape[-1]

    def outputs(self) -> list[Output]:
        wanted = zip((self.input, self.weight, self.bias), (self.of_input, self.of_weight, self.of_bias), strict=True)
        return [contiguous(x.shape, x.dtype) if x and is_wanted else self.dtype for x, is_wanted in wanted]

    def summed_results(self) -> Sequence[int]:
        return [at for at, is_wanted in ((1, self.of_weight), (2, self.of_bias)) if is_wanted]

    def is_vacuous(self) -> bool:
        has_no_gradient = self.k == 0 and not (self.grad_entropy or self.grad_logsumexp)
        return 0 in (*self.leading, self.weight.shape[0]) or has_no_gradient

    @classmethod
    def differentiable(cls, operands: Operands, options: Options) -> Sequence[int]:
        return 0, 1, 2, 6, 7, 8, 10  # so that a second derivative is refused, and not silently zero

    def reference(self, *operands: Any) -> Sequence[Tensor | None]:
        input, weight, bias = self.as_float32([x if x is None else x.detach() for x in operands[:3]])
        indices, _, normalisers, grad, *of_stats, temperature, temperatures, softcap, ignore_index = operands[3:]
        of_stats = [x if x is None else x.expand(self.leading) for x in of_stats]
        bands = self.bands(Scale.of(temperature, temperatures, softcap), input, indices, normalisers, grad, *of_stats)
        of_input, of_weight, of_bias = [], torch.zeros_like(weight) if self.of_weight else weight, 0
        for scale, x, indices, normalisers, grad, *of_stats in bands:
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
        width, (of_input, of_weight, of_bias) = config.width(problem), self.result_buffers()
        check_products(self.name, ceil_div(problem.n, width), problem.rows, problem.n)
        steps, common = self.factors(problem.n, scratch)
        listing, listed = self._listed_gradients(problem, common, scratch)
        steps += listing
        placing = Placing(problem.dtype, config.tiles, scratch, steps)
        input, of_logits = (
            placing.matrix(operand(self.input, 0)),
            take_matrix(scratch, problem.dtype, problem.rows, width),
        )
        sums = of_input
        if of_input and of_input.dtype != torch.float32:
            sums = scratch.take(torch.float32, problem.rows * problem.width)
        for first, last in pairwise(config.edges(problem)):
            with scratch.borrowed():
                weight = placing.matrix(narrowed(operand(self.weight, 1), first, last - first))
                factors = Factors(
                    input, weight, placing.bias(self.bias and narrowed(operand(self.bias, 2), first, last - first))
                )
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
            product, logits = factors.into(take_matrix(scratch, problem.dtype, *part.shape))
            return [
                product,
                self.softmax_term(with_leading(logits, self.leading), with_leading(part, self.leading), common),
            ]
        tiles = tiles_for(problem)
        programs, given = factors.tiled(tiles.rows, STRIPE, ceil_div(factors.n, STRIPE), problem.multiprocessors)
        given["result_tiles"] = replace(part, tile=(tiles.rows, STRIPE))
        return [launch(softmax_tiles_kernel, programs, tiles.warps, common | given, stages=tiles.stages)]

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "LinearLogSoftmaxBackward":
        shape = (*first.shape[:-1], fields.pop("k"))
        factors, autocast = cls.factors_from(first, **fields)
        indices, scores, grad = (contiguous(shape, dtype) for dtype in (torch.int64, first.dtype, torch.float32))
        others = indices, scores, contiguous((*shape[:-1], 2), torch.float32), grad
        return cls(*factors, *others, of_bias=fields["bias"], autocast=autocast)  # type: ignore[call-arg,misc]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        factors, indices = (
            self.make_factors(device),
            data.random_indices(self.indices.shape, self.weight.shape[0], device),
        )
        (input, weight, bias), scores, normalisers = self.as_float32(factors), [], []
        for scale, x, own in self.bands(Scale(1.0, None), input, indices):
            scores.append(chosen_logits(logits := self.logits_of(x, weight, bias), own))
            normalisers.append(scale.normalisers(logits, moments=0))
        saved = torch.cat(scores).view(self.scores.shape), torch.cat(normalisers).view(self.normalisers.shape)
        grad = data.filled(self.grad, data.USUAL_DATA, -1, device, seed=9)
        return [*factors, indices, *saved, grad, None, None, 1.0, None, None, None]

    def baseline(self, *inputs: Any) -> Sequence[Any]:
        (input, weight, bias, indices), grad = inputs[:4], inputs[6]
        term = self.baseline_log_probs(input, weight, bias).exp() * -grad.sum(-1, keepdim=True)
        of_logits = term.scatter_add_(-1, indices, grad).to(self.dtype).flatten(0, -2)
        of_weight = (of_logits.T @ input.flatten(0, -2)).to(weight.dtype)
        return of_logits @ weight.to(self.dtype), of_weight, of_logits.sum(0) if self.bias else None

    def expected(self, *inputs: Any) -> Sequence[Any]:
        return self.reference(*inputs)

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return self.is_right_gradient(result, expected)


def _rows_from(result: Any, first: int, shape: tuple[int, ...]) -> View | None:
    """Of a contiguous result."""
    strides = (max(shape[1], 1), 1) if len(shape) > 1 else (1,)
    return result and View(result.after(first * (shape[1] if len(shape) > 1 else 1)), shape, strides)


def _multiply_out(
    of_logits: Tensor, input: Tensor, weight: Tensor, of_input: Any, of_weight: Any, of_bias: Any, adds: bool
) -> None:
    """One slice's part of each gradient that is wanted."""
    if of_input is not None:
        _multiply(of_logits, weight, of_input, adds)
    if of_weight is not None:
        _multiply(of_logits.T, input, of_weight, adds=False)
    if of_bias is not None:
        of_bias.copy_(of_logits.sum(0, dtype=torch.float32))


def _multiply(a: Tensor, b: Tensor, result: Tensor, adds: bool) -> None:
    """torch gives a float32 product of 16-bit factors only on a GPU, and not where it may add up in float16."""
    sums_in_half = a.is_cuda and a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    if result.dtype == a.dtype:
        torch.addmm(result, a, b, beta=int(adds), out=result)
    elif result.dtype == torch.float32 and result.is_cuda and not sums_in_half:
        torch.addmm(result, a, b, out_dtype=torch.float32, beta=int(adds), out=result)
    else:
        dtype = a.dtype if sums_in_half else torch.float32
        product = torch.mm(a.to(dtype), b.to(dtype), out=a.new_empty(result.shape, dtype=dtype))
        (result.add_ if adds else result.copy_)(product)
