"""The flags, inputs and baselines of the matmuls that choose or gather rows of a table."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, linear, pad
from typing_extensions import Self

from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.common.cases import TABLE_FLAGS, TRANSPOSED, MatmulCase, table_from
from triton_ops.ops.sparse import reference
from triton_ops.ops.sparse.base import AtIndices, Linear
from triton_ops.ops.sparse.gather_linear import GatherLinear
from triton_ops.ops.sparse.linear_batch_topk import LinearBatchTopk
from triton_ops.ops.sparse.linear_topk import LinearTopk
from triton_ops.ops.sparse.reference import gather_linear
from triton_ops.ops.sparse.sparse_matmul import SparseMatmul
from triton_ops.ops.sparse.table_gradient import TableGradient
from triton_ops.ops.topk.cases import BY, SMALLEST, UNSORTED
from triton_ops.tuning import data, verify
from triton_ops.tuning.notation import BIAS, Flag

RAGGED = Flag("ragged", "with offsets, and --k slots in the average row.", False, stands_for="offsets")


class AtIndicesCase(MatmulCase, AtIndices):
    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is that of the indices."""
        specs = [getattr(self, name) for name in self.operand_names]
        indices = data.table_indices(kind, self.indices.shape, self.table_spec.shape[0], device)
        floats = (x and data.filled(x, data.USUAL_DATA, -1, device, seed) for seed, x in enumerate(specs))
        given = {"indices": indices, "offsets": self.ragged_by and _offsets(kind, self.leading, len(indices), device)}
        return [given.get(name, x) for name, x in zip(self.operand_names, floats, strict=True)]


def _offsets(kind: str, leading: Sequence[int], slots: int, device: torch.device) -> Tensor:
    """With "clustered" data, four rows have a fifth of the slots."""
    rows = data.random_indices([slots], count := math.prod(leading), device)
    if kind == "clustered":
        rows[::5] = rows[::5] % 4 * (count // 4)
    return rows.bincount(minlength=count).cumsum(0).int().view(tuple(leading))


def _slots(first: TensorSpec, k: int, ragged: bool) -> tuple[tuple[int, ...], TensorSpec | None]:
    """Returns the shape of the values and the indices, and any offsets."""
    shape = (*first.shape[:-1], k)
    return ((math.prod(shape),), contiguous(shape[:-1], torch.int32)) if ragged else (shape, None)


class SparseMatmulCase(AtIndicesCase, SparseMatmul):
    flags = (*TABLE_FLAGS, TRANSPOSED, RAGGED)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        shape, offsets = _slots(first, fields.pop("k"), fields.pop("offsets"))
        return cls(
            contiguous(shape, first.dtype), contiguous(shape, torch.int64), *table_from(first, **fields), offsets
        )

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        """Takes its sizes from the tensors, because `torch.compile` cannot trace `self.result` or `self.leading`."""
        values, indices, table, offsets = inputs
        leading = values.shape[:-1] if offsets is None else offsets.shape
        if offsets is None:
            values, indices = (each.flatten(0, -2) if each.ndim > 1 else each[None] for each in (values, indices))
        else:
            offsets = pad(offsets.flatten()[:-1].long(), (1, 0))
        sums = embedding_bag(indices, table.to(self.dtype), offsets, mode="sum", per_sample_weights=values)
        return (sums.view(*leading, table.shape[1]),)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        values, indices, table, offsets = self.as_float32(inputs)
        return (reference.sparse_matmul(values, indices, table, torch.float32, offsets).to(self.dtype),)


class GatherLinearCase(AtIndicesCase, GatherLinear):
    flags = (*TABLE_FLAGS, TRANSPOSED, BIAS)

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        indices, has_bias = contiguous((*first.shape[:-1], fields.pop("k")), torch.int64), fields.pop("bias")
        weight, autocast = table_from(first, **fields)
        return cls(first, weight, indices, contiguous(weight.shape[:1], weight.dtype) if has_bias else None, autocast)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        input, weight, indices, bias, _ = inputs
        scores = (weight[indices].to(self.dtype) @ input[..., None])[..., 0]
        return (scores if bias is None else scores + bias[indices].to(self.dtype),)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        input, weight, indices, bias, _ = self.as_float32(inputs)
        return (reference.gather_linear(input, weight, indices, bias, torch.float32).to(self.dtype),)


class TableGradientCase(AtIndicesCase, TableGradient):
    flags, hard_data = (*TABLE_FLAGS, BIAS, RAGGED), data.HARD_DATA

    differentiated = ()

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        (shape, offsets), has_bias = _slots(first, fields.pop("k"), fields.pop("offsets")), fields.pop("bias")
        table, autocast = table_from(first, **fields)
        operands = contiguous(shape, first.dtype), contiguous(shape, torch.int64), first
        return cls(*operands, table.shape[0], table.dtype, table.dtype if has_bias else None, autocast, offsets)

    def baseline(self, *inputs: Any) -> Sequence[Tensor | None]:
        values, indices, input, offsets = inputs
        if offsets is not None:
            values, input = values[:, None], input.flatten(0, -2)[reference.row_of_each_slot(offsets, len(values))]
        zeros = values.new_zeros(self.table_spec.shape, dtype=self.table_dtype)
        terms = (values[..., None].to(zeros.dtype) * input[..., None, :]).flatten(0, -2)
        of_bias = self.bias and zeros[:, 0].index_add(0, indices.flatten(), values.flatten().to(zeros.dtype))
        return zeros.index_add_(0, indices.flatten(), terms), of_bias

    def expected(self, *inputs: Any) -> Sequence[Tensor | None]:
        return self.sums(*self.as_float32(inputs), dtype=torch.float32)  # type: ignore[misc]


class ChoosingCase(MatmulCase, Linear):
    hard_data = data.HARD_DATA

    @classmethod
    def from_fields(cls, first: TensorSpec, **fields: Any) -> Self:
        weight, autocast = table_from(first, *(fields.pop(name) for name in ("n", "float32_table", "transposed")))
        bias = contiguous(weight.shape[:1], weight.dtype) if fields.pop("bias") else None
        return cls(first, weight, bias, **fields, autocast=autocast)  # type: ignore[call-arg]

    @property
    def elements(self) -> int:
        return max(super().elements, math.prod(self.leading) * self.weight.shape[0])

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is the weight's, from row to row. The scores are exact, so only one result is right."""
        kinds, specs = (data.USUAL_DATA, kind, data.USUAL_DATA), (self.input, self.weight, self.bias)
        inputs = [x and data.filled(x, kinds[at], 0, device, seed=at) for at, x in enumerate(specs)]
        return [x if x is None else data.for_exact_sums(x, self.weight.shape[1]) for x in inputs]

    def scores(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return linear(input, weight.to(self.dtype), bias if bias is None else bias.to(self.dtype))

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        results: Sequence[Any] = self.reference(*inputs)
        values, indices, *offsets = results
        if inputs[1].requires_grad:  # the reference copies bits, which have no gradient
            input, weight, bias = self.as_float32(inputs)
            values = gather_linear(input, weight, indices, bias, torch.float32, *offsets).to(self.dtype)
        return values, indices, *offsets

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return verify.has_same_values(result, expected)


class LinearTopkCase(ChoosingCase, LinearTopk):
    flags = (*TABLE_FLAGS, TRANSPOSED, BIAS, SMALLEST, UNSORTED, BY)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        scores = self.scores(*inputs)
        if self.by == "value":
            return scores.topk(self.k, -1, self.largest, self.sorted)
        indices = scores.abs().topk(self.k, -1, self.largest, self.sorted).indices
        return scores.gather(-1, indices), indices


class LinearBatchTopkCase(ChoosingCase, LinearBatchTopk):
    flags = (*TABLE_FLAGS, TRANSPOSED, BIAS)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        scores = self.scores(*inputs)
        return scores.flatten().topk(self.k * math.prod(scores.shape[:-1]), sorted=False)
