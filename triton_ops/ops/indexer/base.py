"""What the descriptions of the indexer and of its backward pass share."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from triton_ops.core.gpu import Gpu
from triton_ops.core.integers import ceil_pow2
from triton_ops.core.op import Run
from triton_ops.core.tensors import TensorSpec
from triton_ops.ops.common.matmul import allows_tf32, following_tf32
from triton_ops.ops.common.queries import OverKeys
from triton_ops.ops.indexer.configs import Indexing
from triton_ops.ops.indexer.reference import Scoring


class Indexer(OverKeys):
    weights: TensorSpec | None
    relu: bool
    plain_way = "torch's own matmul and topk"

    @property
    def own_dims(self) -> Mapping[str, int]:
        return {"query": 3, "key": 2, "weights": 2, "starts": 1, "lengths": 1, "key_mask": 1}

    def indexing(self, gpu: Gpu, k: int, sorted: bool) -> Indexing:
        """A block that holds all keys shrinks, because its size is compiled in."""
        (queries, heads, d), dtype, block = self.query.shape[-3:], self.query.dtype, min(self.block, ceil_pow2(self.n))
        options = (sorted, bool(self.starts), bool(self.key_mask), dtype == torch.float32 and allows_tf32())
        return Indexing(dtype, math.prod(self.leading), queries, heads, d, self.n, k, block, *options, gpu)

    def scoring(self, *operands: Any) -> Scoring:
        """Takes the indexer's own operands, for the reference."""
        query, key, weights, starts, lengths, key_mask = operands
        return Scoring(query, key, weights, starts, lengths, key_mask, self.relu, self.block)

    def bind(self) -> Run:
        """With no heads or a width of 0, there is no memory for a kernel to point to."""
        if 0 in self.query.shape[-2:] and not self.is_vacuous() and self.device.type != "meta":
            self.outputs()  # for its checks
            return self.reference
        return following_tf32(super().bind, self.query.dtype)
