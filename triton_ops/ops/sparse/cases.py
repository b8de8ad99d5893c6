"""The flags, inputs and baselines of the matmuls that choose or gather rows of a table."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from typing_extensions import Self

from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.common.cases import TABLE_FLAGS, TRANSPOSED, MatmulCase, table_from
from triton_ops.ops.sparse import reference
from triton_ops.ops.sparse.base import AtIndices
from triton_ops.ops.sparse.gather_linear import GatherLinear
from triton_ops.ops.sparse.linear_topk import LinearTopk
from triton_ops.ops.sparse.reference import gather_linear
from triton_ops.ops.sparse.sparse_matmul import SparseMatmul
from triton_ops.ops.sparse.table_gradient import TableGradient
from triton_ops.ops.topk.cases import SMALLEST, UNSORTED
from triton_ops.tuning import data, verify
from triton_ops.tuning.notation import BIAS


class AtIndicesCase(MatmulCase, AtIndices):
    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is that of the indices."""
        specs = [getattr(self, name) for name in self.operand_names]
        indices = data.table_indices(kind, self.indices.shape, self.table_spec.shape[0], device)
        floats = (x and data.filled(x, data.USUAL_DATA, -1, device, seed) for seed, x in enumerate(specs))
        return [indices if name == "indices" else x for name, x in zip(self.operand_names, floats, strict=True)]


class SparseMatmulCase(AtIndicesCase, SparseMatmul):
    flags = (*TABLE_FLAGS, TRANSPOSED)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        shape = (*first.shape[:-1], fields.pop("k"))
        return cls(contiguous(shape, first.dtype), contiguous(shape, torch.int64), *table_from(first, **fields))

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        values, indices = (each.flatten(0, -2) if each.ndim > 1 else each[None] for each in inputs[:2])
        sums = torch.nn.functional.embedding_bag(
            indices, inputs[2].to(self.dtype), mode="sum", per_sample_weights=values
        )
        return (sums.view(self.result.shape),)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        values, indices, table = self.as_float32(inputs)
        return (reference.sparse_matmul(values, indices, table, torch.float32).to(self.dtype),)


class GatherLinearCase(AtIndicesCase, GatherLinear):
    flags = (*TABLE_FLAGS, TRANSPOSED, BIAS)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        indices, has_bias = contiguous((*first.shape[:-1], fields.pop("k")), torch.int64), fields.pop("bias")
        weight, autocast = table_from(first, **fields)
        return cls(first, weight, indices, contiguous(weight.shape[:1], weight.dtype) if has_bias else None, autocast)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        input, weight, indices, bias = inputs
        scores = (weight[indices].to(self.dtype) @ input[..., None])[..., 0]
        return (scores if bias is None else scores + bias[indices].to(self.dtype),)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        input, weight, indices, bias = self.as_float32(inputs)
        return (reference.gather_linear(input, weight, indices, bias, torch.float32).to(self.dtype),)


class TableGradientCase(AtIndicesCase, TableGradient):
    flags, hard_data = (*TABLE_FLAGS, BIAS), data.HARD_DATA

    differentiated = ()

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        shape, has_bias = (*first.shape[:-1], fields.pop("k")), fields.pop("bias")
        table, autocast = table_from(first, **fields)
        operands = contiguous(shape, first.dtype), contiguous(shape, torch.int64), first
        return cls(*operands, table.shape[0], table.dtype, table.dtype if has_bias else None, autocast)

    def baseline(self, *inputs: Any) -> Sequence[Tensor | None]:
        (values, indices, input), zeros = inputs, inputs[0].new_zeros(self.table_spec.shape, dtype=self.table_dtype)
        terms = (values[..., None].to(zeros.dtype) * input[..., None, :]).flatten(0, -2)
        of_bias = self.bias and zeros[:, 0].index_add(0, indices.flatten(), values.flatten().to(zeros.dtype))
        return zeros.index_add_(0, indices.flatten(), terms), of_bias

    def expected(self, *inputs: Any) -> Sequence[Tensor | None]:
        return self.sums(*self.as_float32(inputs), dtype=torch.float32)  # type: ignore[misc]


class LinearTopkCase(MatmulCase, LinearTopk):
    hard_data, flags = data.HARD_DATA, (*TABLE_FLAGS, TRANSPOSED, BIAS, SMALLEST, UNSORTED)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        has_bias, *options = (fields.pop(name) for name in ("bias", "k", "largest", "sorted"))
        weight, autocast = table_from(first, **fields)
        bias = contiguous(weight.shape[:1], weight.dtype) if has_bias else None
        return cls(first, weight, bias, *options, autocast=autocast)  # type: ignore[misc]

    @property
    def elements(self) -> int:
        return max(super().elements, math.prod(self.leading) * self.weight.shape[0])

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is the weight's, from row to row. The scores are exact, so only one result is right."""
        kinds, specs = (data.USUAL_DATA, kind, data.USUAL_DATA), (self.input, self.weight, self.bias)
        inputs = [x and data.filled(x, kinds[at], 0, device, seed=at) for at, x in enumerate(specs)]
        return [x if x is None else data.for_exact_sums(x, self.weight.shape[1]) for x in inputs]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        input, weight, bias = inputs[0], inputs[1].to(self.dtype), inputs[2].to(self.dtype) if self.bias else None
        return linear(input, weight, bias).topk(self.k, -1, self.largest, self.sorted)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        values, indices = self.reference(*inputs)
        if inputs[1].requires_grad:  # the reference copies bits, which have no gradient
            input, weight, bias = self.as_float32(inputs)
            values = gather_linear(input, weight, indices, bias, torch.float32).to(self.dtype)
        return values, indices

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return verify.has_same_values(result, expected)
