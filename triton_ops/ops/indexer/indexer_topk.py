"""`indexer_topk`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core import checks
from triton_ops.core.compat import require
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Named, Operands, Options, only_if, per_row, rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.common.matmul import MATMUL_DTYPES
from triton_ops.ops.common.queries import MOST_KEYS, as_leading_dimension, under_autocast
from triton_ops.ops.indexer import reference
from triton_ops.ops.indexer.base import Indexer
from triton_ops.ops.indexer.configs import MOST_HEADS, MOST_WIDTH, Indexing, Tiles, choose_config
from triton_ops.ops.indexer.indexer_backward import IndexerBackward
from triton_ops.ops.indexer.plan import plan_indexer
from triton_ops.ops.indexer.space import INDEXER
from triton_ops.tuning.tunable import Tunable


class ChosenKeys(NamedTuple):
    """What `indexer_topk` returns.

    Attributes:
        scores: float32, of shape (..., queries, k), with -inf for padding.
        indices: int32, of the same shape: the keys, or their blocks. Padding is -1, and comes last.
    """

    scores: Tensor
    indices: Tensor


def indexer_topk(
    query: Tensor,
    key: Tensor,
    weights: Tensor | None,
    k: int,
    *,
    starts: Tensor | None = None,
    lengths: Tensor | None = None,
    key_mask: Tensor | None = None,
    relu: bool = True,
    block: int = 1,
    sorted: bool = False,
) -> ChosenKeys:
    """Each query's `k` best keys for top-k attention, without holding a score for every pair of tokens.

    A key's score is the sum over the heads of `weights * relu(query @ key)`, in float32. The keys rank in the order of
    `topk`. On a GPU, a query gets the same bits alone, in a batch, packed, and one token at a time. The scores have a
    gradient for `query`, `key` and `weights`. It follows autocast and the TF32 setting, but never rounds the weights.

    Args:
        query: Floats of shape (..., queries, heads, d), in float16, bfloat16 or float32. There are up to 128 heads, and
            d is at most 256.
        key: Floats of shape (..., keys, d), with the dtype of `query`. The leading dimensions broadcast.
        weights: Floats of shape (..., queries, heads), in any of the three dtypes, or None for ones.
        k: How many keys or blocks to take. It may be more than there are.
        starts: Integers that broadcast to (..., queries): the first key that each query sees.
        lengths: Integers that broadcast to (..., queries): how many keys each query sees from there.
        key_mask: Bools of shape (..., keys), whose leading dimensions broadcast. False hides a key from every query.
        relu: False leaves the ReLU out.
        block: The keys go in blocks of so many, from key 0, and the indices count blocks. A block has the score of its
            best visible key, and the first such key gets its gradient.
        sorted: True puts the best first. False gives ascending indices.
    """
    query, key = under_autocast(query, key)
    return ChosenKeys(*call(IndexerTopk, (query, key, weights, starts, lengths, key_mask), (k, relu, block, sorted)))


@register
class IndexerTopk(Indexer, Tunable):
    query: TensorSpec = rows()
    key: TensorSpec = table()
    weights: TensorSpec | None = rows()
    k: int
    starts: TensorSpec | None = per_row(default=None)
    lengths: TensorSpec | None = per_row(default=None)
    key_mask: TensorSpec | None = table(default=None)
    relu: bool = True
    block: int = 1
    sorted: bool = False

    name = "indexer_topk"
    schema = (
        "(Tensor query, Tensor key, Tensor? weights, SymInt k, Tensor? starts=None, Tensor? lengths=None,"
        " Tensor? key_mask=None, bool relu=True, int block=1, bool sorted=False) -> (Tensor scores, Tensor indices)"
    )
    result_names, differentiable, space = ("scores", "indices"), ("query", "key", "weights"), INDEXER

    def outputs(self) -> list[TensorSpec]:
        self.check_factors("keys, d")
        self._check_heads()
        self.check_visibility()
        for holds in (self.k >= 0, self.k <= MOST_KEYS):
            require(holds, lambda: f"{self.name}: k = {self.k} is out of range: expected 0 <= k <= 2**28")
        return [contiguous((*self.query.shape[:-2], self.k), dtype) for dtype in (torch.float32, torch.int32)]

    def _check_heads(self) -> None:
        query, weights, name = self.query, self.weights, self.name
        heads, d = query.shape[-2:]
        require(heads <= MOST_HEADS, lambda: f"{name}: query has {heads} heads, and the limit is {MOST_HEADS}")
        require(d <= MOST_WIDTH, lambda: f"{name}: query has width {d}, and the limit is {MOST_WIDTH}")
        if weights:
            checks.check_dtype(name, "weights", weights.dtype, MATMUL_DTYPES)
        if weights and not checks.has_shape(weights, query.shape[:-1]):
            wanted = f"query {list(query.shape)} needs {list(query.shape[:-1])}"
            raise RuntimeError(f"{name}: weights has shape {list(weights.shape)}, but {wanted}")

    def is_vacuous(self) -> bool:
        return 0 in (*self.result.shape, self.n)

    def vacuous_results(self, *operands: Any) -> Sequence[Tensor]:
        scores, indices = (each.empty(self.device) for each in self.outputs())
        return scores.fill_(-torch.inf), indices.fill_(-1)

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        return reference.indexer_topk(self.scoring(*operands), self.k, self.sorted)

    def problem(self, gpu: Gpu) -> Indexing:
        return self.indexing(gpu, self.k, self.sorted)

    def plan(self, problem: Indexing, config: Tiles | None) -> Plan:
        return plan_indexer(self, problem, config or choose_config(problem))

    def saved(self) -> Sequence[str | None]:
        """Only a block's best key depends on what a query sees."""
        return *self.differentiable, *(only_if(self.block > 1, x) for x in ("starts", "lengths", "key_mask")), "indices"

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        operands = (grads.scores, saved.indices, *(getattr(saved, name) for name in self.operand_names))
        wanted = [bool(x and x.requires_grad) for x in (self.query, self.key, self.weights)]
        query, key, weights = map(only_if, wanted, call(IndexerBackward, operands, (self.relu, self.block, *wanted)))
        return self.by_operand(query=query, key=key if key is None else key.to(self.key.dtype), weights=weights)

    @classmethod
    def batched(cls, operands: Operands, dims: Sequence[int | None], options: Options, batch_size: int) -> Any:
        return as_leading_dimension(cls, operands, dims, options, batch_size)
