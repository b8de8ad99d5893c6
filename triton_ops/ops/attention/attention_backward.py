"""The gradients of `sparse_attention`. The backward pass has a config of its own, and may take another algorithm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Output, only_if, optional_runtime, per_row, rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.attention import reference
from triton_ops.ops.attention.base import OverChosenKeys
from triton_ops.ops.attention.configs import AttentionProblem, Config
from triton_ops.ops.attention.plan import plan_attention
from triton_ops.ops.attention.space import ATTENTION
from triton_ops.tuning.tunable import Tunable


@register
class SparseAttentionBackward(OverChosenKeys, Tunable):
    """The keys' and the values' gradients have the query's leading dimensions. The deltas give that of the sinks."""

    grad: TensorSpec = rows()
    logsumexp_grad: TensorSpec | None = rows()
    output: TensorSpec = rows()
    logsumexp: TensorSpec = rows()
    query: TensorSpec = rows()
    key: TensorSpec = table()
    value: TensorSpec | None = table()
    indices: TensorSpec = rows()
    starts: TensorSpec | None = per_row()
    lengths: TensorSpec | None = per_row()
    key_mask: TensorSpec | None = table()
    scale: Any = optional_runtime()
    block: int = 1
    wants_keys: bool = True

    name = "sparse_attention_backward"
    schema = (
        "(Tensor grad, Tensor? logsumexp_grad, Tensor output, Tensor logsumexp, Tensor query, Tensor key,"
        " Tensor? value, Tensor indices, Tensor? starts, Tensor? lengths, Tensor? key_mask, Scalar? scale, int block,"
        " bool wants_keys) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    forward_names = (
        "output",
        "logsumexp",
        "query",
        "key",
        "value",
        "indices",
        "starts",
        "lengths",
        "key_mask",
        "scale",
    )
    result_names, space = ("query_grad", "key_grad", "value_grad", "deltas"), ATTENTION
    differentiable = ("grad", "logsumexp_grad", "query", "key", "value", "logsumexp")

    @property
    def dv(self) -> int:
        return self.grad.shape[-1]

    def outputs(self) -> list[Output]:
        dtype, tables = self.query.dtype, (only_if(self.wants_keys, x) for x in (self.key, self.value))
        of_tables = [contiguous((*self.leading, *x.shape[-3:]), dtype) if x else dtype for x in tables]
        return [contiguous(self.query.shape, dtype), *of_tables, contiguous(self.logsumexp.shape, torch.float32)]

    def summed_results(self) -> Sequence[str]:
        return ("key_grad", "value_grad")

    def reference(self, *operands: Any) -> Sequence[Tensor | None]:
        named = self.by_name(operands)
        gradients = reference.gradients(self.inputs(operands), named.output, named.logsumexp, *operands[:2])
        pairs = zip(gradients, self.outputs(), strict=True)
        return tuple(
            [x.reshape(y.shape).to(y.dtype).contiguous() if isinstance(y, TensorSpec) else None for x, y in pairs]
        )

    def problem(self, gpu: Gpu) -> AttentionProblem:
        return self.attending(gpu, is_backward=True)

    def plan(self, problem: AttentionProblem, config: Config | None) -> Plan:
        return plan_attention(self, problem, config)
