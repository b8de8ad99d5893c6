"""`indexer_topk`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core import checks
from triton_ops.core.batching import describe_sample, with_rank
from triton_ops.core.compat import require
from triton_ops.core.entry import call, through_dispatcher
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Named, Operands, Options, only_if, per_row, rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.attention import reference
from triton_ops.ops.attention.base import OWN_DIMS, Indexer
from triton_ops.ops.attention.configs import MOST_HEADS, MOST_KEYS, MOST_WIDTH, Indexing, Tiles, choose_config
from triton_ops.ops.attention.indexer_backward import IndexerBackward
from triton_ops.ops.attention.plan import plan_indexer
from triton_ops.ops.attention.space import INDEXER
from triton_ops.ops.common.matmul import MATMUL_DTYPES, autocast_dtype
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
    if dtype := autocast_dtype(query):
        query, key = (x.to(dtype) if isinstance(x, Tensor) and x.dtype in MATMUL_DTYPES else x for x in (query, key))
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
        self._check_factors()
        for name in ("starts", "lengths"):
            if spec := self.spec(name):
                checks.check_dtype(self.name, name, spec.dtype, checks.INTEGER_DTYPES)
                checks.check_for_each_row(self.name, name, spec, "query", self.query.shape[:-2])
        if self.key_mask:
            checks.check_dtype(self.name, "key_mask", self.key_mask.dtype, (torch.bool,))
            self._check_for_each_batch("key_mask", self.n, f"key has {self.n} keys")
        if self.block < 1:
            raise ValueError(f"{self.name}: block must be at least 1, but it is {self.block}")
        for holds in (self.k >= 0, self.k <= MOST_KEYS):
            require(holds, lambda: f"{self.name}: k = {self.k} is out of range: expected 0 <= k <= 2**28")
        require(self.n <= MOST_KEYS, lambda: f"{self.name}: key has {self.n} keys, and the limit is 2**28")
        return [contiguous((*self.query.shape[:-2], self.k), dtype) for dtype in (torch.float32, torch.int32)]

    def _check_factors(self) -> None:
        query, key, weights, name = self.query, self.key, self.weights, self.name
        for each in self.differentiable:
            if spec := self.spec(each):
                checks.check_dtype(name, each, spec.dtype, MATMUL_DTYPES)
        if key.dtype != query.dtype:
            cause = f"key has dtype {key.dtype}, but query has {query.dtype}"
            raise RuntimeError(f"{name}: {cause}. Outside autocast they must be the same")
        if len(query.shape) < 3:
            raise RuntimeError(f"{name}: query must have shape (..., queries, heads, d), not {list(query.shape)}")
        if len(key.shape) < 2:
            raise RuntimeError(f"{name}: key must have shape (..., keys, d), not {list(key.shape)}")
        heads, d = query.shape[-2:]
        require(heads <= MOST_HEADS, lambda: f"{name}: query has {heads} heads, and the limit is {MOST_HEADS}")
        require(d <= MOST_WIDTH, lambda: f"{name}: query has width {d}, and the limit is {MOST_WIDTH}")
        self._check_for_each_batch("key", d, f"query has width {d}")
        if weights and not checks.has_shape(weights, query.shape[:-1]):
            wanted = f"query {list(query.shape)} needs {list(query.shape[:-1])}"
            raise RuntimeError(f"{name}: weights has shape {list(weights.shape)}, but {wanted}")

    def _check_for_each_batch(self, name: str, last_size: int, reason: str) -> None:
        shape, count = self.spec(name).shape, OWN_DIMS[name]
        if len(shape) < count or not checks.can_be_equal(shape[-1], last_size):
            raise RuntimeError(f"{self.name}: {name} has shape {list(shape)}, but {reason}")
        if not checks.broadcasts_to(shape[:-count], self.leading):
            raise RuntimeError(
                f"{self.name}: {name} has shape {list(shape)}, whose leading dimensions do not broadcast to "
                f"{list(self.leading)}, those of query {list(self.query.shape)}"
            )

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
        """The batch becomes one more leading dimension, over which what is not batched broadcasts."""
        sample = describe_sample(cls, operands, dims, options)
        sample.outputs()  # for its checks
        given = []
        for x, dim, name in zip(operands, dims, sample.operand_names, strict=True):
            if dim is not None:
                x = with_rank(x.movedim(dim, 0), 1 + len(sample.leading) + OWN_DIMS[name])
            elif x is not None and name in ("query", "weights"):
                x = x.expand(batch_size, *x.shape)
            given.append(x)
        return through_dispatcher(cls, given, options), (0, 0)
