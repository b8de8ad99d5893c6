"""The probabilities that `sparse_attention` may return. They take a pass of their own, once the logsumexp is known."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Operands, Options, optional_runtime, per_row, rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.attention import reference
from triton_ops.ops.attention.base import OverChosenKeys
from triton_ops.ops.attention.configs import AttentionProblem
from triton_ops.ops.attention.gather_plan import plan_probs
from triton_ops.ops.common.queries import as_leading_dimension


@register
class SparseAttentionProbs(OverChosenKeys):
    query: TensorSpec = rows()
    key: TensorSpec = table()
    indices: TensorSpec = rows()
    starts: TensorSpec | None = per_row()
    lengths: TensorSpec | None = per_row()
    key_mask: TensorSpec | None = table()
    scale: Any = optional_runtime()
    logsumexp: TensorSpec = rows(default=None)
    block: int = 1

    name, differentiable = "sparse_attention_probs", ()
    schema = (
        "(Tensor query, Tensor key, Tensor indices, Tensor? starts, Tensor? lengths, Tensor? key_mask, Scalar? scale,"
        " Tensor logsumexp, int block) -> Tensor"
    )

    def outputs(self) -> list[TensorSpec]:
        return [contiguous(self.indices.shape, torch.float32)]

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        named = self.by_name(operands)
        return (reference.probs(self.inputs(operands), named.logsumexp).view(named.indices.shape),)

    def problem(self, gpu: Gpu) -> AttentionProblem:
        return self.attending(gpu)

    def plan(self, problem: AttentionProblem, config: None) -> Plan:
        return plan_probs(self, problem)

    @classmethod
    def batched(cls, operands: Operands, dims: Sequence[int | None], options: Options, batch_size: int) -> Any:
        return as_leading_dimension(cls, operands, dims, options, batch_size)
