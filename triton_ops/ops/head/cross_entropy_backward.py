"""Makes one gradient of `linear_cross_entropy` from what its forward pass has prepared."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Op, Output, one_of, rows, runtime, table
from triton_ops.core.plan import Plan, Scratch, Step
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, in_vectors, one_for_each_row, row_major
from triton_ops.ops.common.matrices import as_matrix, result_matrix, take_matrix
from triton_ops.ops.head.configs import keeps_logit_grads, multiplies_by_tiles
from triton_ops.ops.head.counted import CountedRows
from triton_ops.ops.head.cross_entropy_plan import kept_matrix, target_rows
from triton_ops.ops.head.cross_entropy_reference import kept_logit_grads
from triton_ops.ops.head.matmuls import GradientMatmuls, rounding_steps
from triton_ops.ops.sparse.configs import Scoring, scoring_of


@register
class LinearCrossEntropyBackward(Op):
    """`sums` is the forward pass's result for the operand that `of` names. `grad` has the shape of the loss."""

    input: TensorSpec = rows()
    weight: TensorSpec = table()
    bias: TensorSpec | None = table()
    target: TensorSpec = rows()
    sums: TensorSpec = table()
    scale: TensorSpec = table()
    grad: TensorSpec = table()
    ignore_index: Any = runtime()
    of: str = one_of("input", "weight", "bias")
    autocast: torch.dtype | None = None

    name, function = "linear_cross_entropy_backward", "linear_cross_entropy"
    schema = (
        "(Tensor input, Tensor weight, Tensor? bias, Tensor target, Tensor sums, Tensor scale, Tensor grad,"
        " Scalar ignore_index, str of, ScalarType? autocast) -> Tensor"
    )
    # A second derivative is thus refused, and not silently zero.
    differentiable, mixes_rows = ("input", "weight", "bias", "grad"), True
    plain_way = "F.linear and F.cross_entropy"

    @property
    def dtype(self) -> torch.dtype:
        return self.autocast or self.input.dtype

    @property
    def leading(self) -> tuple[int, ...]:
        return self.input.shape[:-1]

    @property
    def has_logit_grads(self) -> bool:
        n, width = self.weight.shape
        return self.of == "weight" and keeps_logit_grads(math.prod(self.leading), width, n, self.dtype)

    def outputs(self) -> list[Output]:
        return [contiguous(self.spec(self.of).shape, self.spec(self.of).dtype)]

    def is_vacuous(self) -> bool:
        return 0 in (*self.leading, *self.result.shape)

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        given = self.by_name(operands)
        sums, scale = given.sums, given.grad * given.scale
        if self.has_logit_grads:
            counted = given.input[given.target.long() != given.ignore_index].to(self.dtype).float()
            with torch.autocast(self.device.type, enabled=False):
                sums = kept_logit_grads(sums, self)[: len(counted)].float().T @ counted
        sums = sums.reshape(self.result.shape)
        return ((sums * scale[..., None]).where(sums != 0, 0).to(self.result.dtype).contiguous(),)

    def problem(self, gpu: Gpu) -> Scoring:
        return scoring_of(self.dtype, self.input, self.weight, 1, gpu)

    def plan(self, problem: Scoring, config: None) -> Plan:
        scratch, steps, result = Scratch(), list[Step](), result_matrix(self, "result")
        if self.of != "input" and self.sums.strides != (1,) and self.sums.shape != (1,):
            raise RuntimeError(f"{self.name}: sums must be contiguous, as the forward pass gave them")
        if self.has_logit_grads:
            counted = CountedRows.find(
                self.buffer("target"), target_rows(self), self.number("ignore_index", int), scratch, steps
            )
            packed = take_matrix(scratch, problem.dtype, problem.rows, problem.width)
            steps += counted.packing(self.buffer("input", src := in_vectors(self.input)), src, packed)
            matmuls = GradientMatmuls(problem, counted, multiplies_by_tiles(problem), scratch)
            logit_grads = kept_matrix(self.ref("sums", wide=True)[0], problem)
            steps += matmuls.of_weight(logit_grads, packed, result, scales=(self.buffer("scale"), self.buffer("grad")))
            return Plan(None, tuple(steps), scratch.nbytes)
        buffer, spec = self.ref("sums", wide=True)
        is_dense = self.of != "input" or spec.strides == row_major(spec.shape)
        sums = (
            replace(result, buffer=buffer) if is_dense else as_matrix((buffer, spec), spec.dtype, False, scratch, steps)
        )
        upstream = one_for_each_row(self.grad, contiguous((*self.result.shape[:-1], 1), torch.float32))
        steps += rounding_steps(
            sums, result, scale_ptr=self.buffer("scale"), row_scales_ptr=self.buffer("grad"), row_scales=upstream
        )
        return Plan(None, tuple(steps), scratch.nbytes)
