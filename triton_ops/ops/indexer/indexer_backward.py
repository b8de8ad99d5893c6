"""The gradients of the indexer's scores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Output, only_if, per_row, rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.indexer import reference
from triton_ops.ops.indexer.backward_plan import plan_indexer_backward
from triton_ops.ops.indexer.base import Indexer
from triton_ops.ops.indexer.configs import Indexing


@register
class IndexerBackward(Indexer):
    """Gives the gradients that are wanted. That of the keys is float32, as it is added up over chunks of queries."""

    grad: TensorSpec = rows()
    indices: TensorSpec = rows()
    query: TensorSpec = rows()
    key: TensorSpec = table()
    weights: TensorSpec | None = rows()
    starts: TensorSpec | None = per_row()
    lengths: TensorSpec | None = per_row()
    key_mask: TensorSpec | None = table()
    relu: bool
    block: int
    wants_query: bool
    wants_key: bool
    wants_weights: bool

    name = "indexer_backward"
    schema = (
        "(Tensor grad, Tensor indices, Tensor query, Tensor key, Tensor? weights, Tensor? starts, Tensor? lengths,"
        " Tensor? key_mask, bool relu, int block, bool wants_query, bool wants_key, bool wants_weights)"
        " -> (Tensor, Tensor, Tensor)"
    )
    result_names, differentiable = ("query_grad", "key_grad", "weights_grad"), ("grad", "query", "key", "weights")

    def outputs(self) -> list[Output]:
        key, weights = self.key._replace(dtype=torch.float32), only_if(self.wants_weights, self.weights)
        specs = only_if(self.wants_query, self.query), only_if(self.wants_key, key), weights
        return [contiguous(each.shape, each.dtype) if each else torch.float32 for each in specs]

    def summed_results(self) -> Sequence[str]:
        return ("key_grad",)

    def reference(self, grad: Tensor, indices: Tensor, *operands: Any) -> Sequence[Tensor | None]:
        gradients = reference.gradients(self.scoring(*operands), indices, grad)
        pairs = zip(gradients, self.outputs(), strict=True)
        return tuple([x.to(spec.dtype).contiguous() if isinstance(spec, TensorSpec) else None for x, spec in pairs])

    def problem(self, gpu: Gpu) -> Indexing:
        return self.indexing(gpu, self.indices.shape[-1], sorted=False)

    def plan(self, problem: Indexing, config: None) -> Plan:
        return plan_indexer_backward(self, problem)
